"""Attention over sequences that are sharded across ranks."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..handle.errors import ArgumentError, UnsupportedError
from .attention_op import attention
from .common import autocast, draw_rng_state
from .flex.values import require_functions
from .plain_values import require_tensors


class _Exchange(torch.autograd.Function):
    """An all-to-all along the first axis. Its gradient is the reverse one."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.reverse = (received, sent, group)
        target = source.new_empty((sum(received), *source.shape[1:]))
        dist.all_to_all_single(target, source.contiguous(), received, sent, group=group)
        return target

    @staticmethod
    def backward(ctx: Any, diff: Tensor) -> tuple[Tensor | None, ...]:
        return _Exchange.apply(diff, *ctx.reverse), None, None, None


def sequence_parallel_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    *,
    group: Any = None,
    shard_lengths: Sequence[int] | None = None,
    **options: Any,
) -> Tensor:
    """Self-attention over sequences whose tokens are sharded across ranks, with autograd.

    Each rank has a run of consecutive tokens, in the order of the ranks, and all ranks must call it. An all-to-all
    gives each rank all the tokens of some heads, and another brings the result back. The gradients of `bias` and
    `sinks` are each rank's share, to be summed.

    Args:
        q: This rank's queries, `[batch, tokens, heads, head_size]`; float32, float16 or bfloat16. `heads` must be a
            multiple of the number of ranks.
        k: Its keys, `[batch, tokens, kv_heads, head_size]`, in the dtype of `q`. `kv_heads` must divide `heads`.
        v: Its values, `[batch, tokens, kv_heads, value_size]`.
        bias: That of the whole problem, which broadcasts to `[batch, heads, all tokens, all tokens]`.
        group: The process group. None is the default one.
        shard_lengths: The number of tokens on each rank, if they differ.
        **options: Keywords of `attention`, such as `causal`, which describe the whole problem.

    Returns:
        This rank's part of the result, `[batch, tokens, heads, value_size]`.

    Raises:
        ArgumentError: The shapes or `shard_lengths` disagree, or the ranks do not divide the heads.
        UnsupportedError: `options` has `return_lse` or `page_table`.
    """
    require_tensors(3, q=q, k=k, v=v, bias=bias)
    ranks, rank = dist.get_world_size(group), dist.get_rank(group)
    if not q.ndim == k.ndim == v.ndim == 4 or not q.shape[1] == k.shape[1] == v.shape[1]:
        raise ArgumentError("q, k and v must each be [batch, tokens, heads, head_size], with the same tokens")
    lengths = [q.shape[1]] * ranks if shard_lengths is None else list(shard_lengths)
    if len(lengths) != ranks or lengths[rank] != q.shape[1]:
        raise ArgumentError(f"shard_lengths is {lengths}; it needs {ranks} entries, with {q.shape[1]} for rank {rank}")
    heads, kv_heads, own = q.shape[2], k.shape[2], [q.shape[1]] * ranks
    if heads % ranks or not kv_heads or heads % kv_heads:
        raise ArgumentError(f"q has {heads} heads; they must be a multiple of the {ranks} ranks and of k's {kv_heads}")
    for name in options.keys() & {"return_lse", "page_table"}:
        raise UnsupportedError(f"{name} is not supported across ranks")

    def to_head_shards(tensor: Tensor) -> Tensor:
        tensor = (
            tensor.repeat_interleave(ranks // math.gcd(tensor.shape[2], ranks), 2)
            if tensor.shape[2] % ranks
            else tensor
        )
        by_rank = tensor.unflatten(2, (ranks, -1)).permute(2, 1, 0, 3, 4).flatten(0, 1)
        return _Exchange.apply(by_rank, own, lengths, group).transpose(0, 1)

    def own_heads(tensor: Tensor | None, axis: int) -> Tensor | None:
        is_shared = tensor is None or tensor.ndim < -axis or tensor.shape[axis] == 1
        return tensor if tensor is None or is_shared else tensor.chunk(ranks, axis)[rank]

    options |= {name: own_heads(options.get(name), -1) for name in ("alibi_slopes", "sinks")}
    require_functions(options.get("score_mod"), options.get("mask_mod"))
    first_head = rank * heads // ranks
    if score_mod := options.get("score_mod"):
        options["score_mod"] = lambda score, b, h, i, j: score_mod(score, b, h + first_head, i, j)
    if mask_mod := options.get("mask_mod"):
        options["mask_mod"] = lambda b, h, i, j: mask_mod(b, h + first_head, i, j)
    if options.get("dropout_prob"):  # ranks that share a seed must not share a mask
        options["rng_state"] = (draw_rng_state(q) if options.get("rng_state") is None else options["rng_state"]) + rank
    queries, keys, values = map(to_head_shards, autocast(q, k, v))
    out = attention(queries, keys, values, own_heads(bias, -3), **options)
    by_rank = _Exchange.apply(out.transpose(0, 1), lengths, own, group).unflatten(0, (ranks, q.shape[1]))
    return by_rank.permute(2, 1, 0, 3, 4).flatten(2, 3)
