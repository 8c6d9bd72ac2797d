"""attnx's own kernels. Triton is imported only when one of them is probed."""

from attnx.backends.triton.hopper import HopperBackend
from attnx.backends.triton.portable import PortableBackend

BACKENDS = (HopperBackend(), PortableBackend())
