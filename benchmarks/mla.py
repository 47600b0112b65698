"""The `mla` cases: DecodeAttn over one latent head in shuffled pages, against FlashMLA and FlashAttention-3."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from decode import BYTES_TO_FLUSH_PREFETCHES, ints
from ours import algorithms
from timing import Algorithms, AttentionCase, Call, Workload, input_sets, random, worst_row_error
from torch import Tensor

import oprkit as ok

Attention = Callable[[Tensor, Tensor], Tensor]
"""Takes q and the pool."""

VARIANTS = ("latent-fp8", "sparse", "page-1")
_PAGE, _VALUE_SIZE, _SCALE = 64, 512, 1 / 32
_SPARSE_SHARE = 16
"""A sparse query chooses `len` slots of this many times as many, as 2,048 of 32k."""


@dataclass(frozen=True, kw_only=True)
class Case(AttentionCase):
    queries: int = 1
    kv_heads: int = 1
    head_size: int = 576

    @cached_property
    def table(self) -> Tensor:
        return torch.randperm(self.batch * self.len // _PAGE, device="cuda", dtype=torch.int32).view(self.batch, -1)

    @cached_property
    def slots(self) -> Tensor:
        return (self.table[..., None] * _PAGE + torch.arange(_PAGE, device="cuda", dtype=torch.int32)).flatten(1)

    @property
    def cached_bytes(self) -> int:
        return 2 * int(self.lengths.sum()) * self.head_size

    def inputs(self, times: int = 1) -> list[tuple[Tensor, Tensor]]:
        """Sets of q and a pool of so many `times` the pages."""
        q, pool = (self.batch, self.queries, self.heads), (times * self.table.numel(), _PAGE, 1)
        sets = input_sets(times * self.cached_bytes, BYTES_TO_FLUSH_PREFETCHES)
        return [(random(*q, self.head_size), random(*pool, self.head_size)) for _ in sets]


def _flashmla(case: Case) -> Attention:
    from flash_mla import flash_mla_with_kvcache, get_mla_metadata

    rest = case.table, ints(case.lengths), _VALUE_SIZE, get_mla_metadata()[0]
    return lambda q, pool: flash_mla_with_kvcache(q, pool, *rest, causal=case.queries > 1)[0]


def _fa3(case: Case) -> Attention:
    from flash_attn_interface import flash_attn_with_kvcache

    rest = {"cache_seqlens": ints(case.lengths), "page_table": case.table, "softmax_scale": case.head_size**-0.5}
    latent, rotary = slice(_VALUE_SIZE), slice(_VALUE_SIZE, None)
    return lambda q, pool: flash_attn_with_kvcache(
        q[..., rotary], pool[..., rotary], pool[..., latent], qv=q[..., latent], causal=True, **rest
    )


def _error(case: Case, q: Tensor, pool: Tensor, slots: Tensor, scale: float, out: Tensor) -> float:
    """Over the last query of the first, middle and last sequences."""
    worst = 0.0
    for index in {0, case.batch // 2, case.batch - 1}:
        keys = pool.flatten(0, 2)[slots[index, : case.lengths[index]]].float() * scale
        weights = (q[index, -1].float() @ keys.T * case.head_size**-0.5).softmax(-1)
        worst = max(worst, worst_row_error(out[index, -1], weights @ keys[:, :_VALUE_SIZE]))
    return worst


def _workload(case: Case, sets: list[tuple[Tensor, Tensor]], slots: Tensor, **keys: Tensor) -> Workload:
    is_quantised = sets[0][1].itemsize == 1

    def ours(handle: ok.Handle) -> Algorithms:
        def arguments(q: Tensor, pool: Tensor) -> dict[str, Any]:
            cache = handle.tensor(pool, ok.QuantizedF8(_SCALE) if is_quantised else None)
            caches = {"k_cache": cache, "v_cache": cache[..., :_VALUE_SIZE], "cache_seqlens": ints(case.lengths)}
            return {"q": q, **caches, **keys, "out": q.new_empty(*q.shape[:-1], _VALUE_SIZE), "lse": None}

        return algorithms(handle.create_operator("DecodeAttn"), [arguments(*each) for each in sets])

    error = partial(_error, case, *sets[0], slots, _SCALE if is_quantised else 1.0)
    return Workload(case.cached_bytes // (1 + is_quantised), error, ours)


def _sparse(case: Case) -> Workload:
    """Each query has slots of its own."""
    span = _SPARSE_SHARE * case.len
    chosen = torch.rand(case.batch, case.queries, span, device="cuda").topk(case.len).indices.sort().values
    chosen = (chosen + span * torch.arange(case.batch, device="cuda")[:, None, None]).int()
    chosen = chosen.masked_fill(torch.arange(case.len, device="cuda") >= ints(case.lengths)[:, None, None], -1)
    return _workload(case, case.inputs(_SPARSE_SHARE), chosen[:, -1], key_slots=chosen)


def workload(**sizes: Any) -> Workload:
    case = Case(**sizes)
    sets = case.inputs()
    plain = _workload(case, sets, case.slots, page_table=case.table)

    def calls(make: Callable[[Case], Attention]) -> list[Call]:
        attention = make(case)
        return [partial(attention, *each) for each in sets]

    def in_fp8() -> Workload:
        narrow = [(q, (pool / _SCALE).to(torch.float8_e4m3fn)) for q, pool in sets]
        return _workload(case, narrow, case.slots, page_table=case.table)

    def by_token() -> Workload:
        pools = [(q, pool.flatten(0, 1)[:, None]) for q, pool in sets]
        return _workload(case, pools, case.slots, page_table=case.slots)

    peers = {"flashmla": partial(calls, _flashmla), "fa3": partial(calls, _fa3)}
    variants = dict(zip(VARIANTS, (in_fp8, partial(_sparse, case), by_token), strict=True))
    return Workload(plain.work, plain.error, plain.ours, peers, variants)
