"""The wrong results and crashes of flash-attn's builds, each with the source or the report that shows it."""

from attnx._core.capabilities import Fault
from attnx._core.options import Feature
from attnx._core.spec import CallSpec

_REPOSITORY = "https://github.com/Dao-AILab/flash-attention"
_INT32 = 2**31


def _file(tag: str, path: str) -> str:
    return f"{_REPOSITORY}/blob/{tag}/{path}"


_CUDA = _file("v2.8.3", "csrc/flash_attn")
_CK = _file("v2.8.3", "csrc/flash_attn_ck")
_TRITON_2_7 = _file("v2.7.4.post1", "flash_attn/flash_attn_triton_amd")
_TRITON_2_8 = _file("v2.8.3", "flash_attn/flash_attn_triton_amd")
_CK_ALIBI = (
    "https://github.com/ROCm/composable_kernel/blob/develop/include/ck_tile/ops/fmha/block/"
    "block_position_encoding.hpp"
)


def _has_more_queries(spec: CallSpec) -> bool:
    return spec.q_len > spec.kv_len and Feature.PACKED not in spec.features


def _has_window_over_more_queries(spec: CallSpec) -> bool:
    return _has_more_queries(spec) and not spec.features.isdisjoint((Feature.WINDOW, Feature.TOP_LEFT))


def _padded_elements(spec: CallSpec, rows: int) -> int:
    """An upper bound on the elements of a buffer of whole 128-row tiles and 64-wide heads."""
    size = -(-max(spec.head_size, spec.value_size) // 64) * 64
    return (rows + 128 * spec.batch) * spec.heads * size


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
        devices=("sm_86", "sm_89", "sm_12?"),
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
    _DROPPED_LSE_GRADIENT,
    *_window_faults(f"{_CK}/mha_fwd.cpp"),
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
    _unwritten_rows(_file("main", "flash_attn/cute/interface.py")),
    Fault(
        "a NaN in the queries past the last offset reaches the last sequence's key and value gradients "
        "(reproduced on an H100 with 4.0.0b43)",
        features={Feature.PACKED, Feature.BACKWARD},
        source=_file("main", "flash_attn/cute/flash_bwd_sm90.py"),
        cure="those rows are zeroed",
    ),
)
