"""Score and mask functions: tracing them into a graph, and that graph's value and derivatives."""
