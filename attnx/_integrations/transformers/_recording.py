"""Tells when a decision taken from the inputs' values or sizes would be kept for other inputs."""

import torch
from torch import Tensor
from transformers.utils import import_utils

from attnx._torch.tracing import is_exporting, is_recorded, is_tracing


def may_read(tensor: Tensor) -> bool:
    """Whether the host may look at the tensor's values: no trace or CUDA graph is being recorded."""
    return not (is_tracing() or import_utils.is_tracing(tensor) or tensor.is_meta)


def may_meet_other_sizes() -> bool:
    """Whether a graph is being recorded that will run at other sizes unchecked, unlike torch.compile's."""
    if torch.compiler.is_dynamo_compiling():
        return is_exporting()
    return is_recorded()
