"""Transformers' continuous-batching cache, as pages and a page table. It describes a step by the slots that it writes,
`write_index`, and by the slot of every key that it reads, `read_index`, packed by `cu_seq_lens_k`."""

from collections.abc import Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

FULL, SLIDING = "full_attention", "sliding_attention"


class Pages(NamedTuple):
    """One layer's, as [pages, page size, KV heads, head size]."""

    k: Tensor
    v: Tensor
    table: Tensor
    slots: Tensor
    """Where the step's new tokens belong."""


def layer_type(config: Any, layer: int) -> str:
    """By the rule that the cache is laid out by."""
    if (types := getattr(config, "layer_types", None)) is not None:
        return str(types[layer])
    return FULL if getattr(config, "sliding_window", None) is None else SLIDING


def of_type(value: Any, kind: str) -> Any:
    """Lengths come as a dict by layer type, unless Transformers has already picked one."""
    return value[kind] if isinstance(value, Mapping) else value


def page_table(read_index: Tensor, offsets: Tensor, longest: int, page_size: int) -> Tensor:
    """The page of each sequence's every `page_size`-th key. Entries past a sequence's end are never read."""
    firsts = offsets[:-1, None] + torch.arange(0, longest, page_size, device=offsets.device)
    return (read_index[firsts.clamp_(max=len(read_index) - 1)] // page_size).int()


def block_table_for(step: Mapping[str, Any]) -> Tensor | None:
    """A newer cache's `update` copies every key out, unless the step has this. It takes one only if all layers are of
    full attention."""
    allocators = list(getattr(step["cache"], "cache_allocators", {}).values())
    if len(allocators) != 1 or not allocators[0].supports_block_table or not len(step["read_index"][0]):
        return None
    offsets, longest = of_type(step["cu_seq_lens_k"], FULL), of_type(longest_in(step, "k"), FULL)
    return page_table(step["read_index"][0], offsets, longest, allocators[0].tokens_per_page)[None]


def longest_in(step: Mapping[str, Any], side: str) -> Any:
    """A bound that is part of the key of Transformers' CUDA graphs. Older releases have the second name."""
    return step.get(f"max_length_{side}", step.get(f"max_seqlen_{side}"))


_tables: WeakKeyDictionary[Any, Tensor] = WeakKeyDictionary()
"""Between the first and last layer of a group, by its allocator. A model that is no twin has no hook to make them."""


def pages_of(layer: int, kind: str, step: Mapping[str, Any]) -> Pages | None:
    """None where the keys cannot be read in place: a window's cache is a ring, which a step overwrites as it reads."""
    if step.get("k_cache") is not None:
        return Pages(step["k_cache"], step["v_cache"], step["block_table"], step["write_index"][0])
    cache = step.get("cache")
    if cache is None or kind != FULL:
        return None
    group, place = cache.layer_index_to_group_indices[layer]
    if not len(read_index := step["read_index"][group]):
        return None
    allocator = cache.group_cache_managers[group]
    if place == 0:
        offsets, longest = of_type(step["cu_seq_lens_k"], kind), of_type(longest_in(step, "k"), kind)
        _tables[allocator] = page_table(read_index, offsets, longest, cache.block_size)
    k, v = (pool[place].unflatten(0, (-1, cache.block_size)) for pool in (cache.key_cache, cache.value_cache))
    table = _tables.pop(allocator) if place == len(cache.key_cache) - 1 else _tables[allocator]
    return Pages(k, v, table, step["write_index"][group])
