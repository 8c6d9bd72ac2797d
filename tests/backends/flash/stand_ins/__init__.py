"""CPU stand-ins for flash-attn's builds, with each release's signatures, conventions and faults.

They share no code with attnx. They assert what the real kernels merely assume, and leave NaN wherever those
leave memory uninitialised. A NaN in a hidden key spreads as if its whole sequence were one tile.
"""
