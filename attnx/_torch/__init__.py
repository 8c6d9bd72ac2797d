"""What attnx needs to know of torch's state: tracers, checkpoints and its private names."""
