"""The wrong results and crashes of flash-attn's builds, each with the source or the report that shows it."""

import torch

from attnx._core.capabilities import Fault
from attnx._core.options import Feature
from attnx._core.spec import CallSpec
from attnx.backends.flash.launch import padded_size

_REPOSITORY = "https://github.com/Dao-AILab/flash-attention"
_INT32 = 2**31
_MOST_GRADIENT_COPIES = 16


def _file(tag: str, path: str) -> str:
    return f"{_REPOSITORY}/blob/{tag}/{path}"


_CUDA = _file("v2.8.3", "csrc/flash_attn")
_CK = _file("v2.8.3", "csrc/flash_attn_ck")
_TRITON_2_7 = _file("v2.7.4.post1", "flash_attn/flash_attn_triton_amd")
_TRITON_2_8 = _file("v2.8.3", "flash_attn/flash_attn_triton_amd")
_CK_TILE = "https://github.com/ROCm/composable_kernel/blob/develop/include/ck_tile"
_CK_ALIBI = f"{_CK_TILE}/ops/fmha/block/block_position_encoding.hpp"
_CK_BUFFERS = f"{_CK_TILE}/core/arch/amd_buffer_addressing.hpp"
_FA3_TILES = _file("v2.8.3", "hopper/block.h")
_FA4_TILES = _file("main", "flash_attn/cute/block_info.py")
_KEPT_IN_SEQUENCE = "the kernel gets finite copies, and the NaN is passed on to its own sequence alone"
_BEHIND_WINDOW = "a NaN in keys or values just behind every query's window reaches the result"


def _has_more_queries(spec: CallSpec) -> bool:
    return spec.q_len > spec.kv_len and Feature.PACKED not in spec.features


def _has_window_over_more_queries(spec: CallSpec) -> bool:
    return _has_more_queries(spec) and not spec.features.isdisjoint((Feature.WINDOW, Feature.TOP_LEFT))


def _padded_elements(spec: CallSpec, rows: int) -> int:
    """An upper bound on the elements of a buffer of whole 128-row tiles and 64-wide heads."""
    size = -(-max(spec.head_size, spec.value_size) // 64) * 64
    return (rows + 128 * spec.batch) * spec.heads * size


def _keeps_many_gradients(spec: CallSpec, tile: int, element_bytes: int) -> bool:
    """Whether a copy of the query's gradient for each `tile` keys makes too many, or 2 GiB in all."""
    copies = -(-max(spec.kv_len, spec.q_len if Feature.PACKED in spec.features else 0) // tile)
    return (
        copies > _MOST_GRADIENT_COPIES
        or copies * element_bytes * _padded_elements(spec, spec.q_rows) >= _INT32
    )


def _ck_keeps_many_gradients(spec: CallSpec) -> bool:
    return _keeps_many_gradients(spec, 128 if max(spec.head_size, spec.value_size) <= 128 else 64, 4)


def _has_sequence_of_2_gib(spec: CallSpec) -> bool:
    """Whether one sequence spans 2 GiB in some buffer. A backward has dq in float32, and dk for each head."""
    head = padded_size(max(spec.head_size, spec.value_size))
    query_bytes = spec.q_len * spec.heads * (4 if spec.trains else 2)
    key_bytes = spec.kv_len * (spec.heads if spec.trains else spec.kv_heads) * 2
    return max(query_bytes, key_bytes) * head >= _INT32


def _may_end_within_32_keys(spec: CallSpec) -> bool:
    """Whether the keys that a block of queries sees may end within a tile of 32."""
    is_causal = Feature.CAUSAL in spec.features
    return Feature.PACKED in spec.features or bool(spec.kv_len % 32 or (is_causal and spec.q_len % 32))


def _window_leaves_keys_behind(spec: CallSpec) -> bool:
    """Whether, at the longest lengths, some keys lie before the first query's window."""
    return (
        spec.window is not None and spec.window[0] is not None and spec.kv_len > spec.q_len + spec.window[0]
    )


def _may_load_by_tma(spec: CallSpec) -> bool:
    """Whether a page can hold a whole key tile, the smallest of which has 64 keys."""
    return spec.page_size is None or spec.page_size >= 64


def _window_faults(source: str) -> tuple[Fault, ...]:
    problem = (
        "a window's right side is measured against the key length, which moves it if there are more queries"
    )
    return (
        Fault(problem, when=_has_window_over_more_queries, source=source),
        Fault(
            f"in a packed call, {problem}",
            features={Feature.PACKED, Feature.WINDOW},
            source=source,
            cure="max_seqlen_k is raised to max_seqlen_q",
        ),
    )


def _behind_window_faults(source: str) -> tuple[Fault, ...]:
    """The faults of dense and packed calls that come of loading the whole tile in which a window starts."""
    return (
        Fault(
            _BEHIND_WINDOW,
            features={Feature.WINDOW},
            source=source,
            cure="those rows are cut from a dense call, and zeroed in a copy for a packed one",
        ),
        # A copy of all the keys could cost many times more than attention over the few in the window.
        Fault(
            f"in a packed call with more keys than queries, {_BEHIND_WINDOW}",
            features={Feature.PACKED, Feature.WINDOW},
            when=lambda spec: spec.kv_rows > spec.q_rows and _window_leaves_keys_behind(spec),
            source=source,
        ),
    )


def _behind_cache_window(layout: Feature, source: str) -> Fault:
    return Fault(
        f"in a cache, {_BEHIND_WINDOW}, and the numbers of freed pages there are followed",
        features={layout, Feature.WINDOW},
        when=_window_leaves_keys_behind,
        source=source,
    )


def _shifted_lse(source: str) -> Fault:
    return Fault(
        "causal ALiBi adds slope * j to the scores, so the lse is too high by slope * (i + S - L)",
        features={Feature.ALIBI, Feature.CAUSAL},
        source=source,
        cure="the shift is undone, or avoided by a window that hides nothing",
    )


def _unwritten_rows(source: str) -> Fault:
    return Fault(
        "rows past the last offset are left uninitialised, in the gradients too",
        features={Feature.PACKED},
        source=source,
        cure="they are set to zero",
    )


_DROPPED_LSE_GRADIENT = Fault(
    "the gradient of the lse is dropped",
    features={Feature.LSE_GRAD},
    source=_file("v2.8.3", "flash_attn/flash_attn_interface.py"),
)

FA2_FAULTS = (
    Fault(
        "the backward ignores softcap",
        "upgrade flash-attn",
        features={Feature.SOFTCAP, Feature.BACKWARD},
        versions=">=2.6,<2.6.2",
        source=f"{_REPOSITORY}/commit/5f1ae4a3",
    ),
    Fault(
        "with dropout and a head size over 192, the backward raises or, from 2.7.3, launches no kernel",
        features={Feature.DROPOUT, Feature.BACKWARD},
        devices=("sm_86", "sm_88", "sm_89", "sm_12?"),
        when=lambda spec: max(spec.head_size, spec.value_size) > 192,
        source=f"{_CUDA}/src/flash_bwd_launch_template.h",
    ),
    Fault(
        "the backward's 32-bit offsets overflow once the query has about 2^31 elements",
        "upgrade to flash-attn 2.8.3.post2",
        features={Feature.BACKWARD},
        versions="<2.8.3.post2",
        when=lambda spec: _padded_elements(spec, spec.q_rows) >= _INT32,
        source=f"{_REPOSITORY}/commit/b62d93f3",
    ),
    _DROPPED_LSE_GRADIENT,
    *_window_faults(f"{_CUDA}/flash_api.cpp"),
    *_behind_window_faults(f"{_CUDA}/src/flash_fwd_kernel.h"),
    _behind_cache_window(Feature.PAGED, f"{_CUDA}/src/flash_fwd_kernel.h"),
    Fault(
        f"in a contiguous cache, {_BEHIND_WINDOW}",
        features={Feature.KV_CACHE, Feature.WINDOW},
        source=f"{_CUDA}/src/flash_fwd_kernel.h",
        cure="cache_leftpad skips those rows",
    ),
    _shifted_lse(f"{_CUDA}/src/mask.h"),
    _unwritten_rows(f"{_CUDA}/flash_api.cpp"),
    Fault(
        "with max_seqlen_q = 1 and GQA, every sequence is taken to have a query",
        features={Feature.PACKED, Feature.GQA},
        source=f"{_CUDA}/flash_api.cpp",
        cure="max_seqlen_q is at least 2",
    ),
    Fault(
        "a row that sees no key has an lse of +inf",
        features={Feature.LSE},
        source=f"{_CUDA}/src/softmax.h",
        cure="it becomes -inf",
    ),
    Fault(
        "cache_seqlens given as an int is expanded to the number of pages",
        features={Feature.PAGED},
        versions="<2.8.4",
        source=f"{_REPOSITORY}/commit/cd9383f3",
        cure="it is always a tensor",
    ),
)

CK_FAULTS = (
    Fault("softcap is ignored", features={Feature.SOFTCAP}, source=f"{_CK}/mha_fwd.cpp"),
    Fault(
        "ALiBi holds positions in 16 bits, which wrap past 65535",
        features={Feature.ALIBI},
        when=lambda spec: max(spec.q_len, spec.kv_len) > 2**16,
        source=_CK_ALIBI,
    ),
    Fault(
        "the deterministic backward keeps a float32 copy of the query's gradient for every 64 or 128 keys, "
        "which is quadratic memory, and addresses them all with 32 bits",
        features={Feature.DETERMINISTIC},
        when=_ck_keeps_many_gradients,
        source=f"{_CK}/mha_bwd.cpp",
    ),
    Fault(
        "32-bit offsets overflow once one sequence of a tensor, or of the backward's float32 sums, has 2 GiB",
        when=_has_sequence_of_2_gib,
        source=_CK_BUFFERS,
    ),
    Fault(
        "32-bit offsets and strides overflow in a view of a tensor of 2 GiB or more",
        source=_CK_BUFFERS,
        cure="such a view is copied",
    ),
    Fault(
        "a dense backward without a random state raises, even if there is no dropout",
        features={Feature.BACKWARD},
        source=f"{_CK}/mha_bwd.cpp",
        cure="it gets one that is never read",
    ),
    Fault(
        "a packed backward writes out of bounds if there are more rows than sequences times max_seqlen_q",
        features={Feature.PACKED, Feature.BACKWARD},
        source=f"{_CK}/mha_varlen_bwd.cpp",
        cure="max_seqlen_q is raised",
    ),
    Fault(
        "a packed sequence without queries can get NaN in its key and value gradients",
        features={Feature.PACKED, Feature.BACKWARD},
        source=f"{_REPOSITORY}/pull/2421",
        cure="they are set to zero",
    ),
    Fault(
        "for a packed sequence without keys, the deterministic backward reads two copies of the query's "
        "gradient, even if it has only one",
        features={Feature.PACKED, Feature.DETERMINISTIC},
        source=f"{_CK_TILE}/ops/fmha/pipeline/block_fmha_bwd_convert_dq.hpp",
        cure="max_seqlen_k is raised until there are two",
    ),
    Fault(
        "dropout's seed is written on the default stream, so a kernel on another may read it too early",
        features={Feature.DROPOUT},
        source=f"{_CK}/mha_fwd.cpp",
        cure="on another stream the call raises",
    ),
    _DROPPED_LSE_GRADIENT,
    *_window_faults(f"{_CK}/mha_fwd.cpp"),
    *_behind_window_faults(f"{_CK_TILE}/ops/fmha/block/block_masking.hpp"),
    _shifted_lse(_CK_ALIBI),
    _unwritten_rows(f"{_CK}/mha_varlen_fwd.cpp"),
)

AMD_TRITON_FAULTS = (
    Fault(
        "the backward ignores ALiBi",
        "upgrade to flash-attn 2.8, or install the CK build",
        features={Feature.ALIBI, Feature.BACKWARD},
        versions="<2.8",
        source=f"{_TRITON_2_7}/bwd_prefill.py",
    ),
    Fault(
        "the backward indexes keys by the query's head, so GQA reads and writes out of bounds",
        "upgrade to flash-attn 2.8",
        features={Feature.GQA, Feature.BACKWARD},
        versions="<2.8",
        source=f"{_TRITON_2_7}/bwd_prefill.py",
    ),
    Fault(
        "the backward keeps a copy of the query's gradient for every 64 keys, which is quadratic memory",
        "upgrade to flash-attn 2.8",
        features={Feature.BACKWARD},
        versions="<2.8",
        when=lambda spec: _keeps_many_gradients(spec, 64, 2),
        source=f"{_TRITON_2_7}/bwd_prefill.py",
    ),
    Fault(
        "unless the lengths are multiples of 32, a row whose scores are all about -16 or less gets NaN in "
        "the query's gradient (reproduced in Triton's interpreter with 2.8.3.post2)",
        "use bfloat16, or let attnx choose the backend",
        features={Feature.BACKWARD},
        dtypes=(torch.float16,),
        versions=">=2.8,<2.8.4",
        when=_may_end_within_32_keys,
        source=f"{_TRITON_2_8}/bwd_prefill_split.py",
    ),
    *(
        Fault(
            f"{argument} is ignored",
            features={feature},
            versions="<2.8.4",
            source=f"{_TRITON_2_8}/interface_fa.py",
        )
        for argument, feature in (
            ("the window", Feature.WINDOW),
            ("softcap", Feature.SOFTCAP),
            ("the block table", Feature.PAGED),
            ("the deterministic flag", Feature.DETERMINISTIC),
        )
    ),
    Fault(
        "dropout has a constant seed, so every call drops the same entries",
        features={Feature.DROPOUT},
        versions=">=2.8",
        source=f"{_REPOSITORY}/issues/2088",
    ),
    Fault(
        "with more queries than keys, a causal row that sees no key has an lse of 0",
        features={Feature.CAUSAL},
        when=_has_more_queries,
        source=f"{_TRITON_2_8}/fwd_prefill.py",
    ),
    Fault(
        "a causal packed sequence with more queries than keys overwrites the next sequence's lse",
        features={Feature.CAUSAL, Feature.PACKED},
        source=f"{_TRITON_2_8}/fwd_prefill.py",
    ),
    Fault(
        "32-bit offsets overflow once a tensor has about 2^31 elements",
        when=lambda spec: _padded_elements(spec, max(spec.q_rows, spec.kv_rows)) >= _INT32,
        source=f"{_TRITON_2_8}/fwd_prefill.py",
    ),
    _DROPPED_LSE_GRADIENT,
    Fault(
        "a packed call's lse is [tokens, H], unlike that of the other builds",
        features={Feature.PACKED},
        versions="<2.8.4",
        source=f"{_TRITON_2_8}/fwd_prefill.py",
        cure="it is transposed",
    ),
    Fault(
        "importing it seeds Python's `random` with 42",
        versions=">=2.8",
        source=f"{_TRITON_2_8}/utils.py",
        cure="the generator's state is put back, if attnx is the first to import it",
    ),
)

FA3_FAULTS = (
    Fault(
        "a NaN past a sequence's length reaches the output, unless the cache has pages of under 64 keys",
        features={Feature.KV_CACHE},
        when=_may_load_by_tma,
        source=f"{_REPOSITORY}/issues/1745",
    ),
    Fault(
        "some builds ignore the deterministic flag, and the version does not tell which",
        features={Feature.DETERMINISTIC},
        source=f"{_REPOSITORY}/issues/2244",
    ),
    *_behind_window_faults(_FA3_TILES),
    _behind_cache_window(Feature.KV_CACHE, _FA3_TILES),
    Fault(
        "a NaN in one packed sequence, or past the last offset, reaches the results of the one before it",
        features={Feature.PACKED},
        source=f"{_REPOSITORY}/issues/2374",
        cure=_KEPT_IN_SEQUENCE,
    ),
    _unwritten_rows(_file("v2.8.3", "hopper/flash_api.cpp")),
)

FA4_FAULTS = (
    Fault(
        "with pages of 64 keys or more, a NaN in the unused part of the last page can reach the output",
        features={Feature.PAGED},
        when=_may_load_by_tma,
        source=f"{_REPOSITORY}/issues/2374",
    ),
    Fault(
        "a packed backward's 32-bit offset overflows if the output's gradient is a slice of a wider tensor",
        features={Feature.PACKED, Feature.BACKWARD},
        versions="<4.0.0b43",
        source=f"{_REPOSITORY}/issues/2611",
    ),
    *_behind_window_faults(_FA4_TILES),
    _behind_cache_window(Feature.KV_CACHE, _FA4_TILES),
    _unwritten_rows(_file("main", "flash_attn/cute/interface.py")),
    Fault(
        "a NaN in the queries or the output's gradient that follow a packed sequence reaches its key and "
        "value gradients (for rows past the last offset, reproduced on an H100 with 4.0.0b43)",
        features={Feature.PACKED, Feature.BACKWARD},
        source=_file("main", "flash_attn/cute/flash_bwd_sm90.py"),
        cure=_KEPT_IN_SEQUENCE,
    ),
)
