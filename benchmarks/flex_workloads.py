"""The patterns of benchmarks.flex: their shapes, and their score and mask functions."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import attnx
from attnx._mods.tracing import MaskMod, ScoreMod
from attnx._tools.bench.workloads import layer

BLOCK = 128
LONG_MASK = "mask-128k"  # the row that times create_block_mask in place of a step


class Shape(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    length: int
    head_size: int


class Pattern(NamedTuple):
    mask_mod: MaskMod | None = None
    score_mod: ScoreMod | None = None
    learned: tuple[Tensor, ...] = ()
    mask_batch: int | None = None  # None if the batch shares one mask. The heads always do.
    dense_mask: Callable[[], Tensor] | None = None


class Workload(NamedTuple):
    shape: Shape
    toy_length: int
    pattern: Callable[[Shape, torch.device], Pattern]

    def sized(self, is_toy: bool) -> Shape:
        batch, heads, kv_heads, *_ = self.shape
        return Shape(min(batch, 4), 2 * heads // kv_heads, 2, self.toy_length, 16) if is_toy else self.shape


def _causal(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    return q_idx >= kv_idx


def _shares_of_4096(counts: list[int], shape: Shape, device: torch.device) -> Tensor:
    return torch.tensor([count * shape.length // 4096 for count in counts], dtype=torch.int32, device=device)


def _documents(shape: Shape, device: torch.device) -> Pattern:
    bounds = min(64, shape.length // 16), min(4100, shape.length // 2)
    lengths = layer("documents", 1, 1, shape.length, shape.head_size, documents=bounds).key_counts()
    document = torch.repeat_interleave(torch.tensor(lengths)).to(device, torch.int32)
    return Pattern(lambda b, h, q_idx, kv_idx: (q_idx >= kv_idx) & (document[q_idx] == document[kv_idx]))


def _prefix_lm(shape: Shape, device: torch.device) -> Pattern:
    prefix = _shares_of_4096([512, 1000, 1777, 3000], shape, device)
    return Pattern(lambda b, h, q_idx, kv_idx: (q_idx >= kv_idx) | (kv_idx < prefix[b]), mask_batch=4)


def _causal_pad(shape: Shape, device: torch.device) -> Pattern:
    length = _shares_of_4096([4096, 1000, 1777, 3000], shape, device)
    return Pattern(lambda b, h, q_idx, kv_idx: (q_idx >= kv_idx) & (kv_idx < length[b]), mask_batch=4)


def _neighbourhood(shape: Shape, device: torch.device) -> Pattern:
    side = round(shape.length**0.5)

    def is_near(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return ((q_idx // side - kv_idx // side).abs() <= 6) & ((q_idx % side - kv_idx % side).abs() <= 6)

    return Pattern(is_near)


def _block_sparse(shape: Shape, device: torch.device) -> Pattern:
    blocks = shape.length // BLOCK
    is_kept = (torch.randperm(blocks**2) < blocks**2 / 10).view(blocks, blocks).to(device)
    return Pattern(
        lambda b, h, q_idx, kv_idx: is_kept[q_idx // BLOCK, kv_idx // BLOCK],
        dense_mask=lambda: is_kept.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[None, None],
    )


def _alibi(shape: Shape, device: torch.device) -> Pattern:
    slopes = attnx.alibi_slopes(shape.heads, device=device)
    return Pattern(_causal, lambda score, b, h, q_idx, kv_idx: score + slopes[h] * (kv_idx - q_idx))


def _table_2d(shape: Shape, device: torch.device) -> Pattern:
    side = round(shape.length**0.5)
    table = torch.randn(shape.heads, 2 * side - 1, 2 * side - 1).to(device).requires_grad_()

    def add_table(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        down, across = q_idx // side - kv_idx // side, q_idx % side - kv_idx % side
        return score + table[h, down + (side - 1), across + (side - 1)]

    return Pattern(score_mod=add_table, learned=(table,))


def _forget_gate(shape: Shape, device: torch.device) -> Pattern:
    gates = torch.nn.functional.logsigmoid(torch.randn(shape.batch, shape.heads, shape.length) + 4)
    # Two tensors, since FlexAttention refuses to read a learned one twice.
    a, c = (gates.cumsum(2).to(device).requires_grad_() for _ in range(2))
    return Pattern(
        _causal, lambda score, b, h, q_idx, kv_idx: score + a[b, h, q_idx] - c[b, h, kv_idx], (a, c)
    )


WORKLOADS = {
    "documents": Workload(Shape(1, 32, 8, 16384, 128), 256, _documents),
    "prefix-lm": Workload(Shape(4, 16, 16, 4096, 128), 256, _prefix_lm),
    "dense-causal-pad": Workload(Shape(4, 32, 8, 4096, 128), 256, _causal_pad),
    "neighbourhood": Workload(Shape(2, 16, 16, 128 * 128, 64), 16 * 16, _neighbourhood),
    "block-sparse": Workload(Shape(1, 24, 24, 32768, 128), 512, _block_sparse),
    "alibi-mod": Workload(Shape(2, 32, 32, 4096, 128), 256, _alibi),
    "table-2d": Workload(Shape(2, 12, 12, 64 * 64, 64), 12 * 12, _table_2d),
    "swin": Workload(Shape(4096, 4, 4, 7 * 7, 32), 7 * 7, _table_2d),
    "forget-gate": Workload(Shape(2, 16, 16, 4096, 128), 256, _forget_gate),
    LONG_MASK: Workload(Shape(1, 32, 8, 131072, 128), 512, _documents),
}


def make_pattern(name: str, is_toy: bool, device: torch.device) -> Pattern:
    """The same pattern in every process. Learned tensors are float32."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return WORKLOADS[name].pattern(WORKLOADS[name].sized(is_toy), device)


def make_tensors(shape: Shape, device: torch.device) -> list[Tensor]:
    """Query, key, value and the output's gradient: the same in every process, and stored [B, L, H, D]."""
    generator = torch.Generator(device).manual_seed(0)
    sizes = [
        (shape.batch, shape.length, heads, shape.head_size)
        for heads in (shape.heads, shape.kv_heads, shape.kv_heads, shape.heads)
    ]
    return [
        torch.randn(size, generator=generator, dtype=torch.bfloat16, device=device).transpose(1, 2)
        for size in sizes
    ]
