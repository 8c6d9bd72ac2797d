"""The time of calls with many short sequences on a CPU, as a multiple of one torch call on the same data.

    python -m benchmarks.many_sequences [--sizes HEADS,HEAD_SIZE,LENGTH ...] [--dtype float32]

torch gets the sequences padded to a four-dimensional batch, and a dense mask that is built outside the
timing. Exits with 1 if a ratio is above 3.
"""

import argparse
import functools
import sys
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.functional import scaled_dot_product_attention as torch_attention

import attnx
from benchmarks.tables import add_json_flag, save

TARGET_RATIO = 3.0
SEQUENCES, BATCH, PAGE_SIZE = 1000, 256, 16
IMAGES, WINDOWS = 256, 4


class Sizes(NamedTuple):
    heads: int
    head_size: int
    length: int  # of the longest packed sequence and of Swin's windows; a cache holds twice as many keys
    dtype: torch.dtype

    def random(self, batch: int, length: int) -> Tensor:
        return torch.randn(batch, self.heads, length, self.head_size, dtype=self.dtype)


class Contestant(NamedTuple):
    attend: Callable[..., Tensor]
    operands: list[Tensor]

    def forward(self) -> Tensor:
        return self.attend(*self.operands)

    def step(self) -> None:
        leaves = [x.detach().requires_grad_() for x in self.operands]
        out = self.attend(*leaves)
        torch.autograd.grad(out, leaves, out.detach())


class Workload(NamedTuple):
    name: str
    ours: Contestant
    torchs: Contestant
    in_our_layout: Callable[[Tensor], Tensor] = lambda out: out
    trains: bool = True


def padded_torch(operands: list[Tensor], mask: Tensor) -> Contestant:
    return Contestant(functools.partial(torch_attention, attn_mask=mask), operands)


def causal_mask(offsets: Tensor, rows: int, keys: int) -> Tensor:
    return torch.arange(keys) <= torch.arange(rows)[:, None] + offsets[:, None, None, None]


def packed(sizes: Sizes) -> Workload:
    longest = sizes.length
    lengths = torch.randint(1, longest + 1, (SEQUENCES,))
    offsets, is_token = pad(lengths.cumsum(0), (1, 0)).int(), torch.arange(longest) < lengths[:, None]
    operands = [sizes.random(SEQUENCES, longest) for _ in range(3)]
    mask = causal_mask(torch.zeros_like(lengths), longest, longest) & is_token[:, None, None]

    def pack(x: Tensor) -> Tensor:
        return x.transpose(1, 2)[is_token]

    def attend(*tokens: Tensor) -> Tensor:
        return attnx.varlen_attention(*tokens, offsets, offsets, longest, longest, is_causal=True)

    ours = Contestant(attend, [pack(x) for x in operands])
    return Workload(f"{SEQUENCES} packed sequences", ours, padded_torch(operands, mask), pack)


def caches(sizes: Sizes) -> Iterator[Workload]:
    capacity = -(-2 * sizes.length // PAGE_SIZE) * PAGE_SIZE
    lengths = torch.randint(1, capacity + 1, (BATCH,), dtype=torch.int32)
    operands = [sizes.random(BATCH, length) for length in (1, capacity, capacity)]
    torchs = padded_torch(operands, causal_mask(lengths - 1, 1, capacity))
    attend = functools.partial(attnx.kvcache_attention, cache_seqlens=lengths)
    yield Workload(f"a cache of {BATCH}", Contestant(attend, operands), torchs, trains=False)

    order = torch.randperm(BATCH * capacity // PAGE_SIZE)
    pages = [x.unflatten(2, (-1, PAGE_SIZE)).transpose(1, 2).flatten(0, 1)[order] for x in operands[1:]]
    attend = functools.partial(attend, block_table=order.argsort().view(BATCH, -1).int())
    yield Workload(
        f"a paged cache of {BATCH}", Contestant(attend, [operands[0], *pages]), torchs, trains=False
    )


def offset_for_each_entry(sizes: Sizes) -> Workload:
    rows, keys = max(sizes.length // 4, 1), 2 * sizes.length
    offsets = torch.randint(keys - rows + 1, (BATCH,))
    operands = [sizes.random(BATCH, length) for length in (rows, keys, keys)]
    attend = functools.partial(attnx.scaled_dot_product_attention, is_causal=True, q_offset=offsets)
    torchs = padded_torch(operands, causal_mask(offsets, rows, keys))
    return Workload(f"{BATCH} query offsets", Contestant(attend, operands), torchs)


def swin(sizes: Sizes, name: str, mask_heads: int) -> Workload:
    operands = [sizes.random(IMAGES * WINDOWS, sizes.length) for _ in range(3)]
    mask = torch.randn(1, WINDOWS, mask_heads, sizes.length, sizes.length, dtype=sizes.dtype)

    def by_image(x: Tensor) -> Tensor:
        return x.unflatten(0, (IMAGES, WINDOWS))

    attend = functools.partial(attnx.scaled_dot_product_attention, attn_mask=mask)
    torchs = padded_torch(operands, mask[0].repeat(IMAGES, 1, 1, 1))
    return Workload(name, Contestant(attend, [by_image(x) for x in operands]), torchs, by_image)


def workloads(sizes: Sizes) -> Iterator[Workload]:
    yield packed(sizes)
    yield from caches(sizes)
    yield offset_for_each_entry(sizes)
    yield swin(sizes, "Swin's mask [1, N, H, L, S]", sizes.heads)
    yield swin(sizes, "Swin's mask [1, N, 1, L, S]", 1)


def best_seconds(runs: list[Callable[[], object]], repeats: int) -> list[float]:
    """The shortest time of each. They take turns, so that a busy spell of the machine slows all alike."""
    best = [float("inf")] * len(runs)
    for _ in range(repeats):
        for index, run in enumerate(runs):
            start = time.perf_counter()
            run()
            best[index] = min(best[index], time.perf_counter() - start)
    return best


def report(sizes: Sizes, repeats: int) -> dict[str, dict[str, float]]:
    """Print the times of every workload, and give the ratio of each of its passes."""
    print(f"\n{sizes}")
    print(f"{'':38}{'attnx, ms':>10}{'torch, ms':>11}{'ratio':>7}")
    ratios: dict[str, dict[str, float]] = {}
    tolerance = 100 * torch.finfo(sizes.dtype).eps
    for name, ours, torchs, in_our_layout, trains in workloads(sizes):
        torch.testing.assert_close(ours.forward(), in_our_layout(torchs.forward()), rtol=0, atol=tolerance)
        for part in ("forward", "step") if trains else ("forward",):
            own, other = best_seconds([getattr(x, part) for x in (ours, torchs)], repeats)
            ratios.setdefault(name, {})[part] = own / other
            print(f"{name:30}{part:8}{own * 1e3:10.2f}{other * 1e3:11.2f}{own / other:7.1f}")
    return ratios


def main() -> int:
    parser = argparse.ArgumentParser(description="Time calls with many short sequences against torch's.")
    parser.add_argument("--sizes", nargs="+", default=["2,16,8", "4,32,32"], metavar="HEADS,HEAD_SIZE,LENGTH")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--repeats", type=int, default=25)
    add_json_flag(parser)
    given = parser.parse_args()

    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    dtype = getattr(torch, given.dtype)
    reports = {x: report(Sizes(*map(int, x.split(",")), dtype), given.repeats) for x in given.sizes}
    save(reports, given.json)
    worst = max(max(passes.values()) for ratios in reports.values() for passes in ratios.values())
    return int(worst > TARGET_RATIO)


if __name__ == "__main__":
    sys.exit(main())
