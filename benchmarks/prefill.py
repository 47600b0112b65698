"""The `prefill` cases: FusedAttnForward against cuDNN, FlashAttention-2 and -3, and FlashInfer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from cudnn_peer import CudnnGraph
from ours import algorithms
from timing import Algorithms, AttentionCase, Call, Workload, input_sets, random, worst_row_error
from torch.nn.attention import SDPBackend, sdpa_kernel

import oprkit as ok

Attention = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""Takes packed q, k and v."""

_CHECKED_ROWS = 256
_RULES = ("bias", "mask", "softcap", "alibi")
_PAGES = {f"pages-{page}": page for page in (1, 16, 256)}
_HEAD_SIZES = {f"head-{size}": size for size in (80, 96, 192)}
VARIANTS = (*_RULES, *_PAGES, *_HEAD_SIZES)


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


def fa3_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, deterministic: bool = False) -> Any:
    """On [batch, length, heads, head_size]. At such lengths, packing grouped heads into one tile gains it nothing."""
    from flash_attn_interface import flash_attn_func

    return flash_attn_func(q, k, v, causal=causal, pack_gqa=False, deterministic=deterministic)


def _fa3(case: Case) -> Attention:
    from flash_attn_interface import flash_attn_varlen_func

    if case.min_len is None:
        return lambda *qkv: fa3_attention(*map(case.dense, qkv), case.causal)
    lengths = (case.offsets, case.offsets, case.len, case.len)
    return lambda *qkv: flash_attn_varlen_func(*qkv, *lengths, causal=case.causal)


def _cudnn(case: Case) -> Attention:
    """Ragged batches go to the graph API directly, with lengths ready-made."""
    if case.min_len is None:
        return _through_torch(case, SDPBackend.CUDNN_ATTENTION)
    import cudnn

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
        implementation=cudnn.attention_implementation.COMPOSITE,  # the default takes up to 1.7 times as long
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


def _error(case: Case, qkv: list[torch.Tensor], out: torch.Tensor, rules: Mapping[str, Any] | None = None) -> float:
    """Over every head of the first and last rows of the first, middle and last sequences."""
    worst = 0.0
    for index in {0, case.batch // 2, case.batch - 1}:
        tokens = slice(*case.offsets[index : index + 2].tolist())
        q, k, v, actual = (x.reshape(-1, *x.shape[-2:])[tokens].transpose(0, 1).float() for x in (*qkv, out))
        k, v = (x.repeat_interleave(case.heads // case.kv_heads, 0) for x in (k, v))
        keys = torch.arange(k.shape[1], device="cuda")
        rows = torch.cat([keys[:_CHECKED_ROWS], keys[-_CHECKED_ROWS:]])
        scores = _under_rules(q[:, rows] @ k.mT * case.head_size**-0.5, rules or {}, index, rows, keys)
        if case.causal:
            scores.masked_fill_(keys > rows[:, None], -torch.inf)
        worst = max(worst, worst_row_error(actual[:, rows], scores.softmax(-1) @ v))
    return worst


def _under_rules(
    scores: torch.Tensor, rules: Mapping[str, Any], sequence: int, rows: torch.Tensor, keys: torch.Tensor
) -> torch.Tensor:
    if cap := rules.get("softcap"):
        return cap * (scores / cap).tanh()
    if "alibi_slopes" in rules:
        return scores - rules["alibi_slopes"][:, None, None] * (rows[:, None] - keys).abs()
    if "bias" not in rules:
        return scores
    bias = rules["bias"][sequence % len(rules["bias"]), :, rows, : len(keys)]
    return scores.masked_fill(~bias, -torch.inf) if bias.dtype == torch.bool else scores + bias


def _rules(case: Case, variant: str) -> dict[str, Any]:
    if variant == "bias":
        return {"bias": random(1, case.heads, case.len, case.len)}
    if variant == "mask":
        keeps = torch.rand(case.batch, 1, case.len, case.len, device="cuda") < 0.7
        keeps[..., 0] = True
        return {"bias": keeps}
    slopes = 2 ** (-8 * torch.arange(1, case.heads + 1, device="cuda") / case.heads)
    return {"alibi_slopes": slopes} if variant == "alibi" else {"softcap": 50.0}


def _arguments(case: Case, qkv: list[torch.Tensor]) -> dict[str, Any]:
    lengths = {"cu_seqlens_q": case.offsets, "cu_seqlens_k": case.offsets} if case.min_len else {}
    q, k, v = qkv if case.min_len else map(case.dense, qkv)
    return {"q": q, "k": k, "v": v, **lengths, "out": torch.empty_like(q), "lse": None}


def _ours(case: Case, arguments: list[dict[str, Any]], handle: ok.Handle, softcap: float = 0.0) -> Algorithms:
    hints = {"max_seqlen_q": case.len, "max_seqlen_k": case.len}
    return algorithms(handle.create_operator("FusedAttn", causal=case.causal, softcap=softcap, **hints), arguments)


def _in_pages(case: Case, arguments: dict[str, Any], page: int) -> dict[str, Any]:
    """With k and v in shuffled pages."""
    table = torch.randperm(case.batch * -(-case.len // page), device="cuda").view(case.batch, -1)
    lengths = case.offsets.diff()
    is_token = torch.arange(table.shape[1] * page, device="cuda") < lengths[:, None]
    slots = (page * table[..., None] + torch.arange(page, device="cuda")).flatten(1)[is_token]
    pools = {name: random(table.numel(), page, case.kv_heads, case.head_size) for name in "kv"}
    for name, pool in pools.items():
        pool.flatten(0, 1)[slots] = arguments[name].flatten(0, -3)
    return arguments | pools | {"page_table": table.int(), "seqlens_k": lengths, "cu_seqlens_k": None}


def workload(**sizes: Any) -> Workload:
    case = Case(**sizes)
    shapes = [(int(case.lengths.sum()), heads, case.head_size) for heads in (case.heads, case.kv_heads, case.kv_heads)]
    bytes_a_set = 4 * shapes[0][0] * (case.heads + case.kv_heads) * case.head_size
    sets = [[random(*shape) for shape in shapes] for _ in input_sets(bytes_a_set)]
    arguments = [_arguments(case, qkv) for qkv in sets]
    work = 4 * case.heads * case.head_size * float((case.lengths**2).sum()) / (2 if case.causal else 1)

    def calls(make: Callable[[Case], Attention]) -> list[Call]:
        attention = make(case)
        return [partial(attention, *qkv) for qkv in sets]

    def with_rules(variant: str) -> Workload:
        rules = _rules(case, variant)
        inputs = {name: value for name, value in rules.items() if name != "softcap"}
        ours = partial(_ours, case, [each | inputs for each in arguments], softcap=rules.get("softcap", 0.0))
        return Workload(work, partial(_error, case, sets[0], rules=rules), ours)

    def paged(page: int) -> Workload:
        ours = partial(_ours, case, [_in_pages(case, each, page) for each in arguments])
        return Workload(work, partial(_error, case, sets[0]), ours)

    peers = {"cudnn": _cudnn, "fa2": _fa2, "fa3": _fa3, "flashinfer-fa3": _flashinfer_fa3}
    return Workload(
        work=work,
        error=partial(_error, case, sets[0]),
        ours=partial(_ours, case, arguments),
        peers={name: partial(calls, make) for name, make in peers.items()},
        variants={name: partial(with_rules, name) for name in _RULES}
        | {name: partial(paged, page) for name, page in _PAGES.items()}
        | {name: partial(workload, **sizes | {"head_size": size}) for name, size in _HEAD_SIZES.items()},
    )
