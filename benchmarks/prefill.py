"""The `prefill` cases: FusedAttnForward against cuDNN, FlashAttention-2 and FlashInfer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from cudnn_peer import CudnnGraph
from ours import algorithms
from timing import AttentionCase, Call, Workload, input_sets, random, worst_row_error
from torch.nn.attention import SDPBackend, sdpa_kernel

import oprkit as ok

Attention = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""Takes packed q, k and v."""

_CHECKED_ROWS = 256


@dataclass(frozen=True, kw_only=True)
class Case(AttentionCase):
    causal: bool

    @cached_property
    def offsets(self) -> torch.Tensor:
        return torch.tensor([0, *self.lengths.cumsum()], dtype=torch.int32, device="cuda")

    def dense(self, packed: torch.Tensor) -> torch.Tensor:
        return packed.unflatten(0, (self.batch, self.len))


def torch_attention(backend: SDPBackend, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> Any:
    """On [batch, length, heads, head_size]."""
    with sdpa_kernel(backend):
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        out = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=causal, enable_gqa=True)
    return out.transpose(1, 2)


def _through_torch(case: Case, backend: SDPBackend) -> Attention:
    return lambda *qkv: torch_attention(backend, *map(case.dense, qkv), case.causal)


def _fa2(case: Case) -> Attention:
    if case.min_len is None:
        return _through_torch(case, SDPBackend.FLASH_ATTENTION)
    lengths = (case.offsets, case.offsets, case.len, case.len)
    return lambda *qkv: torch.ops.aten._flash_attention_forward(*qkv, *lengths, 0.0, case.causal, False)[0]


def _cudnn(case: Case) -> Attention:
    """Ragged batches go to the graph API directly, with lengths ready-made."""
    if case.min_len is None:
        return _through_torch(case, SDPBackend.CUDNN_ATTENTION)
    peer = CudnnGraph()
    graph, vector = peer.graph, peer.vector

    def ragged(node: Any, heads: int) -> Any:
        row = heads * case.head_size
        node.set_dim((case.batch, heads, case.len, case.head_size)).set_stride((case.len * row, case.head_size, row, 1))
        return node.set_ragged_offset(vector(case.offsets * row))

    head_counts = (case.heads, case.kv_heads, case.kv_heads)
    inputs = [ragged(graph.tensor(dim=(1, 1, 1, 1), stride=(1, 1, 1, 1)), heads) for heads in head_counts]
    output, _ = graph.sdpa(
        *inputs,
        attn_scale=case.head_size**-0.5,
        generate_stats=False,
        use_causal_mask=case.causal,
        use_padding_mask=True,
        seq_len_q=vector(case.offsets.diff()),
        seq_len_kv=vector(case.offsets.diff()),
    )
    ragged(output.set_output(True), case.heads)
    sample = [random(int(case.lengths.sum()), heads, case.head_size) for heads in head_counts]
    return peer.fastest(inputs, output, sample)


def _flashinfer_fa3(case: Case) -> Attention:
    import flashinfer

    workspace = torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace, backend="fa3")
    sizes = (case.heads, case.kv_heads, case.head_size)
    wrapper.plan(case.offsets, case.offsets, *sizes, causal=case.causal, q_data_type=torch.bfloat16)
    return wrapper.run


def _error(case: Case, qkv: list[torch.Tensor], out: torch.Tensor) -> float:
    """Over every head of the first and last rows of the first, middle and last sequences."""
    worst = 0.0
    for index in {0, case.batch // 2, case.batch - 1}:
        tokens = slice(*case.offsets[index : index + 2].tolist())
        q, k, v, actual = (x.reshape(-1, *x.shape[-2:])[tokens].transpose(0, 1).float() for x in (*qkv, out))
        k, v = (x.repeat_interleave(case.heads // case.kv_heads, 0) for x in (k, v))
        keys = torch.arange(k.shape[1], device="cuda")
        rows = torch.cat([keys[:_CHECKED_ROWS], keys[-_CHECKED_ROWS:]])
        scores = q[:, rows] @ k.mT * case.head_size**-0.5
        if case.causal:
            scores.masked_fill_(keys > rows[:, None], -torch.inf)
        worst = max(worst, worst_row_error(actual[:, rows], scores.softmax(-1) @ v))
    return worst


def problem(handle: ok.Handle, case: Case, sets: list[list[torch.Tensor]]) -> tuple[Any, list[dict[str, Any]]]:
    """The operator, and its arguments for each set of packed q, k and v."""
    hints = {"max_seqlen_q": case.len, "max_seqlen_k": case.len}
    operator = handle.create_operator("FusedAttnForward", causal=case.causal, **hints)
    lengths = {"cu_seqlens_q": case.offsets, "cu_seqlens_k": case.offsets} if case.min_len else {}
    arguments = []
    for qkv in sets:
        q, k, v = qkv if case.min_len else map(case.dense, qkv)
        arguments.append({"q": q, "k": k, "v": v, **lengths, "out": torch.empty_like(q), "lse": None})
    return operator, arguments


def workload(handle: ok.Handle, **sizes: Any) -> Workload:
    case = Case(**sizes)
    shapes = [(int(case.lengths.sum()), heads, case.head_size) for heads in (case.heads, case.kv_heads, case.kv_heads)]
    bytes_a_set = 4 * shapes[0][0] * (case.heads + case.kv_heads) * case.head_size
    sets = [[random(*shape) for shape in shapes] for _ in input_sets(bytes_a_set)]

    def calls(make: Callable[[Case], Attention]) -> list[Call]:
        attention = make(case)
        return [partial(attention, *qkv) for qkv in sets]

    peers = {"cudnn": _cudnn, "fa2": _fa2, "flashinfer-fa3": _flashinfer_fa3}
    return Workload(
        work=4 * case.heads * case.head_size * float((case.lengths**2).sum()) / (2 if case.causal else 1),
        error=partial(_error, case, sets[0]),
        ours=algorithms(*problem(handle, case, sets)),
        peers={name: partial(calls, make) for name, make in peers.items()},
    )
