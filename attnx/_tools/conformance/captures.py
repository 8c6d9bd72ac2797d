"""Makes what a case's score and mask functions capture, and its block mask."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnx._mods.blocks import lists_of
from attnx._tools.conformance.case import Blocks, Case, captured_names

_BUCKETS = 5
_DOCUMENT_ENDS = (0.07, 0.1, 0.85)  # as shares of the length; the long one holds whole tiles


class Captures:
    """Each tensor is just large enough for the call, so that a tile's spare rows index past its end."""

    def __init__(self, case: Case, generator: torch.Generator, device: torch.device) -> None:
        self.case, self.generator, self.device = case, generator, device
        if case.call == "dense":
            rows, self.keys = case.q_len, case.q_len if case.kv_len is None else case.kv_len
            offset = self.keys - rows if case.q_offset == "bottom_right" else case.q_offset
            self.offsets = torch.tensor(offset).expand(case.batch)
            self.positions = max(rows + int(self.offsets.max()), -int(self.offsets.min()), rows)
        else:
            kv_lengths = torch.tensor(case.kv_lengths or case.q_lengths)
            q_lengths = torch.tensor(case.q_lengths or case.q_len)
            self.offsets, self.keys = kv_lengths - q_lengths, int(kv_lengths.max())
            self.positions = max(self.keys, int(q_lengths.max()))
        self.batch, self.tokens = len(self.offsets), max(self.positions, self.keys)

    def of(self, function: Callable[..., Tensor] | None) -> dict[str, Any]:
        found = {name: self._make(name) for name in captured_names(function)}
        return {name: x.to(self.device) if isinstance(x, Tensor) else x for name, x in found.items()}

    def _make(self, name: str) -> Tensor | int:
        heads, generator = self.case.heads, self.generator
        shapes: dict[str, tuple[int, ...]] = {
            "scalar": (),
            "by_head": (heads,),
            "by_query": (self.batch, heads, self.positions),
            "by_key": (self.batch, heads, self.keys),
            "by_token": (self.batch, heads, self.tokens),
            "by_distance": (heads, 2 * self.positions + self.keys),
            "by_pair": (heads, self.positions, self.keys),
            "by_bucket": (heads, _BUCKETS),
            "table": (heads, 9, 13),
        }
        if name in shapes:
            return torch.randn(shapes[name], generator=generator).to(self.case.term_dtype or self.case.dtype)
        others: dict[str, Callable[[], Tensor | int]] = {
            "quarter": lambda: max(self.keys // 4, 1),
            "first_query": self.offsets.int,
            "bucket": lambda: torch.randint(
                _BUCKETS, (self.batch, self.positions, self.keys), generator=generator
            ),
            "document": self._documents,
            "ancestors": self._ancestors,
        }
        return others[name]()

    def _documents(self) -> Tensor:
        place = torch.arange(self.tokens) / self.tokens + torch.arange(self.batch)[:, None] / 12
        return torch.bucketize(place, torch.tensor(_DOCUMENT_ENDS), out_int32=True)

    def _ancestors(self) -> Tensor:
        ancestors = torch.eye(self.case.q_len, dtype=torch.bool)
        for node in range(1, len(ancestors)):
            ancestors[node] |= ancestors[(node - 1) // 2]
        return ancestors

    def block_mask(self, blocks: Blocks) -> Any:
        # Late, since this imports all of torch.compile.
        from torch.nn.attention.flex_attention import BlockMask, create_block_mask

        captured = self.of(blocks.function)

        def mask_mod(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
            return blocks.function(b, h, q, kv, **captured)

        batch, heads = ({"B": self.batch, "H": self.case.heads, "1": 1}[letter] for letter in blocks.shape)
        lengths = self.case.q_len, self.keys
        if blocks.source == "function":
            return create_block_mask(mask_mod, batch, heads, *lengths, self.device, blocks.size)
        grid = (-(-length // side) for length, side in zip(lengths, blocks.size, strict=True))
        lists = self._random_lists((batch, heads, *grid), has_full=blocks.source == "lists")
        options: dict[str, Any] = {"BLOCK_SIZE": blocks.size, "mask_mod": mask_mod, "seq_lengths": lengths}
        return BlockMask.from_kv_blocks(*lists, **options)

    def _random_lists(self, shape: tuple[int, ...], has_full: bool) -> list[Any]:
        """Lists in no order, which the function does not imply: a third each is hidden, partial and full."""
        states = torch.randperm(torch.Size(shape).numel(), generator=self.generator).view(shape) % 3
        order = torch.randperm(shape[-1], generator=self.generator)
        pairs = map(lists_of, (states == 1, states == 2) if has_full else (states > 0,))
        return [x.to(self.device) for counts, indices in pairs for x in (counts, order.int()[indices])]
