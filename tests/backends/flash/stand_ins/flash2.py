"""flash_attn.flash_attn_interface of 2.7.4 and 2.8.3, over each of its three builds."""

from dataclasses import replace

import torch

from tests.backends.flash.stand_ins.kernel import Kernel, side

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
        self.backward(replace(kernel, rng_state=rng_state), out, softmax_lse, dout, (dq, dk, dv))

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
        self.backward(kernel, out, softmax_lse, dout, (dq, dk, dv))

    def flash_attn_with_kvcache(
        self, q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None,
        cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False,
        window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0,
        return_softmax_lse=False,
    ):
        assert k is v is rotary_cos is rotary_sin is cache_batch_idx is cache_leftpad is None
        assert block_table is None or k_cache.shape[1] % 256 == 0
        capacity = k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])
        kernel = Kernel(
            q, k_cache, v_cache, softmax_scale, softcap=softcap, slopes=alibi_slopes, lengths=cache_seqlens,
            table=block_table,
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

    def backward(self, kernel, out, lse, d_out, gradients):
        kernel.backward(out, lse, d_out, gradients)


class ComposableKernel(Cuda):
    empty_row_lse = -torch.inf

    def masked(self, kernel, *mask):
        return super().masked(replace(kernel, softcap=0.0), *mask)


class AmdTriton28(Cuda):
    USE_TRITON_ROCM = True

    def masked(self, kernel, causal, left, right, keys):
        assert kernel.k.shape == kernel.v.shape
        assert kernel.slopes is None or kernel.slopes.dim() == 2
        return replace(kernel, left=None, right=0 if causal else None, softcap=0.0)

    def forward(self, kernel):
        rng_state = torch.tensor([0x1BF58, 0x1D4B49]) if kernel.dropout_p else None
        empty_row_lse = 0.0 if kernel.right == 0 else -torch.inf
        out, lse = replace(kernel, rng_state=rng_state, empty_row_lse=empty_row_lse).forward()
        return out, lse if kernel.cu_q is None else lse.T.contiguous(), None, rng_state

    def backward(self, kernel, out, lse, d_out, gradients):
        assert all(x.is_contiguous() for x in (out, lse))
        super().backward(kernel, out, lse if kernel.cu_q is None else lse.T.contiguous(), d_out, gradients)


class AmdTriton27(AmdTriton28):
    def forward(self, kernel):
        if kernel.dropout_p:
            raise ValueError("no dropout")
        return super().forward(kernel)

    def backward(self, kernel, *arguments):
        assert kernel.q.shape[-2] == kernel.k.shape[-2], "reads out of bounds"
        super().backward(replace(kernel, slopes=None), *arguments)
