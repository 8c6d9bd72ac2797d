"""The sizes and settings that many cases share."""

from dataclasses import replace
from typing import Any

import torch

from attnx._tools.conformance.case import QKV, Case

FP16, FP32 = torch.float16, torch.float32
SMALL: dict[str, Any] = {"batch": 1, "q_len": 31}
WIDE: dict[str, Any] = {"q_len": 30, "kv_len": 67}
TALL: dict[str, Any] = {"q_len": 67, "kv_len": 30}
GQA: dict[str, Any] = {"batch": 1, "heads": 4, "kv_heads": 2}
AT_END: dict[str, Any] = {"is_causal": True, "q_offset": "bottom_right"}


def learning(*names: str) -> tuple[str, ...]:
    return (*QKV, *names)


def learning_all(case: Case) -> Case:
    return replace(case, gradients=learning(*case.term_names))
