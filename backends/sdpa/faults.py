"""What torch's fused attention kernels get wrong, and how each case is kept from the user."""

import torch

from attnx._core.capabilities import Fault
from attnx._core.options import Feature
from attnx._core.spec import CallSpec

_ON_H100 = "reproduced on an H100 with torch 2.11"
_ON_CPU = "reproduced on a CPU with torch 2.13"
_TORCH = "https://github.com/pytorch/pytorch"
_KERNELS = f"{_TORCH}/blob/main/aten/src/ATen/native"

_MAX_GRID = 65535
INT32_RANGE = 2**31


def has_huge_operand(spec: CallSpec) -> bool:
    """Whether a tensor outgrows 32-bit offsets, with its key heads expanded and its head size rounded up."""
    size = max(spec.head_size, spec.value_size)
    return max(spec.q_rows, spec.kv_rows) * spec.heads * (size + -size % 32) >= INT32_RANGE


def _outgrows_efficient_offsets(spec: CallSpec) -> bool:
    scores = spec.q_len * (spec.kv_len + -spec.kv_len % 8)
    if spec.dropout_p:
        scores *= spec.batch * spec.heads
    elif spec.attn_mask is None or spec.attn_mask.shape[2] == 1:
        scores = 0
    return scores >= INT32_RANGE or has_huge_operand(spec)


def _sees_half_a_key_tile(spec: CallSpec) -> bool:
    return spec.kv_len % 128 == 64 and (Feature.CAUSAL not in spec.features or spec.q_len > spec.kv_len)


def _for_bool_masks(problem: str, source: str, *features: Feature) -> tuple[Fault, ...]:
    kinds = (Feature.KEY_PADDING, Feature.BOOL_MASK)
    return tuple(Fault(problem, features={kind, *features}, source=source) for kind in kinds)


def _causal_scale(source: str) -> Fault:
    return Fault(
        "is_causal with a scale of 0 or below gives NaN",
        features={Feature.CAUSAL},
        when=lambda spec: spec.scale <= 0,
        source=source,
        cure="the sign goes into the query",
    )


def _nan_in_padding(cure: str) -> Fault:
    return Fault(
        "NaN in padded keys or values reaches the output",
        features={Feature.KEY_PADDING},
        source=_ON_CPU,
        cure=cure,
    )


_NAN_AFTER_LAST_QUERY = Fault(
    "with is_causal, NaN in keys or values that follow the last query can reach the result",
    features={Feature.CAUSAL, Feature.TOP_LEFT},
    source="reproduced in the CPU kernel of torch 2.13; the others multiply whole tiles too",
    cure="those keys are cut off",
)
_GRID = Fault(
    f"a batch or a head count over {_MAX_GRID} fails to launch",
    when=lambda spec: max(spec.batch, spec.heads) > _MAX_GRID,
    source=f"{_TORCH}/issues/146704",
)
_LOWEST_ROW = Fault(
    "a float mask's row that is all finfo.min gives a wrong output", features={Feature.BIAS}, source=_ON_H100
)

CUDNN_FAULTS = (
    _GRID,
    _LOWEST_ROW,
    _causal_scale(_ON_H100),
    _NAN_AFTER_LAST_QUERY,
    Fault(
        "an expanded query with another head size for value gets an output whose layout cuDNN rejects",
        features={Feature.VALUE_HEAD_SIZE},
        source=f"{_TORCH}/pull/175764",
        cure="such a query is copied",
    ),
    *_for_bool_masks("a row that sees no key is not zero", _ON_H100),
    Fault(
        "a float32 mask is misread beside 16-bit inputs",
        features={Feature.BIAS},
        source=f"{_TORCH}/pull/191612",
    ),
    Fault(
        "with 64 keys over a multiple of 128, a row of scores far below zero gives NaN gradients",
        features={Feature.BACKWARD},
        devices=("sm_90",),
        when=_sees_half_a_key_tile,
        source=f"{_TORCH}/issues/196678",
    ),
    Fault(
        "a single query whose scores lie far below zero gives NaN gradients",
        features={Feature.BACKWARD},
        when=lambda spec: spec.q_len == 1,
        source="https://github.com/NVIDIA/cudnn-frontend/issues/1072",
    ),
    Fault(
        "decoding a single query gives a corrupt output",
        devices=("sm_1[01]?",),
        when=lambda spec: spec.q_len == 1,
        source=f"{_TORCH}/issues/193893",
    ),
    Fault(
        "dropout_p is rounded to a multiple of 1/16",
        features={Feature.DROPOUT},
        source=f"{_KERNELS}/transformers/cuda/sdp_utils.cpp",
    ),
    Fault(
        "a cached backward plan is reused for an output gradient with other strides",
        features={Feature.BACKWARD},
        source=f"{_KERNELS}/cudnn/MHA.cpp",
        cure="the gradient is stored like the query, and plans are kept apart from torch's own",
    ),
)

FLASH_FAULTS = (
    _GRID,
    _causal_scale(_ON_H100),
    Fault(
        "the lse of a row that sees no key is +inf",
        features={Feature.CAUSAL, Feature.LSE},
        when=lambda spec: spec.q_len > spec.kv_len,
        source="https://github.com/Dao-AILab/flash-attention/blob/v2.8.3/csrc/flash_attn/src/softmax.h",
    ),
    Fault(
        "the backward's 32-bit offsets wrap past 2^31 elements",
        features={Feature.BACKWARD},
        when=has_huge_operand,
        source="https://github.com/Dao-AILab/flash-attention/commit/b62d93f3",
    ),
)

_EFFICIENT_KERNEL = f"{_KERNELS}/transformers/cuda/mem_eff_attention/kernel_forward.h"
_CK_ADAPTER = f"{_KERNELS}/transformers/hip/flash_attn/ck"
# On these cards a program can switch torch from AOTriton to CK at any time, whereas routes are kept.
_CK_CARDS = ("gfx90a", "gfx942", "gfx950")

EFFICIENT_FAULTS = (
    _GRID,
    _LOWEST_ROW,
    _nan_in_padding("they are zeroed first"),
    _NAN_AFTER_LAST_QUERY,
    *_for_bool_masks("the lse of a row that sees no key is 0", _EFFICIENT_KERNEL, Feature.LSE),
    Fault("a float32 mask beside 16-bit inputs raises", features={Feature.BIAS}, source=_ON_H100),
    Fault(
        "an illegal memory access when only the mask needs a gradient",
        features={Feature.BIAS_GRAD},
        source=f"{_TORCH}/issues/148476",
    ),
    Fault(
        "32-bit offsets wrap past 2^31 elements", when=_outgrows_efficient_offsets, source=_EFFICIENT_KERNEL
    ),
    Fault(
        "keys and values expanded over heads give a wrong output when the length is 1 over a multiple of 32",
        source=f"{_TORCH}/issues/191937",
        cure="the lse is asked for, which rules out the kernel's shortcut for such keys",
    ),
    Fault(
        "float32 raises whenever torch is set to prefer CK",
        dtypes=(torch.float32,),
        devices=_CK_CARDS,
        source=f"{_CK_ADAPTER}/mha_fwd_ck.hip",
    ),
    Fault(
        "is_causal counts from the bottom right whenever torch is set to prefer CK",
        features={Feature.CAUSAL},
        devices=_CK_CARDS,
        when=lambda spec: spec.q_len > spec.kv_len,  # with fewer queries, the keys are cut to as many
        source=f"{_CK_ADAPTER}/me_fwd_ck.hip",
    ),
    Fault(
        "the backward does not get the forward's dropout seed whenever torch is set to prefer CK",
        features={Feature.DROPOUT, Feature.BACKWARD},
        devices=_CK_CARDS,
        source=f"{_KERNELS}/transformers/cuda/attention.cu",
    ),
    Fault(
        "a mask whose rows are not a multiple of 8 apart raises",
        source="https://github.com/facebookresearch/xformers/issues/813",
        cure="the mask is built with padded rows",
    ),
    Fault(
        "the backward crashes unless the output is stored as [B, L, H, D]",
        features={Feature.BACKWARD},
        source=f"{_TORCH}/issues/138772",
        cure="any other output is copied",
    ),
)

CPU_FAULTS = (
    _causal_scale(_ON_CPU),
    _NAN_AFTER_LAST_QUERY,
    _nan_in_padding("they are zeroed for the backward, and for a forward whose output shows NaN"),
    Fault(
        "a float32 mask is misread beside float64 inputs",
        features={Feature.BIAS},
        source=_ON_CPU,
        cure="the mask is converted",
    ),
    Fault(
        "a row with a huge lse, such as one that is all finfo.min, gets gradients up to S times too large",
        features={Feature.BACKWARD},
        source=_ON_CPU,
        cure="chunked runs the backward when the lse shows such a row",
    ),
    Fault(
        "the lse of a row that sees no key is 0",
        features={Feature.LSE},
        source=_ON_CPU,
        cure="such rows are found in the mask",
    ),
    Fault(
        "16-bit gradients lose precision as the length grows",
        features={Feature.BACKWARD},
        dtypes=(torch.float16, torch.bfloat16),
        source=_ON_CPU,
        cure="a long backward runs in float32",
    ),
    Fault(
        "a row of NaN scores, or in 16 bits a score of +inf, can give zeros",
        source=_ON_CPU,
        cure="the rows that the lse shows to be such are taken from chunked",
    ),
)
