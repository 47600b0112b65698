"""The `decode` cases: DecodeAttn over shuffled pages, against cuDNN, FlashAttention-3, FlashInfer and XQA."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from checkout import library_of
from cudnn_peer import CudnnGraph
from ours import algorithms
from timing import Algorithms, AttentionCase, Call, Workload, input_sets, random, worst_row_error

import oprkit as ok

Attention = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""Takes q as [batch, heads, head_size], and the two pools."""

PAGE = 16
VARIANTS = ("int8", "fp8", "append", "invariant")
_SCALE = 1 / 32
BYTES_TO_FLUSH_PREFETCHES = 2e9
"""Reads that ask to leave L2 first never push out the few megabytes that a call prefetches. Only other calls' do."""


class Case(AttentionCase):
    @cached_property
    def table(self) -> torch.Tensor:
        return torch.randperm(self.batch * self.len // PAGE, device="cuda", dtype=torch.int32).view(self.batch, -1)

    @property
    def cached_values(self) -> int:
        return 2 * int(self.lengths.sum()) * self.kv_heads * self.head_size

    def inputs(self, bytes_a_value: int) -> list[list[torch.Tensor]]:
        """Sets of q and the two pools."""
        pool = (self.table.numel(), PAGE, self.kv_heads, self.head_size)
        shapes = ((self.batch, self.heads, self.head_size), pool, pool)
        sets = input_sets(bytes_a_value * self.cached_values, BYTES_TO_FLUSH_PREFETCHES)
        return [[random(*shape) for shape in shapes] for _ in sets]


def ints(values: Any) -> torch.Tensor:
    return torch.tensor(np.asarray(values), dtype=torch.int32, device="cuda")


def _flashinfer_workspace() -> torch.Tensor:
    return torch.zeros(512 << 20, dtype=torch.uint8, device="cuda")


def _cudnn(case: Case, sample: list[torch.Tensor]) -> Attention:
    peer, table = CudnnGraph(), case.table.view(case.batch, 1, -1, 1)
    width = case.heads * case.head_size
    dims, strides = (case.batch, case.heads, 1, case.head_size), (width, case.head_size, width, 1)
    pools = [peer.graph.tensor_like(pool.transpose(1, 2)) for pool in sample[1:]]
    inputs = [peer.graph.tensor(dim=dims, stride=strides), *pools]
    output, _ = peer.graph.sdpa(
        *inputs,
        attn_scale=case.head_size**-0.5,
        generate_stats=False,
        use_padding_mask=True,
        seq_len_q=peer.vector(ints([1] * case.batch)),
        seq_len_kv=peer.vector(ints(case.lengths)),
        paged_attention_k_table=peer.constant(table),
        paged_attention_v_table=peer.constant(table),
        paged_attention_max_seq_len_kv=case.len,
    )
    output.set_output(True).set_dim(dims).set_stride(strides)
    return peer.fastest(inputs, output, sample)


def _fa3(case: Case, sample: list[torch.Tensor], planned: bool = False) -> Attention:
    """A server plans the splits once a step, for all its layers. Otherwise each call starts with a kernel for that."""
    from flash_attn_interface import flash_attn_with_kvcache, get_scheduler_metadata

    lengths = ints(case.lengths)
    sizes = (case.batch, 1, case.len, case.heads, case.kv_heads, case.head_size)
    plan = get_scheduler_metadata(*sizes, lengths, page_size=PAGE) if planned else None
    rest = {"cache_seqlens": lengths, "page_table": case.table, "scheduler_metadata": plan}
    return lambda q, k, v: flash_attn_with_kvcache(q[:, None], k, v, **rest)


def _flashinfer(case: Case, sample: list[torch.Tensor]) -> Attention:
    import flashinfer

    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(_flashinfer_workspace(), "NHD", use_tensor_cores=True)
    used = -(-case.lengths // PAGE)
    pages = torch.cat([row[:count] for row, count in zip(case.table, used, strict=True)])
    sizes = (case.heads, case.kv_heads, case.head_size, PAGE)
    in_last_page = ints((case.lengths - 1) % PAGE + 1)
    wrapper.plan(ints([0, *used.cumsum()]), pages, in_last_page, *sizes, q_data_type=torch.bfloat16)
    return lambda q, k, v: wrapper.run(q, (k, v))


def _xqa(case: Case, sample: list[torch.Tensor]) -> Attention:
    from flashinfer.decode import xqa_batch_decode_with_kv_cache

    rest = (_flashinfer_workspace(), case.table, ints(case.lengths), case.len, case.head_size**-0.5)
    return lambda q, k, v: xqa_batch_decode_with_kv_cache(q, (k, v), *rest)


def _error(case: Case, q: torch.Tensor, pools: list[torch.Tensor], scale: float, out: torch.Tensor) -> float:
    """Over every head of the first, middle and last sequences."""
    worst = 0.0
    for index in {0, case.batch // 2, case.batch - 1}:
        tokens = (pool[case.table[index]].flatten(0, 1)[: case.lengths[index]] for pool in pools)
        k, v = (x.float().transpose(0, 1) * scale for x in tokens)
        scores = q[index].float().view(case.kv_heads, -1, case.head_size) @ k.mT * case.head_size**-0.5
        worst = max(worst, worst_row_error(out[index].view(case.heads, -1), (scores.softmax(-1) @ v).flatten(0, 1)))
    return worst


def _arguments(case: Case, q: torch.Tensor, k_cache: object, v_cache: object) -> dict[str, Any]:
    caches = {"k_cache": k_cache, "v_cache": v_cache, "cache_seqlens": ints(case.lengths), "page_table": case.table}
    return {"q": q[:, None], **caches, "out": torch.empty_like(q[:, None]), "lse": None}


def _ours(arguments: list[dict[str, Any]], handle: ok.Handle) -> Algorithms:
    return algorithms(handle.create_operator("DecodeAttn"), arguments)


def _quantised(case: Case, dtype_name: str, storage: torch.dtype) -> Workload:
    sets = [[q, *((pool / _SCALE).clamp(-127, 127).to(storage) for pool in pools)] for q, *pools in case.inputs(1)]

    def ours(handle: ok.Handle) -> Algorithms:
        dtype = getattr(library_of(handle), dtype_name)(_SCALE)
        return _ours([_arguments(case, q, *(handle.tensor(x, dtype) for x in pools)) for q, *pools in sets], handle)

    return Workload(case.cached_values, partial(_error, case, sets[0][0], sets[0][1:], _SCALE), ours)


def _appending(case: Case, sets: list[list[torch.Tensor]]) -> Workload:
    """The last token is new, and is rotated and appended in the same call."""
    angles = 6.3 * torch.rand(case.len, case.head_size // 2, device="cuda")
    new = {name: random(case.batch, 1, case.kv_heads, case.head_size) for name in "kv"}
    new |= {"cache_seqlens": ints(case.lengths - 1), "rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
    turned = torch.complex(*sets[0][0].float().chunk(2, -1)) * (1j * angles[new["cache_seqlens"], None]).exp()
    error = partial(_error, case, torch.cat([turned.real, turned.imag], -1), sets[0][1:], 1.0)
    return Workload(2 * case.cached_values, error, partial(_ours, [_arguments(case, *each) | new for each in sets]))


def workload(**sizes: Any) -> Workload:
    case = Case(**sizes)
    sets = case.inputs(2)
    arguments = [_arguments(case, *each) for each in sets]
    error = partial(_error, case, sets[0][0], sets[0][1:], 1.0)

    def calls(make: Callable[[Case, list[torch.Tensor]], Attention]) -> list[Call]:
        attention = make(case, sets[0])
        return [partial(attention, *each) for each in sets]

    def invariant(handle: ok.Handle) -> Algorithms:
        library = library_of(handle)
        strict = library.create_handle(handle.device)
        strict.negative_attr = library.Attribute.ACCURACY_DEPEND_ON_BATCH
        return _ours(arguments, strict)

    peers = {"cudnn": _cudnn, "fa3": _fa3, "fa3-planned": partial(_fa3, planned=True)}
    if case.head_size in (64, 128, 256):  # XQA has no others, and FlashInfer's kernel gives NaN at 80
        peers |= {"flashinfer": _flashinfer, "xqa": _xqa}
    return Workload(
        work=2 * case.cached_values,
        error=error,
        ours=partial(_ours, arguments),
        peers={name: partial(calls, make) for name, make in peers.items()},
        variants={
            "int8": partial(_quantised, case, "QuantizedS8", torch.int8),
            "fp8": partial(_quantised, case, "QuantizedF8", torch.float8_e4m3fn),
            "append": partial(_appending, case, sets),
            "invariant": partial(Workload, 2 * case.cached_values, error, invariant),
        },
    )
