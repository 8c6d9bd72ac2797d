"""Finds a layer's keys in the paged cache of continuous batching, and makes block tables for them.

transformers describes a step in one of two ways. A step that only decodes may have a block table. Any other
has flat lists of the slots to write and to read, from which the tables are made here. All of that runs on
the device and with sizes that are known beforehand, so a CUDA graph can replay it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnx._core.errors import InvalidInputError


class Group(NamedTuple):
    """Layers in which a token has the same slot."""

    number: int
    page_size: int
    window: int | None  # a sliding layer keeps this many keys of each sequence, in a ring
    spare_slot: int  # where padding is written
    new_key_mark: int  # stands for a key of this step among the slots that a sliding layer reads


class Layer(NamedTuple):
    """One layer's part of the cache."""

    group: Group
    keys: Tensor  # [slots, Hkv, D]
    values: Tensor

    def write(self, slots: Tensor, key: Tensor, value: Tensor) -> None:
        self.keys.index_copy_(0, slots, key)
        self.values.index_copy_(0, slots, value)

    def pages(self, size: int) -> tuple[Tensor, Tensor]:
        """Views of the keys and the values as [pages, Hkv, size, D]."""
        keys, values = (x.unflatten(0, (-1, size)).transpose(1, 2) for x in (self.keys, self.values))
        return keys, values


class Table(NamedTuple):
    """Where one step writes and reads in the layers of one group."""

    slots: Tensor  # [tokens], for the new keys
    lengths: Tensor  # [sequences], with the new keys
    pages: Tensor | None = None  # [sequences, n]; None if nothing is cached yet
    page_size: int = 1
    cached: Tensor | None = None  # [sequences], where `pages` holds only this many keys, and not the new ones


def holds_latents(cache: Any, index: int) -> bool:
    """Whether the layer caches MLA's latents, from which the model computes its keys in every step."""
    return hasattr(cache, "layer_to_allocator") and hasattr(cache.layer_to_allocator[index], "kv_lora_rank")


def find_layer(cache: Any, index: int) -> Layer:
    if hasattr(cache, "layer_to_allocator"):
        allocator = cache.layer_to_allocator[index]
        number, page_size, special = allocator.index, allocator.tokens_per_page, allocator
        # Each view runs to the end of one shared tensor. The shortest still has every slot.
        slots = allocator._kv_token_views[allocator.layer_indices[-1]][1].shape[0]
        keys, values = (x[:slots] for x in allocator._kv_token_views[index])
    else:  # transformers 5.17
        number, place = cache.layer_index_to_group_indices[index]
        allocator, page_size, special = cache.group_cache_managers[number], cache.block_size, cache
        keys, values = cache.key_cache[place], cache.value_cache[place]
    if keys.shape[0] > torch.iinfo(torch.int32).max:
        raise InvalidInputError(
            f"The paged cache has {keys.shape[0]} slots, but attnx numbers them in 32 bits. "
            "Set a lower num_blocks in the ContinuousBatchingConfig."
        )
    window = getattr(allocator, "sliding_window", None)
    group = Group(number, page_size, window, special.write_trash_index, special.sentinel_index)
    return Layer(group, keys, values)


def table_for_decoding(group: Group, lengths: Tensor, pages: Tensor) -> Table:
    """From transformers' own block table. Each sequence has one new token, or none if it is padding."""
    last = (lengths.long() - 1).clamp(min=0)
    page = pages.gather(1, last[:, None] // group.page_size)[:, 0].long()
    slots = torch.where(lengths > 0, page * group.page_size + last % group.page_size, group.spare_slot)
    return Table(slots, lengths, pages, group.page_size)


def table_of_pages(group: Group, slots: Tensor, reads: Tensor, offsets: Tensor, longest: int) -> Table:
    """For full attention, where each sequence's reads run through whole pages from their start."""
    pages = _by_sequence(reads, offsets, longest, group.page_size) // group.page_size
    return Table(slots, offsets.diff(), pages.int(), group.page_size)


def table_of_ring(
    group: Group, slots: Tensor, reads: Tensor, offsets: Tensor, queries: Tensor | None, longest: int
) -> Table:
    """For a sliding window. Its ring may start and wrap within a page, so each slot is taken as a page.

    `queries` counts each sequence's new tokens. It is None in a step that only decodes, where the new key
    replaces one that has left the window, and so can be written first.
    """
    lengths = offsets.diff()
    pages = _by_sequence(reads.int(), offsets, min(longest, reads.shape[0]), 1)
    if queries is None:
        return Table(slots, lengths, torch.where(pages == group.new_key_mark, slots.int()[:, None], pages))
    return Table(slots, lengths, pages, cached=lengths - queries)


def _by_sequence(reads: Tensor, offsets: Tensor, longest: int, stride: int) -> Tensor:
    """A row for each sequence, with every stride-th of its reads. What follows them is some other slot."""
    places = offsets[:-1, None] + torch.arange(0, longest, stride, dtype=offsets.dtype, device=offsets.device)
    return reads.index_select(0, places.clamp_(max=reads.shape[0] - 1).flatten()).view(places.shape)
