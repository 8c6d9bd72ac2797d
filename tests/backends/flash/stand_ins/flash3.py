"""FlashAttention-3's flash_attn_interface, as in flash-attn 2.8.3's source and as after its custom ops."""

from tests.backends.flash.stand_ins.kernel import TILE, Kernel, side

# fmt: off


class Released:
    def _flash_attn_forward(
        self, q, k, v, k_new, v_new, qv, out, cu_seqlens_q, cu_seqlens_k, cu_seqlens_k_new, seqused_q,
        seqused_k, max_seqlen_q, max_seqlen_k, page_table, kv_batch_idx, leftpad_k, rotary_cos, rotary_sin,
        seqlens_rotary, q_descale, k_descale, v_descale, softmax_scale, causal, window_size=(-1, -1),
        attention_chunk=0, softcap=0.0, rotary_interleaved=True, scheduler_metadata=None, num_splits=1,
        pack_gqa=None, sm_margin=0,
    ):
        return _kernel(**locals()).forward(out)

    def _flash_attn_backward(
        self, dout, q, k, v, out, softmax_lse, cu_seqlens_q, cu_seqlens_k, sequed_q, sequed_k, max_seqlen_q,
        max_seqlen_k, dq, dk, dv, softmax_scale, causal, window_size=(-1, -1), softcap=0.0,
        deterministic=False, sm_margin=0,
    ):
        _kernel(**locals()).backward(out, softmax_lse, dout, (dq, dk, dv))


class WithCustomOps:
    def _flash_attn_forward(
        self, q, k, v, k_new=None, v_new=None, qv=None, out_=None, cu_seqlens_q=None, cu_seqlens_k=None,
        cu_seqlens_k_new=None, seqused_q=None, seqused_k=None, max_seqlen_q=None, max_seqlen_k=None,
        page_table=None, kv_batch_idx=None, leftpad_k=None, rotary_cos=None, rotary_sin=None,
        seqlens_rotary=None, q_descale=None, k_descale=None, v_descale=None, softmax_scale=None,
        causal=False, window_size_left=-1, window_size_right=-1, attention_chunk=0, softcap=0.0,
        rotary_interleaved=True, scheduler_metadata=None, num_splits=1, pack_gqa=None, sm_margin=0,
    ):
        return _kernel(**locals(), window_size=(window_size_left, window_size_right)).forward(out_)

    def _flash_attn_backward(
        self, dout, q, k, v, out, softmax_lse, cu_seqlens_q=None, cu_seqlens_k=None, sequed_q=None,
        sequed_k=None, max_seqlen_q=None, max_seqlen_k=None, dq=None, dk=None, dv=None, softmax_scale=None,
        is_causal=False, window_size_left=-1, window_size_right=-1, softcap=0.0, deterministic=False,
        sm_margin=0,
    ):
        kernel = _kernel(**locals(), causal=is_causal, window_size=(window_size_left, window_size_right))
        kernel.backward(out, softmax_lse, dout, (dq, dk, dv))


def _kernel(
    *, q, k, v, softmax_scale, causal, window_size, softcap, cu_seqlens_q, cu_seqlens_k, max_seqlen_q,
    max_seqlen_k, seqused_k=None, page_table=None, **_,
):
    assert q.shape[-1] == v.shape[-1] or (q.shape[-1], v.shape[-1]) == (192, 128)
    assert all(k.stride() + v.stride())
    assert cu_seqlens_q is None or (max_seqlen_q and max_seqlen_k)
    return Kernel(
        q, k, v, softmax_scale, side(window_size[0]), 0 if causal else side(window_size[1]), softcap,
        cu_q=cu_seqlens_q, cu_k=cu_seqlens_k, max_q=max_seqlen_q, max_k=max_seqlen_k, lengths=seqused_k,
        table=page_table, value_tile=TILE if page_table is None or k.shape[1] % TILE == 0 else 1,
        overreads=("q", "k", "v", "d_out"),
    )
