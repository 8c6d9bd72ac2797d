"""The portable kernels. `geometry` and `scores` create no tensor of their own, so Gluon shares them."""
