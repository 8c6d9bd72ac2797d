"""Warp-specialised Gluon kernels for sm_90."""
