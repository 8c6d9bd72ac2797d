"""What the launches of one pass share: its Problem, its layouts, its programs' order and its spans."""

import operator
from collections.abc import Sequence

import torch

from attnx._core.call import heads_strides
from attnx._core.device import Device
from attnx._core.dropout import draw_seeds
from attnx.backends.triton.host.problem import (
    PlannedCall,
    as_operand,
    operand,
    state_problem,
    with_aligned_rows,
)
from attnx.backends.triton.host.tiles import choose_tiles
from attnx.backends.triton.kernels.arguments import Operand
from attnx.backends.triton.kernels.geometry import Schedule, Spans
from attnx.backends.triton.kernels.spans import find_spans
from attnx.backends.triton.runtime.plan import Buffer, LaunchPlan, Number, Tiles, absent

# Tiles in the last section, for each processor, when their lengths differ. Tuned on an H100.
_LAST_SECTION_TILES = 2
_MOST_BIAS_SHARERS = 8
_SPAN_TILES = Tiles(queries=0, keys=0, warps=4, stages=1)
_FEWEST_SKIPPABLE_TILES = 2
# An H100 takes as long over this many scores on each processor as its host takes over two launches.
_SCORES_FOR_A_PASS = 2**17
_FEWEST_READS = 4  # of each entry of a term
UNSCANNED = Spans(absent(torch.int32), 0, 0, 0, 0)


def ceil_div(x: int, divisor: int) -> int:
    return -(-x // divisor)


class Planner:
    """Helps to write the plan of one pass. `call` has operands that the kernels can load."""

    def __init__(self, plan: LaunchPlan, given: PlannedCall, device: Device, precision: str) -> None:
        self.plan, self.given, self.device = plan, given, device
        self.head_size, self.value_size = plan.fix(given.query.shape[3], given.value.shape[3])  # unpadded
        draws = given.dropout_keys is None and plan.decide(operator.truth, given.dropout_p)
        self.drawn_seeds = self.draw_seeds() if draws else None
        self.call = given._replace(
            query=as_operand(plan, given.query, self.head_size),
            key=as_operand(plan, given.key, self.head_size),
            value=as_operand(plan, given.value, self.value_size),
            attn_mask=self.as_term(given.attn_mask),
            bias=self.as_term(given.bias),
            dropout_keys=given.dropout_keys or self.drawn_seeds,
        )
        self.problem, self.variant = state_problem(plan, self.call, device, precision)
        self.tiles = choose_tiles(device, self.variant)
        self.processors = device.processors or 4
        self._key_spans: Spans | None = None

    def draw_seeds(self) -> Buffer:
        """Plan the seeds of a call with dropout that came without any."""
        shape = self.seeds_shape()
        return self.plan.apply(
            "dropout_keys", _drawn, self.given.query, shape, dtype=torch.int32, shape=shape
        )

    def seeds_shape(self) -> tuple[Number, ...]:
        batch, heads, rows, _ = self.given.query.shape
        return batch, heads, self.plan.compute("seeds", operator.add, rows, self.given.key.shape[2])

    def as_term(self, term: Buffer | None) -> Buffer | None:
        """A mask or a bias as the kernels will read it."""
        return (
            with_aligned_rows(self.plan, term) if term is not None and self._is_worth_a_pass(term) else term
        )

    def _is_worth_a_pass(self, term: Buffer) -> bool:
        """Whether the call is so long, and reads the term so often, that a launch to prepare it pays."""
        sizes = *self.given.query.shape[:3], self.given.key.shape[2], *term.shape[:3]
        return self.plan.decide(
            _repays_a_pass, *sizes, *self.plan.strides_of(term)[:3], self.device.processors
        )

    def operand(self, x: Buffer) -> Operand:
        return operand(self.plan, x)

    def floats(self, name: str, *shape: Number, zeroed: bool = False) -> Buffer:
        return self.plan.allocate(name, shape, torch.float32, zeroed=zeroed)

    def like_heads(
        self, name: str, like: Buffer, size: int, dtype: torch.dtype | None = None, zeroed: bool = False
    ) -> Buffer:
        """A new [B, H, L, size], stored as [B, L, H, size] if `like` is."""
        strides = self.strides_like(name, like, size)
        return self.plan.allocate(name, (*like.shape[:3], size), dtype or like.dtype, strides, zeroed)

    def strides_like(self, name: str, like: Buffer, size: int) -> tuple[Number, ...]:
        names = " ".join(f"{name}.stride[{i}]" for i in range(4))
        return self.plan.compute(
            names, _strides_like, *like.shape[1:3], size, *self.plan.strides_of(like)[1:3]
        )

    def product(self, name: str, *factors: Number) -> Number:
        return self.plan.compute(name, operator.mul if len(factors) == 2 else _product, *factors)

    @property
    def all_rows(self) -> Number:
        """The number of query rows over the batch and the heads."""
        return self.product("all_rows", *self.call.query.shape[:3])

    def schedule(self, rows: Number, tile: int, heads: Number) -> tuple[Schedule, Number]:
        """The order of the programs that cover `rows` rows of `heads` heads, and how many there are."""
        problem = self.problem
        terms = [x for x in (problem.bias, problem.mask) if x is not None and x.row_stride is not None]
        shares_bias = self.plan.compute(
            "shares_bias", _is_any_shared, *[x for term in terms for x in term[1:3]]
        )
        tiles, section, last_section, programs = self.plan.compute(
            "tiles section last_section programs",
            _order,
            *(rows, tile, heads, problem.batch, problem.cu_seqlens_q is not None, shares_bias),
            *(problem.heads, problem.group, problem.k_rows, problem.left, problem.right, self.processors),
        )
        return Schedule(tiles, heads, section, last_section, shares_bias), programs

    def spans(self, tile: int, by_keys: bool = False) -> Spans | None:
        """The mask's spans for tiles of queries, or of keys. A mask without rows has one span for all."""
        problem = self.problem
        if problem.mask is None:
            return None
        if not self._scans_mask():
            return UNSCANNED
        if problem.mask.row_stride is None:
            if self._key_spans is None:
                self._key_spans = self._find_spans(1, 1, 1024, False)._replace(tile_stride=0)
            return self._key_spans
        return self._find_spans(problem.k_rows if by_keys else problem.q_rows, tile, 64, by_keys)

    def _scans_mask(self) -> bool:
        if self.plan.decide(
            operator.le, self.problem.k_rows, _FEWEST_SKIPPABLE_TILES * self.tiles.forward.keys
        ):
            return False
        # A bool mask's spans also spare its full tiles the work of hiding.
        return self.variant.has_bool_mask or self._is_worth_a_pass(self.call.attn_mask)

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


def _drawn(like: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    return draw_seeds(shape, like.device)


def _repays_a_pass(
    batch: int, heads: int, rows: int, keys: int, term_entries: int, term_heads: int, term_rows: int,
    entry_stride: int, head_stride: int, row_stride: int, processors: int,
) -> bool:  # fmt: skip
    stored_rows = (term_entries if entry_stride else 1) * (term_heads if head_stride else 1)
    stored_rows *= term_rows if row_stride else 1
    all_rows = batch * heads * rows
    return all_rows >= _FEWEST_READS * stored_rows and all_rows * keys >= _SCORES_FOR_A_PASS * processors


def _strides_like(heads: int, rows: int, size: int, head_stride: int, row_stride: int) -> Sequence[int]:
    return heads_strides((0, heads, rows, size), (0, head_stride, row_stride))


def _product(first: int, second: int, third: int) -> int:
    return first * second * third


def _is_any_shared(*strides: int) -> int:
    """1 if a term with these batch and head strides is shared by the batch, but not by the heads."""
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
) -> tuple[int, int, int, int]:
    """A Schedule's tiles, section and last section, and the number of programs."""
    tiles, slices = (rows // tile + batch + 1, heads) if is_packed else (-(-rows // tile), batch * heads)
    # The slices that read the same bias, or else the same keys.
    section = min(batch, _MOST_BIAS_SHARERS) if shares_bias else heads * group // query_heads
    is_triangular = right < keys <= 2 * left
    last = -(-_LAST_SECTION_TILES * processors // tiles) if is_triangular else 1
    return tiles, section, max(slices - last, 0) // section * section, tiles * slices


def _span_sizes(
    entries: int, heads: int, batch_stride: int, head_stride: int | None, length: int, lines: int
) -> tuple[int, ...]:
    entries, heads, tiles = (
        entries if batch_stride else 1,
        heads if head_stride else 1,
        ceil_div(length, lines),
    )
    return heads, tiles, entries * heads * tiles, heads * tiles * 4 * (entries > 1), tiles * 4 * (heads > 1)
