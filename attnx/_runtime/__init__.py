"""Takes a call from its raw arguments to a backend, at once or through a graph's operators."""
