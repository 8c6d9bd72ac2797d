"""Every option on any device in plain PyTorch, a tile of scores at a time: memory is linear in length."""

from torch import Tensor

from attnx._core.call import Call, Gradients
from attnx._core.capabilities import Capabilities
from attnx._core.options import Feature
from attnx.backends.chunked import _passes
from attnx.backends.kernel import Forward, KernelBackend
from attnx.backends.math import FLOAT_DTYPES, without_autocast


class ChunkedBackend(KernelBackend):
    name = "chunked"
    capabilities = Capabilities(
        devices=("*",), dtypes=FLOAT_DTYPES, features=frozenset(Feature) - {Feature.TRANSFORMS}, fused=False
    )

    def forward(self, call: Call, trains: bool) -> Forward:
        with without_autocast(call.query.device):
            return _passes.forward(call, trains or call.return_lse)

    def backward(
        self, call: Call, forward: Forward, d_out: Tensor, d_lse: Tensor | None, wanted: frozenset[str]
    ) -> Gradients:
        with without_autocast(call.query.device):
            return _passes.backward(call, forward, d_out, d_lse, wanted)


CHUNKED = ChunkedBackend()
BACKENDS = (CHUNKED,)
