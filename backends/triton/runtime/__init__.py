"""Compiles kernels and runs plans of launches. It knows nothing of attention."""
