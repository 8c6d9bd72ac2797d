"""The cache of flash_attn_with_kvcache: each sequence's slots and length, and appending to them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnx._api.positions import is_traced_size
from attnx._core import scalars
from attnx._core.errors import InvalidInputError
from attnx._runtime import checks
from attnx.compat._rotary import Rotary
from attnx.compat._validity import Validity


class Cache(NamedTuple):
    """A cache as pages. One without a block table has a single page for each sequence."""

    keys: Tensor  # [pages, page size, Hkv, D]
    values: Tensor
    table: Tensor | None  # [B, n]; None if sequence b has page b
    is_by_rows: bool = False  # the table is cache_batch_idx, as [B, 1]

    @property
    def capacity(self) -> int:
        return self.keys.shape[1] * (1 if self.table is None else self.table.shape[1])

    def pages(self) -> Tensor:
        return (
            torch.arange(self.keys.shape[0], device=self.keys.device)[:, None]
            if self.table is None
            else self.table
        )

    def without_left_padding(self, padding: Tensor) -> "Cache":
        """The cache as pages of one token, with each sequence starting after its left padding.

        A dense cache is not copied.
        """
        slots = (padding[:, None] + torch.arange(self.capacity, device=padding.device)).clamp(
            max=self.capacity - 1
        )
        keys, values = (x.flatten(0, 1)[:, None] for x in (self.keys, self.values))
        return Cache(keys, values, self.pages() * self.capacity + slots)

    def append(self, keys: Tensor, values: Tensor, lengths: Tensor, validity: Validity) -> None:
        """Write [B, new, Hkv, D] after `lengths` tokens. An unsound sequence writes nothing."""
        positions = lengths[:, None] + torch.arange(keys.shape[1], device=keys.device)
        page_size, slots = self.keys.shape[1], positions % self.keys.shape[1]
        pages = self.pages().gather(1, positions // page_size)
        pages = validity.within(
            "A new token's page", pages, self.keys.shape[0] - 1, "Assign it in block_table."
        )
        if (is_sound := validity.mask) is None:
            self.keys[pages, slots], self.values[pages, slots] = keys, values
            return
        # Leaving out rows would wait for the GPU. So an unsound sequence repeats a sound one's write or, if
        # there is none, writes back what is there.
        source = torch.where(
            is_sound, torch.arange(keys.shape[0], device=keys.device), is_sound.int().argmax()
        )
        place, writes = (pages[source], slots[source]), is_sound.any()
        for cache, new in ((self.keys, keys), (self.values, values)):
            # Not an assignment, in which torch.jit.trace would fix the shape of an example with a batch of 1.
            cache.index_put_(place, torch.where(writes, new[source], cache[place]))


def per_sequence(name: str, indices: Tensor, query: Tensor) -> Tensor:
    checks.check_tensor(name, indices, query, checks.INTEGER_DTYPES)
    if not checks.has_shape(indices, query.shape[:1]):
        raise InvalidInputError(
            f"{name} has shape {list(indices.shape)}, but must be [B] = {[query.shape[0]]}."
        )
    return indices


def find_cache(
    query: Tensor, keys: Tensor, values: Tensor, rows: Tensor | None, table: Tensor | None
) -> Cache:
    """The cache that `cache_batch_idx` (`rows`) or `block_table` describes."""
    if table is not None:
        checks.check_tensor("block_table", table, query, checks.INTEGER_DTYPES)
        if table.dim() != 2 or table.shape[0] != query.shape[0]:
            raise InvalidInputError(
                f"block_table has shape {list(table.shape)}, but must be [{query.shape[0]}, pages]."
            )
        return Cache(keys, values, table)
    if rows is not None:
        return Cache(keys, values, per_sequence("cache_batch_idx", rows, query)[:, None], is_by_rows=True)
    if keys.shape[0] < query.shape[0]:
        raise InvalidInputError(
            f"q has {query.shape[0]} sequences, but the cache {keys.shape[0]}. Give each a row."
        )
    return Cache(keys[: query.shape[0]], values[: query.shape[0]], None)


def cached_lengths(given: int | Tensor | None, q: Tensor, cache: Cache, new: int) -> Tensor | int:
    """[B] lengths that have yet to be checked, or one for all that leaves room for `new` tokens."""
    room = cache.capacity - new
    if room < 0:
        raise InvalidInputError(f"k has too many tokens. {_room_remedy(cache, new)}")
    if isinstance(given, Tensor) and not is_traced_size(given):
        if given.dim() == 0:
            # Filling takes a number on the host as it is, where a copy to the GPU would wait.
            given = q.new_empty(q.shape[:1], dtype=given.dtype).fill_(given)
        return per_sequence("cache_seqlens", given, q)
    length: Any = cache.capacity if given is None else given
    if not (scalars.is_integer(length) or is_traced_size(length)) or not 0 <= length <= room:
        raise InvalidInputError(
            f"cache_seqlens is {given!r}, but must lie in [0, {room}]. {_room_remedy(cache, new)}"
        )
    if is_traced_size(length) or is_traced_size(room):  # the graph must check its own sizes again
        return q.new_ones(q.shape[:1], dtype=torch.int32) * length
    return length


def check_new_tokens(query: Tensor, cache: Cache, keys: Tensor, values: Tensor) -> None:
    if not query.dtype == cache.keys.dtype == cache.values.dtype:
        _check_autocast_reconciles(query, cache)
    if cache.keys.shape[:3] != cache.values.shape[:3]:
        raise InvalidInputError(
            f"k_cache and v_cache have the shapes {list(cache.keys.shape)} and {list(cache.values.shape)}, "
            "but may differ only in their head size."
        )
    for name, new, old in (("k", keys, cache.keys), ("v", values, cache.values)):
        checks.check_tensor(name, new, query, (old.dtype,))
        if new.dim() != 4 or new.shape != (query.shape[0], keys.shape[1], *old.shape[2:]):
            raise InvalidInputError(
                f"{name} has shape {list(new.shape)}, but must be [{query.shape[0]}, new tokens, "
                f"{old.shape[2]}, {old.shape[3]}] to fit q and the cache, with as many in k as in v."
            )


def _check_autocast_reconciles(query: Tensor, cache: Cache) -> None:
    """Refuses differing dtypes, unless autocast will give the attention one."""
    operands = (query, cache.keys, cache.values)
    if len({x.dtype for x in checks.cast_for_autocast(*(x[:0] for x in operands))}) > 1:
        raise InvalidInputError(
            f"q, k_cache and v_cache have the dtypes {[x.dtype for x in operands]}, but must share one. Cast "
            "q, k and v, or create the caches in their dtype. Casting a cache for the call would lose the "
            "new tokens."
        )


class NewTokens(NamedTuple):
    keys: Tensor  # [B, new, Hkv, D]
    values: Tensor
    rotary: Rotary | None


class Step(NamedTuple):
    """The queries of one call, and where their sequences lie in the cache."""

    query: Tensor  # [B, L, H, D]
    cache: Cache
    lengths: Tensor | int  # [B], or one for all that is known to be sound
    padding: Tensor | None  # [B]

    def length_tensor(self) -> Tensor:
        if isinstance(self.lengths, Tensor):
            return self.lengths
        return self.query.new_full(self.query.shape[:1], self.lengths, dtype=torch.int32)

    def checked(self, new: int, validity: Validity) -> "Step":
        """The step with rows that exist, room for `new` tokens, and no more padding than tokens."""
        query, cache, lengths, padding = self
        if cache.is_by_rows:
            rows = validity.within(
                "cache_batch_idx", cache.pages(), cache.keys.shape[0] - 1, "It names a row of the cache."
            )
            cache = Cache(cache.keys, cache.values, rows, is_by_rows=True)
        if isinstance(lengths, Tensor):
            lengths = validity.within(
                "cache_seqlens", lengths, cache.capacity - new, _room_remedy(cache, new)
            )
        else:
            lengths = self.length_tensor()
        if padding is not None:
            padding = validity.within(
                "cache_leftpad", padding, lengths, "cache_seqlens counts the padding too."
            )
        return Step(query, cache, lengths, padding)


def _room_remedy(cache: Cache, new: int) -> str:
    holder = "The cache" if cache.table is None or cache.is_by_rows else "The block_table"
    return f"{holder} holds {cache.capacity} tokens a sequence, and {new} are new. Grow it before it is full."
