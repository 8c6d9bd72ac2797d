"""The builds of flash-attn, best first where several run on one card."""

from attnx.backends.flash.fa2 import Flash2Cuda
from attnx.backends.flash.fa3 import Flash3
from attnx.backends.flash.fa4 import Flash4
from attnx.backends.flash.rocm import Flash2AmdTriton, Flash2ComposableKernel

BACKENDS = (Flash4(), Flash3(), Flash2Cuda(), Flash2ComposableKernel(), Flash2AmdTriton())
