"""Where the documents of a packed batch begin, as the caller of a model says it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import functional

from attnx._core.errors import InvalidInputError
from attnx._integrations.transformers._mask import Mask, Packing, both
from attnx._integrations.transformers._recording import may_meet_other_sizes, may_read
from attnx._torch.tracing import is_known

PAD_INSTEAD = "Pad the batch and pass attention_mask instead."


def given_packing(arguments: Mapping[str, Any], length: int) -> Packing | None:
    """The boundaries that a padding-free collator passes as cu_seq_lens_q and its companions."""
    offsets, key_offsets = arguments.get("cu_seq_lens_q"), arguments.get("cu_seq_lens_k")
    if offsets is None:
        return None
    bounds = (arguments.get("max_length_q"), arguments.get("max_length_k"))
    # Reading a tensor's value would wait for the GPU, and any upper bound will do.
    is_usable = all(isinstance(bound, int) for bound in bounds) and not may_meet_other_sizes()
    longest = max(bounds) if is_usable else length  # type: ignore[type-var]
    return Packing(offsets, offsets if key_offsets is None else key_offsets, longest)  # type: ignore[arg-type]


def require_equal_lengths(queries: int, keys: int) -> None:
    """Refuse boundaries for a call whose keys are not its queries."""
    if queries != keys:
        raise InvalidInputError(
            f"cu_seq_lens_q was given for {queries} queries and {keys} keys, but attnx packs only as many "
            f"keys as queries, so neither after a cache nor for cross-attention. {PAD_INSTEAD}"
        )


def packing_from_starts(is_first: Tensor) -> Packing:
    """The sequences that begin where the bool [B, L] is True. Waits for the GPU."""
    starts = is_first.flatten().nonzero()[:, 0].int()
    offsets = functional.pad(starts, (0, 1), value=is_first.numel())
    return Packing(offsets, offsets, int(offsets.diff().max()))


@dataclass(eq=False)
class Documents:
    """The boundaries within a model's [B, L] tokens: given as offsets, or else by positions that restart."""

    batch: int
    length: int
    packing: Packing | None = None
    restarts: Tensor | None = None  # bool [B, L], True at the first token of each document but a row's first
    is_honoured: bool = False  # whether the tokens' mask has taken them in
    is_paired: bool = False  # whether they divide both sources and targets, and so cross-attention too

    @classmethod
    def from_arguments(
        cls, arguments: Mapping[str, Any], tokens: Tensor, positions: Any, mask: Any
    ) -> "Documents | None":
        """The boundaries that a model's arguments give, or None if they cannot mean a packed batch.

        No tensor's values are read.
        """
        batch, length = tokens.shape[:2]
        packing = given_packing(arguments, length)
        if packing is not None:
            return cls(batch, length, packing.to(tokens.device))
        if not isinstance(positions, Tensor) or mask is not None:
            return None
        if not may_meet_other_sizes() and length <= 1:
            return None
        # Multimodal rotary positions have three axes, which may all stand still within an image.
        # Where there are four, the first counts the text's tokens.
        if positions.dim() == 3 and positions.shape[0] == 4:
            positions = positions[0]
        if positions.dim() != 2 or positions.shape[1] != length:
            return None
        return cls(batch, length, restarts=_restarts(positions).to(tokens.device).expand(batch, -1))

    @property
    def is_given(self) -> bool:
        """Whether offsets or positions say where they are. Otherwise each row is one document."""
        return self.packing is not None or self.restarts is not None

    @property
    def is_by_offsets(self) -> bool:
        """Whether they were given as cu_seq_lens_q."""
        return self.packing is not None and self.restarts is None

    def fit(self, batch: int, length: int) -> bool:
        """Whether a mask or a model with [batch, length] queries can be over these tokens."""
        return bool(batch == self.batch and length == self.length)

    def may_share_a_row(self, if_unreadable: bool = False) -> bool:
        """Whether some row holds two documents. `if_unreadable` is the answer for positions in a trace."""
        if self.packing is not None:
            return bool(self.packing.query_offsets.shape[0] - 1 > self.batch)
        if self.restarts is None:
            return False
        return bool(self.restarts.any()) if may_read(self.restarts) else if_unreadable

    def keep_apart(self, mask: Mask, q_offset: int | Tensor) -> None:
        """Narrow a self-attention mask over these tokens, in place. `q_offset` counts the cached keys."""
        keys = mask.shape[3]
        if self.packing is not None:
            require_equal_lengths(self.length, keys)
            mask.packing = self.packing.to(mask.device)
        elif self.restarts is not None and (isinstance(q_offset, Tensor) or not is_known(q_offset > 0)):
            restarts = self.restarts.to(mask.device)
            if may_read(restarts) and not restarts.any():
                self.restarts = None  # the model's other masks need not look again
            elif may_read(restarts) and keys == self.length and not isinstance(q_offset, Tensor):
                self.packing = packing_from_starts(functional.pad(restarts[:, 1:], (1, 0), value=True))
                mask.packing = self.packing
            else:
                mask.allowed = both(mask.allowed, _same_document(restarts, keys, q_offset))

    def narrowed(self, mask: Tensor) -> Tensor:
        """The caller's own 4-D mask, narrowed so that no document sees another."""
        assert self.packing is not None
        require_equal_lengths(self.length, mask.shape[3])
        self.is_honoured = True
        return both(mask, self.packing.same_sequence(self.batch, self.length).to(mask.device))


def _restarts(positions: Tensor) -> Tensor:
    """Where a row's later documents begin, as a bool [B, L].

    A row is packed only if each document counts up by 1 from the row's lowest position, which need not be 0.
    Other rows, and constant ones, repeat that position for another reason.
    """
    is_lowest = positions == positions.amin(1, keepdim=True)
    rises = positions[:, 1:] == positions[:, :-1] + 1
    restarts = is_lowest[:, 1:]
    is_packed = is_lowest[:, :1] & (rises | restarts).all(1, keepdim=True) & rises.any(1, keepdim=True)
    return functional.pad(restarts & is_packed, (1, 0))


def _same_document(restarts: Tensor, keys: int, q_offset: int | Tensor) -> Tensor:
    """The bool [B, 1, L, S] mask, made without reading a value. After cached keys it hides nothing."""
    documents = restarts.cumsum(1)
    key_documents = functional.pad(documents, (0, keys - documents.shape[1]))
    offset = q_offset.view(-1, 1, 1, 1) if isinstance(q_offset, Tensor) else documents.new_full((), q_offset)
    return (documents[:, None, :, None] == key_documents[:, None, None, :]) | (offset != 0)
