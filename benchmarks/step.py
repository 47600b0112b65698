"""The `step` cases: a serving step over shuffled pages, against FlashAttention-3 and FlashInfer's BatchAttention."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from checkout import library_of
from decode import BYTES_TO_FLUSH_PREFETCHES, PAGE, Attention, ints
from ours import algorithms
from timing import Algorithms, Call, Workload, input_sets, random, worst_row_error

import oprkit as ok

VARIANTS = ("fp8-by-token", "tree", "prefix")
"""Beside these, the cases have the `fp8` and `invariant` of the decode group."""
_SCALE, _LONGEST_DRAFT = 1 / 32, 16


@dataclass(frozen=True, kw_only=True)
class Case:
    heads: int
    kv_heads: int
    head_size: int
    requests: list[list[int]]
    """Groups of them, each as their number, their new tokens and their tokens in all."""
    shared: int = 0

    @cached_property
    def new(self) -> np.ndarray:
        return np.array([new for count, new, _ in self.requests for _ in range(count)])

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.array([length for count, _, length in self.requests for _ in range(count)])

    @cached_property
    def offsets(self) -> np.ndarray:
        return np.r_[0, self.new.cumsum()]

    @cached_property
    def own_pages(self) -> np.ndarray:
        return -(-self.lengths // PAGE) - self.shared // PAGE

    @property
    def pages(self) -> int:
        return int(self.own_pages.sum()) + self.shared // PAGE

    @cached_property
    def table(self) -> torch.Tensor:
        order = np.random.default_rng(0).permutation(self.pages)
        common, *own = np.split(order, self.shared // PAGE + np.r_[0, self.own_pages.cumsum()[:-1]])
        return ints([np.r_[common, pages, [0] * (self.own_pages.max() - len(pages))] for pages in own])

    @property
    def cached_values(self) -> int:
        return 2 * self.pages * PAGE * self.kv_heads * self.head_size

    def inputs(self, bytes_a_value: int) -> list[list[torch.Tensor]]:
        """Sets of q and the two pools."""
        query_bytes = 4 * int(self.offsets[-1]) * self.heads * self.head_size
        pool = (self.pages, PAGE, self.kv_heads, self.head_size)
        shapes = ((int(self.offsets[-1]), self.heads, self.head_size), pool, pool)
        sets = input_sets(bytes_a_value * self.cached_values + query_bytes, BYTES_TO_FLUSH_PREFETCHES)
        return [[random(*shape) for shape in shapes] for _ in sets]


def _fa3(case: Case, planned: bool = False) -> Attention:
    """A server plans the splits once a step, for all its layers. Otherwise each call starts with a kernel for that."""
    from flash_attn_interface import flash_attn_with_kvcache, get_scheduler_metadata

    lengths, longest = ints(case.lengths), int(case.new.max())
    common = {"cu_seqlens_q": ints(case.offsets), "causal": True}
    sizes = (len(lengths), longest, case.table.shape[1] * PAGE, case.heads, case.kv_heads, case.head_size)
    plan = get_scheduler_metadata(*sizes, lengths, page_size=PAGE, **common) if planned else None
    rest = {"cache_seqlens": lengths, "page_table": case.table, "max_seqlen_q": longest, "scheduler_metadata": plan}
    return partial(flash_attn_with_kvcache, **common, **rest)


def _flashinfer(case: Case) -> Attention:
    """Its planning, on the host, is not timed."""
    import flashinfer

    wrapper, used = flashinfer.BatchAttention("NHD"), -(-case.lengths // PAGE)
    pages = torch.cat([row[:count] for row, count in zip(case.table, used, strict=True)])
    arrays = (ints(case.offsets), ints([0, *used.cumsum()]), pages, ints(case.lengths))
    sizes = (case.heads, case.kv_heads, case.head_size, case.head_size, PAGE)
    wrapper.plan(*arrays, *sizes, causal=True, q_data_type=torch.bfloat16, kv_data_type=torch.bfloat16)
    return lambda q, k, v: wrapper.run(q, (k, v))[0]


def _error(case: Case, inputs: list[torch.Tensor], scale: float, tree: torch.Tensor | None, out: torch.Tensor) -> float:
    """Over every head of the first and last new tokens of the first, middle and last sequences."""
    worst, (q, *pools) = 0.0, inputs
    for index in {0, len(case.new) // 2, len(case.new) - 1}:
        new, length = int(case.new[index]), int(case.lengths[index])
        k, v = (pool[case.table[index]].flatten(0, 1)[:length].float().transpose(0, 1) * scale for pool in pools)
        for query in {0, new - 1}:
            token, seen = case.offsets[index] + query, torch.arange(length, device="cuda") <= length - new + query
            if tree is not None and new <= len(tree):
                seen[-new:] = tree[query, :new]
            scores = q[token].float().view(case.kv_heads, -1, case.head_size) @ k.mT * case.head_size**-0.5
            expected = scores.masked_fill(~seen, -torch.inf).softmax(-1) @ v
            worst = max(worst, worst_row_error(out[token], expected.flatten(0, 1)))
    return worst


def _ours(case: Case, sets: list[list[Any]], handle: ok.Handle, **more: torch.Tensor) -> Algorithms:
    common = {"cu_seqlens_q": ints(case.offsets), "seqlens_k": ints(case.lengths), "page_table": case.table, **more}
    arguments = [{"q": q, "k": k, "v": v, "out": torch.empty_like(q), "lse": None, **common} for q, k, v in sets]
    operator = handle.create_operator("FusedAttnForward", causal=True, max_seqlen_q=int(case.new.max()))
    return algorithms(operator, arguments)


def _fp8(case: Case, by_token: bool) -> Workload:
    sets = [[q, *((pool / _SCALE).to(torch.float8_e4m3fn) for pool in pools)] for q, *pools in case.inputs(1)]
    shape = sets[0][1].shape[:3] if by_token else (case.kv_heads,)
    scales = {name: torch.full(shape, _SCALE, device="cuda") for name in ("k_scale", "v_scale")}

    def ours(handle: ok.Handle) -> Algorithms:
        typed = [[q, *(handle.tensor(pool, ok.QuantizedF8(1)) for pool in pools)] for q, *pools in sets]
        return _ours(case, typed, handle, **scales)

    return Workload(case.cached_values, partial(_error, case, sets[0], _SCALE, None), ours)


def _binary_tree() -> torch.Tensor:
    """Each token sees itself and its ancestors."""
    mask = torch.eye(_LONGEST_DRAFT, dtype=torch.bool)
    for token in range(1, _LONGEST_DRAFT):
        mask[token] |= mask[(token - 1) // 2]
    return mask.cuda()


def workload(**sizes: Any) -> Workload:
    case = Case(**sizes)
    sets, work = case.inputs(2), 2 * case.cached_values
    error = partial(_error, case, sets[0], 1.0, None)

    def calls(make: Callable[[Case], Attention]) -> list[Call]:
        attention = make(case)
        return [partial(attention, *each) for each in sets]

    def invariant(handle: ok.Handle) -> Algorithms:
        library = library_of(handle)
        strict = library.create_handle(handle.device)
        strict.negative_attr = library.Attribute.ACCURACY_DEPEND_ON_BATCH
        return _ours(case, sets, strict)

    def drafting() -> Workload:
        tree = _binary_tree()
        ours = partial(_ours, case, sets, draft_mask=tree.expand(len(case.new), -1, -1).contiguous())
        return Workload(work, partial(_error, case, sets[0], 1.0, tree), ours)

    peers = {"fa3": _fa3, "fa3-planned": partial(_fa3, planned=True), "flashinfer": _flashinfer}
    return Workload(
        work=work,
        error=error,
        ours=partial(_ours, case, sets),
        peers={name: partial(calls, make) for name, make in peers.items()},
        variants={
            "fp8": partial(_fp8, case, by_token=False),
            "fp8-by-token": partial(_fp8, case, by_token=True),
            "tree": drafting,
            "prefix": partial(Workload, work, error, partial(_ours, case, sets, shared_prefix=ints([case.shared]))),
            "invariant": partial(Workload, work, error, invariant),
        },
    )
