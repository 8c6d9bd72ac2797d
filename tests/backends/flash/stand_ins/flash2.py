"""flash_attn.flash_attn_interface of 2.7.4 and 2.8.3, over each of its three builds."""

import random
from dataclasses import replace

import torch

from tests.backends.flash.stand_ins.kernel import Kernel, side

MOST_COPIES = 16  # of the query's gradient, past which a backward's memory counts as quadratic

# fmt: off


class Cuda:
    USE_TRITON_ROCM = False
    empty_row_lse = torch.inf

    def _flash_attn_forward(
        self, q, k, v, dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap,
        alibi_slopes, return_softmax,
    ):
        assert not return_softmax
        kernel = Kernel(q, k, v, softmax_scale, softcap=softcap, slopes=alibi_slopes, dropout_p=dropout_p)
        return self.forward(self.masked(kernel, causal, window_size_left, window_size_right, k.shape[1]))

    def _flash_attn_varlen_forward(
        self, q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale,
        causal, window_size_left=-1, window_size_right=-1, softcap=0.0, alibi_slopes=None,
        return_softmax=False, block_table=None, leftpad_k=None, seqused_k=None, zero_tensors=False,
    ):
        assert not return_softmax
        assert not zero_tensors  # 2.7.0 lacks it
        assert block_table is leftpad_k is seqused_k is None
        if max_seqlen_q == 1 and q.shape[1] > k.shape[1]:
            assert cu_seqlens_q.tolist() == list(range(len(q) + 1))
        kernel = Kernel(
            q, k, v, softmax_scale, softcap=softcap, slopes=alibi_slopes, dropout_p=dropout_p,
            cu_q=cu_seqlens_q, cu_k=cu_seqlens_k, max_q=max_seqlen_q,
        )
        return self.forward(self.masked(kernel, causal, window_size_left, window_size_right, max_seqlen_k))

    def _flash_attn_backward(
        self, dout, q, k, v, out, softmax_lse, dq, dk, dv, dropout_p, softmax_scale, causal,
        window_size_left, window_size_right, softcap, alibi_slopes, deterministic, rng_state=None,
    ):
        kernel = Kernel(q, k, v, softmax_scale, softcap=softcap, slopes=alibi_slopes, dropout_p=dropout_p)
        kernel = self.masked(kernel, causal, window_size_left, window_size_right, k.shape[1])
        kernel = replace(kernel, rng_state=rng_state)
        self.backward(kernel, out, softmax_lse, dout, (dq, dk, dv), deterministic)

    def _flash_attn_varlen_backward(
        self, dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q,
        max_seqlen_k, dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap,
        alibi_slopes, deterministic, rng_state=None, zero_tensors=False,
    ):
        kernel = Kernel(
            q, k, v, softmax_scale, softcap=softcap, slopes=alibi_slopes, dropout_p=dropout_p,
            rng_state=rng_state, cu_q=cu_seqlens_q, cu_k=cu_seqlens_k, max_q=max_seqlen_q, max_k=max_seqlen_k,
        )
        kernel = self.masked(kernel, causal, window_size_left, window_size_right, max_seqlen_k)
        self.backward(kernel, out, softmax_lse, dout, (dq, dk, dv), deterministic)

    def flash_attn_with_kvcache(
        self, q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None,
        cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False,
        window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0,
        return_softmax_lse=False,
    ):
        assert k is v is rotary_cos is rotary_sin is cache_batch_idx is None
        assert block_table is None or (k_cache.shape[1] % 256 == 0 and cache_leftpad is None)
        capacity = k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])
        kernel = Kernel(
            q, k_cache, v_cache, softmax_scale, softcap=softcap, slopes=alibi_slopes, lengths=cache_seqlens,
            starts=cache_leftpad, table=block_table,
        )
        out, lse, *_ = self.forward(self.masked(kernel, causal, *window_size, capacity))
        return (out, lse) if return_softmax_lse else out

    # fmt: on

    def masked(self, kernel, causal, left, right, keys):
        assert kernel.k.shape == kernel.v.shape
        assert not (kernel.softcap and kernel.dropout_p)
        left = -1 if left >= keys else left
        right = 0 if causal else -1 if right >= keys else right
        return replace(
            kernel,
            left=side(left),
            right=keys if left >= 0 > right else side(right),
            adds_slope_times_key=left < 0 and right == 0,
            empty_row_lse=self.empty_row_lse,
        )

    def forward(self, kernel):
        rng_state = torch.randint(2**31, (2,)) if kernel.dropout_p else torch.empty(2, dtype=torch.int64)
        return *replace(kernel, rng_state=rng_state).forward(), torch.empty(0), rng_state

    def backward(self, kernel, out, lse, d_out, gradients, deterministic):
        kernel.backward(out, lse, d_out, gradients)


class ComposableKernel(Cuda):
    empty_row_lse = -torch.inf
    offset_limit = 2**31

    def masked(self, kernel, causal, left, right, keys):
        self.check_offsets(kernel, kernel.q, kernel.k, kernel.v)
        kernel = super().masked(replace(kernel, softcap=0.0), causal, left, right, keys)
        return replace(kernel, right=None) if right < 0 and not causal else kernel

    def check_offsets(self, kernel, *tensors):
        for x in tensors:
            offsets = kernel.cu_k if x is kernel.k or x is kernel.v else kernel.cu_q
            longest = x.shape[1] if offsets is None else int(offsets.diff().max())
            assert max(longest * x.stride(-3) * x.itemsize, *x.stride()) < self.offset_limit, "overflows"

    def backward(self, kernel, out, lse, d_out, gradients, deterministic):
        self.check_offsets(kernel, out, d_out)
        if kernel.cu_q is None and kernel.rng_state is None:
            raise RuntimeError("Cannot access data pointer of Tensor that doesn't have storage")
        if kernel.rng_state is not None:
            assert (kernel.rng_state.dtype, kernel.rng_state.shape) == (torch.int64, (2,))
        if kernel.cu_q is not None:
            assert len(kernel.q) <= len(kernel.sequences()) * kernel.max_q, "writes past softmax_d"
        if deterministic:
            tile = 128 if kernel.q.shape[-1] <= 128 else 64
            copies = -(-(kernel.max_k or kernel.k.shape[1]) // tile)
            assert copies <= MOST_COPIES, "takes quadratic memory"
            assert kernel.cu_k is None or copies > 1 or kernel.cu_k.diff().all(), "reads past dq_accum"
        kernel.backward(out, lse, d_out, gradients)
        if kernel.cu_q is not None and kernel.left is kernel.right is None:
            for rows, keys, _ in kernel.sequences():
                if rows.start == rows.stop:
                    gradients[1][keys] = gradients[2][keys] = torch.nan


class AmdTriton28(Cuda):
    USE_TRITON_ROCM = True
    weighs_padding = True

    def __init__(self):
        random.seed(42)
        self.compiled_lengths = set()

    def masked(self, kernel, causal, left, right, keys):
        assert kernel.k.shape == kernel.v.shape
        assert kernel.slopes is None or kernel.slopes.dim() == 2
        return replace(kernel, left=None, right=0 if causal else None, softcap=0.0)

    def forward(self, kernel):
        self.compiled_lengths.add(kernel.max_q or (kernel.q.shape[1], kernel.k.shape[1]))
        rng_state = torch.tensor([0x1BF58, 0x1D4B49]) if kernel.dropout_p else None
        empty_row_lse = 0.0 if kernel.right == 0 else -torch.inf
        out, lse = replace(kernel, rng_state=rng_state, empty_row_lse=empty_row_lse).forward()
        return out, lse if kernel.cu_q is None else lse.T.contiguous(), None, rng_state

    def backward(self, kernel, out, lse, d_out, gradients, deterministic):
        # It reads d_out with the strides of out, and writes dk and dv with those of k.
        assert all(x.is_contiguous() for x in (out, lse, d_out, kernel.k, *gradients[1:]))
        kernel.backward(out, lse if kernel.cu_q is None else lse.T.contiguous(), d_out, gradients)
        if self.weighs_padding and kernel.cu_q is None and kernel.k.shape[1] % 32:
            # The keys that fill up a tile are zeros with a score of 0, whose weight can overflow.
            gradients[0].add_((-lse).exp().to(out.dtype).mT[..., None] * 0)


class AmdTriton27(AmdTriton28):
    weighs_padding = False

    def forward(self, kernel):
        if kernel.dropout_p:
            raise ValueError("no dropout")
        return super().forward(kernel)

    def backward(self, kernel, *arguments):
        assert kernel.q.shape[-2] == kernel.k.shape[-2], "reads out of bounds"
        assert kernel.k.shape[1] <= 64 * MOST_COPIES, "takes quadratic memory"
        super().backward(replace(kernel, slopes=None), *arguments)
