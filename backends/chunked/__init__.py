"""Every option on any device in plain PyTorch, a tile of scores at a time: memory is linear in length."""

from torch import Tensor

from attnx._core.call import Call, Gradients
from attnx._core.capabilities import Capabilities
from attnx._core.derivative import Derivative, Named
from attnx._core.options import Feature
from attnx.backends.chunked import _derivatives, _packed, _passes
from attnx.backends.chunked._windows import with_aligned_windows
from attnx.backends.kernel import Forward, KernelBackend
from attnx.backends.math import FLOAT_DTYPES, without_autocast

# fmt: off
_FEATURES = frozenset({
    Feature.BACKWARD, Feature.DETERMINISTIC, Feature.LSE, Feature.LSE_GRAD,
    Feature.CAUSAL, Feature.WINDOW, Feature.TOP_LEFT, Feature.BOTTOM_RIGHT, Feature.Q_OFFSET,
    Feature.GQA, Feature.VALUE_HEAD_SIZE, Feature.DROPOUT, Feature.DROPOUT_KEYS, Feature.SOFTCAP,
    Feature.ALIBI, Feature.ALIBI_GRAD, Feature.SINKS, Feature.SINKS_GRAD,
    Feature.RELATIVE_BIAS, Feature.RELATIVE_BIAS_GRAD, Feature.BIAS, Feature.BIAS_GRAD, Feature.GROUPED_BIAS,
    Feature.KEY_PADDING, Feature.BOOL_MASK, Feature.PACKED, Feature.KV_CACHE, Feature.PAGED,
    Feature.SCORE_MOD, Feature.SCORE_MOD_GRAD, Feature.MASK_MOD, Feature.BLOCK_MASK, Feature.ROW_MAX,
    Feature.PACKED_QUERIES, Feature.FP8_CACHE,
    Feature.VMAP, Feature.TANGENT, Feature.SECOND_DERIVATIVE, Feature.HIGHER_DERIVATIVES,
})
# fmt: on


class ChunkedBackend(KernelBackend):
    name = "chunked"
    capabilities = Capabilities(
        devices=("*",),
        dtypes=FLOAT_DTYPES,
        features=_FEATURES,
        fused=False,
    )

    def forward(self, call: Call, trains: bool) -> Forward:
        run = _passes.forward if call.cu_seqlens_q is None else _packed.forward
        with without_autocast(call.query.device):
            return run(with_aligned_windows(call), trains or call.return_lse)

    def backward(
        self, call: Call, forward: Forward, d_out: Tensor, d_lse: Tensor | None, wanted: frozenset[str]
    ) -> Gradients:
        run = _passes.backward if call.cu_seqlens_q is None else _packed.backward
        with without_autocast(call.query.device):
            return run(call, forward, d_out, d_lse, wanted)

    def differentiate(self, derivative: Derivative) -> Named:
        if not derivative.directions:
            return super().differentiate(derivative)
        with without_autocast(derivative.call.query.device):
            return _derivatives.differentiate(derivative)


CHUNKED = ChunkedBackend()
BACKENDS = (CHUNKED,)
