"""One forward pass of continuous batching: writes each layer's new keys, and attends over the paged cache."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from transformers.generation.continuous_batching import PagedAttentionCache

from attnx._api.kvcache import kvcache_attention
from attnx._api.varlen import varlen_attention
from attnx._core.errors import InvalidInputError
from attnx._integrations.transformers import _pages
from attnx._integrations.transformers._name import NAME
from attnx._integrations.transformers._pages import Group, Layer, Table


class _NewKeys(NamedTuple):
    """The keys and values that this step adds to a layer, as the model holds them: [1, Hkv, tokens, D]."""

    layer: Layer
    key: Tensor
    value: Tensor


class Step:
    """What the layers of one forward pass share."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.cache = arguments["cache"]
        self._arguments = arguments
        self._offsets: Tensor = arguments["cu_seq_lens_q"]
        self._longest: int = self._length("q")
        self._only_decodes = (
            self._longest == 1 and arguments["input_ids"].shape[1] == self._offsets.shape[0] - 1
        )
        self._tables: dict[int, Table] = {}
        self._added: set[int] = set()
        self._latest: dict[int, _NewKeys] = {}  # of each group, since later layers may share them
        self._latents: set[int] = set()
        self.has_attended = False

    def add(self, index: int, key: Tensor, value: Tensor) -> bool:
        """Take a layer's new keys and values. False if they are latents, which are left to transformers."""
        if _pages.holds_latents(self.cache, index):
            self._latents.add(index)
            return False
        self._add(index, key, value)
        return True

    def _add(self, index: int, key: Tensor, value: Tensor) -> _NewKeys:
        if index in self._added:
            refuse(f"Layer {index} attends over other keys or values than the ones that it caches")
        self._added.add(index)
        layer = _pages.find_layer(self.cache, index)
        shapes = [[x.shape[1], x.shape[3]] for x in (key, value)]
        if any(shape != list(layer.keys.shape[1:]) for shape in shapes):
            refuse(
                f"Layer {index} has keys and values of [heads, size] = {shapes}, but transformers made a "
                f"paged cache for {list(layer.keys.shape[1:])}"
            )
        group = layer.group
        if group.number not in self._tables:
            self._tables[group.number] = self._table(group)
        if group.number in self._latest:
            self._write(self._latest[group.number], is_read=True)
        new = self._latest[group.number] = _NewKeys(layer, key, value)
        self._write(new, is_read=False)
        return new

    @torch.compiler.disable
    def finish(self) -> None:
        """Write the keys that are still held back."""
        for new in self._latest.values():
            self._write(new, is_read=True)

    def _write(self, new: _NewKeys, is_read: bool) -> None:
        """Write the keys if it is their turn: before the cache is read, unless they displace keys in use."""
        table = self._tables[new.layer.group.number]
        if is_read == (table.cached is not None):
            new.layer.write(table.slots, _rows(new.key), _rows(new.value))

    def _length(self, side: str) -> Any:
        # transformers 5.17 has the second name.
        return self._arguments.get(f"max_length_{side}", self._arguments.get(f"max_seqlen_{side}"))

    def _keys_of(self, kind: str) -> tuple[Tensor, int]:
        """The offsets of the sequences' keys in layers of this kind, and a bound on their lengths."""
        offsets, longest = self._arguments["cu_seq_lens_k"], self._length("k")
        return (offsets[kind], longest[kind]) if isinstance(offsets, dict) else (offsets, longest)

    def _table(self, group: Group) -> Table:
        offsets, longest = self._keys_of("full_attention" if group.window is None else "sliding_attention")
        if (pages := self._arguments.get("block_table")) is not None:
            return _pages.table_for_decoding(group, offsets.diff(), pages[group.number])
        slots, reads = (self._arguments[name][group.number] for name in ("write_index", "read_index"))
        if reads.shape[0] == 0:
            return Table(slots, offsets.diff())
        if group.window is None:
            return _pages.table_of_pages(group, slots, reads, offsets, longest)
        queries = None if self._only_decodes else self._offsets.diff()
        # Not transformers' bound, which padding cuts to the size of the cache.
        return _pages.table_of_ring(group, slots, reads, offsets, queries, group.window - 1 + self._longest)

    @torch.compiler.disable  # as is the cache's update, and each layer would be compiled anew
    def attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        options: dict[str, Any],
    ) -> Tensor:
        """One layer's attention: [1, H, tokens, D] in, [1, tokens, H, Dv] out."""
        self.has_attended = True
        index = getattr(module, "layer_idx", None)
        if index in self._latents:
            offsets, longest = self._keys_of("full_attention")
            operands = _rows(query), _rows(key), _rows(value), self._offsets, offsets
            out = varlen_attention(*operands, self._longest, longest, is_causal=True, **options)
            return out[None].contiguous()
        found = [x for x in self._latest.values() if x.key is key and x.value is value]
        if not found and index is None:
            refuse(f"{type(module).__name__} has no layer_idx, by which to find its keys")
        # In transformers 5.17 a layer leaves it to the attention function to update the cache.
        new = found[0] if found else self._add(module.layer_idx, key, value)  # type: ignore[arg-type]
        if window and window != new.layer.group.window:
            refuse(
                f"{type(module).__name__} has a sliding window of {window}, but transformers made its paged "
                f"cache for {new.layer.group.window or 'full attention'}"
            )
        return self._attend(_rows(query), new, options)[None].contiguous()

    def _attend(self, query: Tensor, new: _NewKeys, options: dict[str, Any]) -> Tensor:
        """[tokens, H, D] in, [tokens, H, Dv] out."""
        group = new.layer.group
        table = self._tables[group.number]
        options = {**options, "is_causal": True}
        if group.window is not None and not self._only_decodes:
            options["window"] = (group.window - 1, None)
        if table.pages is None:
            return self._over_new_keys(query, new, options)
        operands = (*new.layer.pages(table.page_size), table.lengths)
        if self._only_decodes:
            out = kvcache_attention(query[:, :, None], *operands, block_table=table.pages, **options)
            return out[:, :, 0]
        paged: dict[str, Any] = {
            "block_table": table.pages,
            "cu_seqlens_q": self._offsets,
            "max_seqlen_q": self._longest,
        }
        if table.cached is None:
            return kvcache_attention(query, *operands, **(options | paged))
        # A ring has no room for a chunk of new keys beside the old ones that its first queries see.
        options["return_lse"] = True
        paged |= {"mask_mod": _first_keys(table.cached), "sinks": None}
        over_ring = kvcache_attention(query, *operands, **(options | paged))
        return _merged(*self._over_new_keys(query, new, options), *over_ring)

    def _over_new_keys(self, query: Tensor, new: _NewKeys, options: dict[str, Any]) -> Any:
        offsets, longest = self._offsets, self._longest
        return varlen_attention(
            query, _rows(new.key), _rows(new.value), offsets, offsets, longest, longest, **options
        )


def _rows(heads: Tensor) -> Tensor:
    return heads[0].transpose(0, 1)


def _first_keys(counts: Tensor) -> Callable[..., Tensor]:
    return lambda b, h, q_idx, kv_idx: kv_idx < counts[b]


def _merged(out: Tensor, lse: Tensor, other: Tensor, other_lse: Tensor) -> Tensor:
    """The attention over two sets of keys, from that over each."""
    share = torch.sigmoid(other_lse - lse).nan_to_num(0.0)  # padding sees neither set
    return torch.lerp(out.float(), other.float(), share.T[..., None]).to(out.dtype)


def refuse(reason: str) -> NoReturn:
    raise InvalidInputError(f"{reason}, so attnx cannot run continuous batching. Use model.generate instead.")


def refuse_layer(module: nn.Module, mask: Any, dropout: float, kwargs: dict[str, Any]) -> None:
    """Refuse what a layer asks for beyond causal attention, a window, a softcap and sinks."""
    name = type(module).__name__
    if kwargs.get("position_bias") is not None or (mask is not None and mask.shape[-1] != 0):
        refuse(f"{name} has a mask or a bias of its own")
    if not getattr(module, "is_causal", True):
        refuse(f"{name} is not causal")
    if dropout:
        raise InvalidInputError(
            f"{name} has a dropout of {dropout}, but continuous batching takes none. Call model.eval()."
        )


_thread = threading.local()  # not a ContextVar, which torch.compile cannot trace


def running_step() -> Step | None:
    """The step of continuous batching that this thread is in."""
    return getattr(_thread, "step", None)


def is_step(kwargs: dict[str, Any]) -> bool:
    """Whether a model's keyword arguments are those of a step of continuous batching on attnx."""
    cache = kwargs.get("cache")
    return isinstance(cache, PagedAttentionCache) and cache.config._attn_implementation == NAME


def run_step(model: Any, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a model's forward as one step."""
    tokens = kwargs["input_ids"]
    # Given a 4-D mask, transformers makes none, and does not wait for the GPU to look for packed sequences.
    # It has no columns, so that a layer which attends by itself fails, and does not mix the requests.
    no_mask = torch.empty(1, 1, tokens.shape[1], 0, dtype=kwargs["cache"].dtype, device=tokens.device)
    step = _thread.step = Step(kwargs)
    try:
        result = forward(*args, **{**kwargs, "attention_mask": no_mask})
    except RuntimeError as error:
        if not step.has_attended and "(0)" in str(error):  # torch's message names the mask's size
            refuse(f"A layer of {type(model).__name__} computes with the mask itself")
        raise
    finally:
        _thread.step = None
    if not step.has_attended:
        refuse(f"No layer of {type(model).__name__} called transformers' attention interface")
    step.finish()
    return result
