"""What the launches of one call share: its Problem, its programs' order and its mask's spans."""

import torch
from torch import Tensor

from attnx._core.call import Call
from attnx.backends.triton.kernels.geometry import Schedule, Spans
from attnx.backends.triton.kernels.spans import find_spans
from attnx.backends.triton.launch import Launcher
from attnx.backends.triton.problem import state_problem
from attnx.backends.triton.tiles import Tiles, choose_tiles

# Tiles in the last section, for each processor, when their lengths differ. Tuned on an H100.
_LAST_SECTION_TILES = 2
_MOST_BIAS_SHARERS = 8
_SPAN_TILES = Tiles(queries=0, keys=0, warps=4, stages=1)


def ceil_div(x: int, divisor: int) -> int:
    return -(-x // divisor)


class Plan:
    def __init__(self, call: Call, launch: Launcher) -> None:
        self.call = call
        self.launch = launch
        self.problem, self.variant = state_problem(call, launch.device)
        self.tiles = choose_tiles(launch.device, self.variant)
        self.processors = launch.device.processors or 4
        self._key_spans: Spans | None = None

    def floats(self, *shape: int) -> Tensor:
        return self.call.query.new_empty(shape, dtype=torch.float32)

    def schedule(self, rows: int, tile: int, heads: int) -> tuple[Schedule, int]:
        """The order of the programs that cover `rows` rows of `heads` heads, and how many there are."""
        problem = self.problem
        section = heads * problem.group // problem.heads  # the slices that read the same keys
        if problem.cu_seqlens_q is None:
            tiles, slices = ceil_div(rows, tile), problem.batch * heads
        else:
            tiles, slices = rows // tile + problem.batch + 1, heads
        shares_bias = any(
            term is not None
            and term.row_stride is not None
            and term.batch_stride == 0
            and term.head_stride != 0
            for term in (problem.bias, problem.mask)
        )
        if shares_bias:
            section = min(problem.batch, _MOST_BIAS_SHARERS)
        is_triangular = problem.right < problem.k_rows <= 2 * problem.left
        last = ceil_div(int(_LAST_SECTION_TILES * self.processors), tiles) if is_triangular else 1
        last_section = max(slices - last, 0) // section * section
        return Schedule(tiles, heads, section, last_section, int(shares_bias)), tiles * slices

    def spans(self, tile: int, by_keys: bool = False) -> Spans | None:
        """The mask's spans for tiles of queries, or of keys. A mask without rows has one span for all."""
        mask, problem = self.call.attn_mask, self.problem
        if mask is None:
            return None
        if problem.mask.row_stride is None:
            if self._key_spans is None:
                self._key_spans = self._find_spans(mask, 1, 1, 1024, False)._replace(tile_stride=0)
            return self._key_spans
        tiles = ceil_div(problem.k_rows if by_keys else problem.q_rows, tile)
        return self._find_spans(mask, tiles, tile, 64, by_keys)

    def _find_spans(self, mask: Tensor, tiles: int, lines: int, step: int, by_keys: bool) -> Spans:
        problem = self.problem
        entries = mask.shape[0] if problem.mask.batch_stride else 1
        heads = mask.shape[1] if problem.mask.head_stride else 1
        spans = mask.new_empty((entries, heads, tiles, 4), dtype=torch.int32)
        arguments = (problem.mask, spans, heads, tiles, problem.q_rows, problem.k_rows)
        self.launch(
            find_spans, entries * heads * tiles, _SPAN_TILES, arguments, (self.variant, lines, step, by_keys)
        )
        return Spans(spans, heads * tiles * 4 if entries > 1 else 0, tiles * 4 if heads > 1 else 0, 4)
