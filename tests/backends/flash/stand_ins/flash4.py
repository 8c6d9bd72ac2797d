"""flash_attn.cute.interface of flash-attn-4 4.0.0b43 on sm_90, less the options that attnx never passes."""

import torch

from tests.backends.flash.stand_ins.kernel import TILE, Kernel, check_rows

# fmt: off


class Beta43:
    def __init__(self):
        self.batches = []

    def _flash_attn_fwd(
        self, q, k, v, qv=None, cu_seqlens_q=None, cu_seqlens_k=None, seqused_q=None, seqused_k=None,
        max_seqlen_q=None, max_seqlen_k=None, min_seqlen_k=None, page_table=None, softmax_scale=None,
        causal=False, softcap=None, window_size_left=None, window_size_right=None, learnable_sink=None,
        num_splits=1, return_lse=False, out=None,
    ):
        kernel = _kernel(**locals())
        assert num_splits <= 1
        if page_table is not None:
            assert cu_seqlens_k is None
            assert len(page_table) == len(q)
            assert q.shape[-1] % 16 == 0
            kernel.value_tile = TILE if k.shape[1] == TILE else 1
        if out is not None:
            check_rows(out)
            assert all(out.stride())
        self.batches.append(len(q))
        out, lse = kernel.forward(out)
        return out, lse if return_lse or q.requires_grad else None, None, None, None

    def _flash_attn_bwd(
        self, q, k, v, out, dout, lse, softmax_scale=None, causal=False, softcap=0.0, window_size_left=None,
        window_size_right=None, cu_seqlens_q=None, cu_seqlens_k=None, seqused_q=None, seqused_k=None,
        max_seqlen_q=None, max_seqlen_k=None, deterministic=False, dlse=None, learnable_sink=None,
    ):
        kernel = _kernel(**locals())
        assert softcap is not None
        assert q.shape[-2] == k.shape[-2] or q.shape[-1] == v.shape[-1]
        gradients = tuple(map(torch.empty_like, (q, k, v)))
        d_sinks = kernel.backward(out, lse, dout, gradients, dlse)
        return gradients if learnable_sink is None else (*gradients, d_sinks.to(learnable_sink.dtype))


class CopyInFlash2:
    """What flash-attn 2.8.3 installs under the same name."""

    def _flash_attn_bwd(self, q, k, v, out, dout, lse, softmax_scale=None, causal=False, softcap=0.0):
        raise AssertionError("attnx must not call this copy")


def _kernel(
    *, q, k, v, softmax_scale, causal, softcap, window_size_left, window_size_right, learnable_sink,
    cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_k, page_table=None, **_,
):
    if learnable_sink is not None:
        assert (learnable_sink.shape, learnable_sink.stride()) == (q.shape[-2:-1], (1,))
        assert learnable_sink.dtype != torch.float64
    assert all(size is None or size >= 0 for size in (window_size_left, window_size_right))
    return Kernel(
        q, k, v, softmax_scale, window_size_left, 0 if causal else window_size_right, softcap or 0.0,
        sinks=learnable_sink, cu_q=cu_seqlens_q, cu_k=cu_seqlens_k, max_q=max_seqlen_q, max_k=max_seqlen_k,
        lengths=seqused_k, table=page_table, overreads=("q", "d_out"),
    )
