"""What the launches of one pass share: its Problem, its layouts, its programs' order and its spans."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from attnx._core.call import FP8_DTYPES, heads_strides
from attnx._core.device import Device
from attnx._core.dropout import reserve_draw
from attnx.backends.triton.host.alignment import with_aligned_rows
from attnx.backends.triton.host.mods import choose_addressing, with_mods
from attnx.backends.triton.host.problem import PlannedCall, as_operand, for_tiles, operand, state_problem
from attnx.backends.triton.host.tiles import choose_tiles, for_costly_mod, for_queries
from attnx.backends.triton.kernels.arguments import Blocks, Operand
from attnx.backends.triton.kernels.geometry import Schedule, Spans
from attnx.backends.triton.kernels.seeds import Draw, draw_all_seeds
from attnx.backends.triton.kernels.spans import find_spans
from attnx.backends.triton.runtime.plan import Buffer, LaunchPlan, Number, Tiles, absent

# Tiles in the last section, for each processor, when their lengths differ. Tuned on an H100.
_LAST_SECTION_TILES = 2
_MOST_BIAS_SHARERS = 8
# So many entries stay in the L2 cache in any order. Then heads run together, as their rows are neighbours.
_CACHED_BIAS = 2**22
_SPAN_TILES = Tiles(queries=0, keys=0, warps=8, stages=1)
_SCANNED_AT_ONCE = 2**14  # entries of an aligned mask
_FEWEST_SKIPPABLE_TILES = 2
# From this many scores, times the head size, for each processor, an H100 sets the pace and not its host.
_LONG_WORK = 2**24
_LONG_DECODING = 2**19  # likewise, in elements of keys
# On an H100, one program gets through this many keys of size 128 in the host's time for a call.
MOST_KEYS_ALONE = 1024
_FEWEST_READERS = 4  # of each entry of the term
_SEED_TILES = Tiles(queries=0, keys=512, warps=4, stages=1)
_ALREADY_DRAWN = Draw(0, 0, 0)
UNSCANNED = Spans(absent(torch.int32), 0, 0, 0, 0)


def ceil_div(x: int, divisor: int) -> int:
    return -(-x // divisor)


class Planner:
    """Helps to write the plan of one pass. `call` has operands that the kernels can load."""

    def __init__(self, plan: LaunchPlan, given: PlannedCall, device: Device, precision: str) -> None:
        self.plan, self.given, self.device = plan, given, device
        self.head_size, self.value_size = plan.fix(given.query.shape[3], given.value.shape[3])  # unpadded
        self.needs_lse = True  # of a forward that leaves stats
        self.drawn_seeds, self._draw = None, _ALREADY_DRAWN
        if given.dropout_keys is None and plan.decide(operator.truth, given.dropout_p):
            batch, heads, rows, _ = given.query.shape
            width = plan.compute("seeds", operator.add, rows, given.key.shape[2])
            self.drawn_seeds = plan.allocate("dropout_keys", (batch, heads, width), torch.int32)
            self._draw = Draw(*plan.ask(" ".join(Draw._fields), reserve_draw, self.drawn_seeds))
        has_fp8 = given.key.dtype in FP8_DTYPES
        self.call = given._replace(
            query=as_operand(plan, given.query, self.head_size, has_fp8),
            key=as_operand(plan, given.key, self.head_size, has_fp8),
            value=as_operand(plan, given.value, self.value_size, has_fp8),
            attn_mask=self.as_term(given.attn_mask),
            bias=self.as_term(given.bias),
            dropout_keys=given.dropout_keys or self.drawn_seeds,
        )
        self.problem, self.variant = state_problem(plan, self.call, device, precision)
        if given.mods is not None:
            self.addressing = choose_addressing(plan, given.mods, self.problem, self.is_long())
            self.problem, self.variant = with_mods(
                plan, given.mods, self.addressing, self.problem, self.variant
            )
        self.tiles = choose_tiles(device, self.variant)
        if self.variant.has_costly_mod:
            self.tiles = for_costly_mod(self.tiles)
        if self._has_long_loops(self.problem.k_rows):  # only then are other kernels worth compiling
            self.tiles = plan.decide(for_queries, self.tiles, self.problem.q_rows)
        self.processors = device.processors or 4
        self._key_spans: Spans | None = None
        self.blocks: Blocks | None = None  # once walks.blocks_of has found them

    def draw_seeds(self, leaves_to_kernel: bool = False) -> Draw | None:
        """Fill in dropout's seeds, if the call came without them. Returns what is left to the kernel."""
        if self.call.dropout_keys is None:
            return None
        if leaves_to_kernel or self.drawn_seeds is None:
            return self._draw
        count = self.product("seed_count", *self.drawn_seeds.shape)
        programs = self.plan.compute("seed_programs", ceil_div, count, _SEED_TILES.keys)
        arguments = (self.drawn_seeds, self._draw, count)
        self.plan.launch(draw_all_seeds, programs, _SEED_TILES, arguments, (_SEED_TILES.keys,))
        return _ALREADY_DRAWN

    def as_term(self, term: Buffer | None) -> Buffer | None:
        """A mask or a bias as the kernels will read it."""
        if term is None or not (self._has_long_loops(self.given.key.shape[2]) and self._is_read_often(term)):
            return term
        return with_aligned_rows(self.plan, term)

    def _has_long_loops(self, keys: Number) -> bool:
        """Whether the GPU sets the pace, through the amount of work or through each program's share of it."""
        return self.is_long() or self.plan.decide(operator.gt, keys, MOST_KEYS_ALONE)

    def is_long(self) -> bool:
        """Whether the GPU takes so long that one more launch costs nothing."""
        sizes = *self.given.query.shape[:3], self.given.key.shape[2], max(self.head_size, self.value_size)
        return self.plan.decide(_exceeds, *sizes, _LONG_WORK * self.device.processors)

    def _is_read_often(self, term: Buffer) -> bool:
        sizes = *self.given.query.shape[:3], *term.shape[:3], *self.plan.strides_of(term)[:3]
        return self.plan.decide(_has_many_readers, *sizes)

    def launch(
        self,
        kernel: Any,
        programs: Number,
        tiles: Tiles,
        arguments: tuple[Any, ...],
        *constants: Any,
        **changes: Any,
    ) -> None:
        """Launch a kernel with a program for each strip of each tile, and its Variant before `constants`.

        `changes` are the fields in which that Variant differs from the call's.
        """
        if tiles.strips > 1:
            programs = self.product("strip_programs", programs, tiles.strips)
        variant = replace(for_tiles(self.variant, tiles), **changes)
        self.plan.launch(kernel, programs, tiles, arguments, (variant, *constants))

    def operand(self, x: Buffer) -> Operand:
        return operand(self.plan, x)

    def floats(self, name: str, *shape: Number, zeroed: bool = False) -> Buffer:
        return self.plan.allocate(name, shape, torch.float32, zeroed=zeroed)

    def like_heads(self, name: str, like: Buffer, size: int, dtype: torch.dtype | None = None) -> Buffer:
        """A new [B, H, L, size], stored as [B, L, H, size] if `like` is."""
        strides = self.strides_like(name, like, size)
        return self.plan.allocate(name, (*like.shape[:3], size), dtype or like.dtype, strides)

    def strides_like(self, name: str, like: Buffer, size: int) -> tuple[Number, ...]:
        names = " ".join(f"{name}.stride[{i}]" for i in range(4))
        return self.plan.compute(
            names, _strides_like, *like.shape[1:3], size, *self.plan.strides_of(like)[1:3]
        )

    def product(self, name: str, *factors: Number) -> Number:
        return self.plan.compute(name, operator.mul if len(factors) == 2 else _product, *factors)

    @property
    def operand_sizes(self) -> tuple[int, int, int]:
        """The unpadded head sizes of query, key and value."""
        return self.head_size, self.head_size, self.value_size

    @property
    def all_rows(self) -> Number:
        """The number of query rows over the batch and the heads."""
        return self.product("all_rows", *self.call.query.shape[:3])

    def schedule(
        self, rows: Number, tile: int, heads: Number, folds: bool = False
    ) -> tuple[Schedule, Number]:
        """The order of the programs that cover `rows` rows of `heads` heads, and how many there are.

        With `folds`, the triangles of grouped heads come in sections of one long and one short tile for each
        processor.
        """
        problem = self.problem
        terms = [x for x in (problem.bias, problem.mask) if x is not None and x.row_stride is not None]
        sizes = problem.heads, problem.q_rows, problem.k_rows
        shares_bias = self.plan.compute(
            "shares_bias", _is_any_shared, *sizes, *[x for term in terms for x in term[1:3]]
        )
        tiles, section, last_section, programs = self.plan.compute(
            "tiles section last_section programs",
            _order,
            *(rows, tile, heads, problem.batch, problem.cu_seqlens_q is not None, shares_bias),
            *(problem.heads, problem.group, problem.k_rows, problem.left, problem.right),
            *(self.processors, folds),
        )
        return Schedule(tiles, heads, section, last_section, shares_bias), programs

    def spans(self, tile: int, by_keys: bool = False, decodes: bool = False) -> Spans | None:
        """The mask's spans for tiles of queries, or of keys. A mask without rows has one span for all."""
        problem = self.problem
        if problem.mask is None:
            return None
        if not self.scans_mask(decodes):
            return UNSCANNED
        if problem.mask.row_stride is None:
            if self._key_spans is None:
                self._key_spans = self._find_spans(1, 1, 1024, False)._replace(tile_stride=0)
            return self._key_spans
        step = _SCANNED_AT_ONCE // tile if self.variant.mask_vector > 1 else 64
        return self._find_spans(problem.k_rows if by_keys else problem.q_rows, tile, step, by_keys)

    def scans_mask(self, decodes: bool) -> bool:
        if self.variant.has_float_mask and self.variant.score_mod is not None:
            return False  # the function may turn -inf into anything
        fewest_keys = _FEWEST_SKIPPABLE_TILES * self.tiles.forward.keys
        if self.plan.decide(operator.le, self.problem.k_rows, fewest_keys):
            return False
        if not (self._gains_in_decoding() if decodes else self.is_long()):
            return False
        # A bool mask is small, and its spans also spare the full tiles the work of hiding.
        has_rows = self.problem.mask.row_stride is not None
        return self.variant.has_bool_mask or not has_rows or self._is_read_often(self.call.attn_mask)

    def _gains_in_decoding(self) -> bool:
        # Unscanned, each tile of keys waits for its padding to load, which few programs cannot hide.
        if self.variant.mask_layout == "padding":
            return True
        return self.plan.decide(_holds_more, *self.call.key.shape, _LONG_DECODING * self.device.processors)

    def _find_spans(self, length: Number, lines: int, step: int, by_keys: bool) -> Spans:
        plan, problem, mask = self.plan, self.problem, self.problem.mask
        heads, tiles, programs, batch_stride, head_stride = plan.compute(
            "span_heads span_tiles span_count spans.batch_stride spans.head_stride",
            _span_sizes,
            *(*mask.pointer.shape[:2], mask.batch_stride, mask.head_stride, length, lines),
        )
        spans = plan.allocate("spans", (programs, 4), torch.int32)
        arguments = (mask, spans, heads, tiles, problem.q_rows, problem.k_rows)
        plan.launch(find_spans, programs, _SPAN_TILES, arguments, (self.variant, lines, step, by_keys))
        return Spans(spans, batch_stride, head_stride, 4, 1)


def _exceeds(batch: int, heads: int, rows: int, keys: int, size: int, work: int) -> bool:
    # With fewer rows reading the keys sets the pace, and with smaller heads the softmax.
    return batch * heads * max(rows, 128) * keys * max(size, 64) >= work


def _holds_more(batch: int, heads: int, keys: int, size: int, elements: int) -> bool:
    return batch * heads * keys * size >= elements


def _has_many_readers(batch: int, heads: int, rows: int, *sizes_and_strides: int) -> bool:
    stored_rows = math.prod(sizes_and_strides[i] for i in range(3) if sizes_and_strides[3 + i])
    return batch * heads * rows >= _FEWEST_READERS * stored_rows


def _strides_like(heads: int, rows: int, size: int, head_stride: int, row_stride: int) -> Sequence[int]:
    return heads_strides((0, heads, rows, size), (0, head_stride, row_stride))


def _product(first: int, second: int, third: int) -> int:
    return first * second * third


def _is_any_shared(heads: int, rows: int, keys: int, *strides: int) -> int:
    """1 if a large term with these batch and head strides is shared by the batch, but not by the heads."""
    if heads * rows * keys <= _CACHED_BIAS:
        return 0
    return int(any(not batch and head for batch, head in zip(strides[::2], strides[1::2], strict=True)))


def _order(
    rows: int,
    tile: int,
    heads: int,
    batch: int,
    is_packed: bool,
    shares_bias: int,
    query_heads: int,
    group: int,
    keys: int,
    left: int,
    right: int,
    processors: int,
    folds: bool,
) -> tuple[int, int, int, int]:
    """A Schedule's tiles, section and last section, and the number of programs."""
    tiles, slices = (rows // tile + batch + 1, heads) if is_packed else (-(-rows // tile), batch * heads)
    # The slices that read the same bias, or else the same keys.
    section = min(batch, _MOST_BIAS_SHARERS) if shares_bias else heads * group // query_heads
    is_triangular = right < keys <= 2 * left
    last = -(-_LAST_SECTION_TILES * processors // tiles) if is_triangular else 1
    if folds and is_triangular and group > 1 and not (shares_bias or is_packed):
        section = last = max(2 * processors // tiles, 1)
    return tiles, section, max(slices - last, 0) // section * section, tiles * slices


def _span_sizes(
    entries: int, heads: int, batch_stride: int, head_stride: int | None, length: int, lines: int
) -> tuple[int, ...]:
    entries = entries if batch_stride else 1
    heads = heads if head_stride else 1
    tiles = ceil_div(length, lines)
    return heads, tiles, entries * heads * tiles, heads * tiles * 4 * (entries > 1), tiles * 4 * (heads > 1)
