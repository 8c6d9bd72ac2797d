"""The three public calls behind one signature, for tests of how they are compiled, replayed and scheduled."""

import contextlib

import torch

import attnx
from attnx._routing import announcing, registry
from attnx.backends.math import MathBackend

HEADS, KV_HEADS = 4, 2
# A short call that names only the family never reaches the Hopper kernels.
TRITON_ROUTES = ("triton.portable", "triton.hopper,triton")


def dense(q, k, v, **options):
    rows, keys = q.shape[2], k.shape[2]
    return attnx.scaled_dot_product_attention(
        q, k, v, is_causal=rows > 1, q_offset=keys - rows, enable_gqa=True, **options
    )


def packed(q, k, v, cu_q, cu_k, **options):
    return attnx.varlen_attention(q, k, v, cu_q, cu_k, q.shape[0], k.shape[0], is_causal=True, **options)


def paged(q, k, v, lengths, table, **options):
    return attnx.kvcache_attention(q, k, v, lengths, block_table=table, **options)


CALLS = (dense, packed, paged)


def inputs(call, rows=5, keys=7, *, size=8, trains=False, device="cpu", dtype=torch.float32):
    def floats(*shape):
        return torch.randn(*shape, size, device=device, dtype=dtype, requires_grad=trains)

    def indices(values):
        return torch.tensor(values, device=device)

    if call is packed:
        operands = floats(rows, HEADS), floats(keys, KV_HEADS), floats(keys, KV_HEADS)
        return *operands, indices([0, rows // 2, rows]), indices([0, keys // 2, keys])
    query = floats(2, rows, HEADS).detach().transpose(1, 2).requires_grad_(trains)
    operands = query, floats(2, KV_HEADS, keys), floats(2, KV_HEADS, keys)
    return (
        operands if call is dense else (*operands, indices([keys + 1, 2 * keys]), indices([[1, 0], [0, 1]]))
    )


def results(function, *arguments, **options):
    """The outputs, and the gradients of a loss that weighs every entry differently."""
    outputs = function(*arguments, **options)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    if not outputs[0].requires_grad:
        return outputs
    leaves = [x for x in (*arguments, *options.values()) if getattr(x, "requires_grad", False)]
    weights = [torch.arange(x.numel(), device=x.device).view(x.shape).sin().to(x.dtype) for x in outputs]
    return outputs + list(torch.autograd.grad(outputs, leaves, weights))


@contextlib.contextmanager
def routes():
    """Collects the name of the backend of each call that runs."""
    names = []

    def observe(route):
        names.append(route.backend.name)

    announcing.observers.append(observe)
    try:
        yield names
    finally:
        announcing.observers.remove(observe)


class Recorder(MathBackend):
    name = "recorder"

    def __init__(self):
        self.calls = []

    def attend(self, call):
        self.calls.append(call)
        return super().attend(call)


@contextlib.contextmanager
def registered(backend):
    attnx.register_backend(backend)
    try:
        yield backend
    finally:
        registry.unregister_backend(backend.name)
