"""torch's own fused kernels, each a backend, without their known faults."""

from attnx.backends.sdpa._cpu import CpuBackend
from attnx.backends.sdpa._cudnn import CudnnBackend
from attnx.backends.sdpa._efficient import EfficientBackend
from attnx.backends.sdpa._flash import TorchFlashBackend

BACKENDS = (CudnnBackend(), TorchFlashBackend(), EfficientBackend(), CpuBackend())
