"""attnx's own kernels. Triton is imported only when one of them is probed."""

from attnx.backends.triton.backend import HopperBackend, PortableBackend, ShortBackend

BACKENDS = (ShortBackend(), HopperBackend(), PortableBackend())
