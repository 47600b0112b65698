"""The `rules` cases, in either direction: score and mask functions against compiled FlexAttention, and the built-in
rules against FlashAttention-3. Tensors are [batch, heads, length, head_size], with the heads inside in memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import torch
from checkout import library_of
from rule_functions import Rule, make_rule
from timing import Algorithms, AttentionCase, Call, Workload, input_sets, random, worst_gradient_error, worst_row_error
from torch import Tensor

import oprkit as ok

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]

_BLOCK, _REFERENCE_ROWS = 128, 2048


@dataclass(frozen=True, kw_only=True)
class Case(AttentionCase):
    rule: str

    def inputs(self) -> list[list[Tensor]]:
        """Sets of q, k, v and the gradient of the output."""
        counts = self.heads, self.kv_heads, self.kv_heads, self.heads
        sets = input_sets(4 * self.batch * self.len * (self.heads + self.kv_heads) * self.head_size)
        return [[random(self.batch, self.len, n, self.head_size).transpose(1, 2) for n in counts] for _ in sets]


@dataclass
class Problem:
    case: Case
    rule: Rule

    @cached_property
    def kept_by_block(self) -> Tensor:
        """How many scores the mask keeps: [batch or 1, heads or 1, blocks, blocks]."""
        case, rule, arange = self.case, self.rule, partial(torch.arange, device="cuda")
        b, h = arange(case.batch if rule.by_batch else 1), arange(case.heads if rule.by_head else 1)
        keys, counts = arange(case.len), []
        for rows in keys.split(_BLOCK):
            kept = rule.mask_mod(b[:, None, None, None], h[:, None, None], rows[:, None], keys)
            by_key = kept.expand(len(b), len(h), len(rows), case.len).sum(2)
            counts.append(torch.nn.functional.pad(by_key, (0, -case.len % _BLOCK)).unflatten(2, (-1, _BLOCK)).sum(3))
        return torch.stack(counts, 2)

    @property
    def forward_work(self) -> float:
        case = self.case
        kept = self.kept_by_block.sum((2, 3)).double().mean().item() if self.rule.mask_mod else case.len**2
        return 4 * case.batch * case.heads * case.head_size * kept

    def reference(self, tensors: list[Tensor], corner: int) -> list[tuple[Any, Tensor]]:
        """The place and the float32 value of out, dq, dk and dv, for the first or the last KV head of the batch."""
        case, rule, group = self.case, self.rule, self.case.heads // self.case.kv_heads
        sequence, kv_head = corner % case.batch, corner % case.kv_heads
        at_queries = sequence, slice(kv_head * group, (kv_head + 1) * group)
        at_keys = sequence, slice(kv_head, kv_head + 1)
        places = at_queries, at_keys, at_keys, at_queries
        q, k, v, diff = (x.detach()[at].float().requires_grad_() for x, at in zip(tensors, places, strict=True))
        out, keys = torch.empty_like(q), torch.arange(case.len, device="cuda")
        for head in range(group):
            for rows in keys.split(_REFERENCE_ROWS):
                place = keys.new_tensor(sequence), keys.new_tensor(kv_head * group + head), rows[:, None], keys
                scores = q[head, rows] @ k[0].T * case.head_size**-0.5
                scores = rule.score_mod(scores, *place) if rule.score_mod else scores
                scores = scores.masked_fill(~rule.mask_mod(*place), -torch.inf) if rule.mask_mod else scores
                result = scores.softmax(-1) @ v[0]
                result.backward(diff[head, rows].detach(), inputs=[q, k, v])
                out[head, rows] = result.detach()
        return list(zip((at_queries, *places), (out, q.grad, k.grad, v.grad), strict=False))

    def checker(self, tensors: list[Tensor]) -> Callable[[Any], float]:
        """Of the output, or of the gradients."""
        reference = cache(partial(self.reference, tensors))

        def error_at(found: Any, corner: int) -> float:
            (place, out), *gradients = reference(corner)
            if isinstance(found, Tensor):
                return worst_row_error(found.detach()[place], out)
            pairs = zip(found, gradients, strict=False)
            return max(worst_gradient_error(actual[at], expected) for actual, (at, expected) in pairs)

        return lambda found: max(error_at(found, 0), error_at(found, -1))


def _functions(problem: Problem) -> Attention:
    from oprkit.torch import create_block_mask, flex_attention

    case, rule = problem.case, problem.rule
    planes = case.batch if rule.by_batch else None, case.heads if rule.by_head else None
    blocks = rule.mask_mod and create_block_mask(rule.mask_mod, *planes, case.len, case.len, "cuda")
    return partial(flex_attention, score_mod=rule.score_mod, block_mask=blocks, enable_gqa=True)


def _by_token(attention: Callable[..., Tensor], **options: Any) -> Attention:
    return lambda *qkv: attention(*(x.transpose(1, 2) for x in qkv), **options).transpose(1, 2)


def _built_in(problem: Problem) -> Attention:
    from oprkit.torch import attention

    if problem.rule.built_in is None:
        raise ValueError(f"no built-in rule gives {problem.case.rule}")
    return _by_token(attention, **problem.rule.built_in)


def _flex(problem: Problem) -> Attention:
    """With static shapes, and no mask function where every block is full or hidden."""
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    case, rule, blocks = problem.case, problem.rule, None
    if rule.mask_mod:
        counts, lists = problem.kept_by_block, []
        for chosen in ((counts > 0) & (counts < _BLOCK**2), counts == _BLOCK**2):
            lists += chosen.sum(3).int(), chosen.int().argsort(dim=3, descending=True, stable=True).int()
        mask_mod = rule.mask_mod if lists[0].any() else None
        blocks = BlockMask.from_kv_blocks(*lists, mask_mod=mask_mod, seq_lengths=(case.len, case.len))
    torch.compiler.reset()
    torch._functorch.config.donated_buffer = False  # so that a backward pass can be repeated
    options = {"enable_gqa": case.heads != case.kv_heads, "kernel_options": rule.flex_options}
    return partial(torch.compile(flex_attention, dynamic=False), score_mod=rule.score_mod, block_mask=blocks, **options)


def _fa3(problem: Problem) -> Attention:
    from flash_attn_interface import flash_attn_func

    return _by_token(flash_attn_func, pack_gqa=False, **problem.rule.fa3)


def this_checkout(calls: dict[str, Callable[[], list[Call]]], names: list[str], handle: ok.Handle) -> Algorithms:
    def calls_of(name: str) -> list[Call]:
        if library_of(handle) is not ok:
            raise ValueError("torch's ops can be registered once, so only one checkout can run")
        if name not in calls:
            raise ValueError(f"this group's algorithms are {', '.join(calls)}")
        return calls[name]()

    return Algorithms(lambda: names, calls_of)


def workload(is_backward: bool, **sizes: Any) -> Workload:
    case = Case(**sizes)
    rule = make_rule(case.rule, case.batch, case.len, case.heads)
    problem, sets = Problem(case, rule), case.inputs()

    def call(attention: Attention, *tensors: Tensor) -> Call:
        """The forward pass is training's, which keeps `lse`."""
        leaves = [each.detach().requires_grad_() for each in tensors[:3]]
        if not is_backward:
            return partial(attention, *leaves)
        return partial(torch.autograd.grad, attention(*leaves), [*leaves, *rule.learned], tensors[3], retain_graph=True)

    def calls(make: Callable[[Problem], Attention]) -> list[Call]:
        attention = make(problem)
        return [call(attention, *tensors) for tensors in sets]

    ours = {"functions": partial(calls, _functions), "built-in": partial(calls, _built_in)}
    peers = {"flex": partial(calls, _flex)}
    # A build of FlashAttention-3 for these benchmarks has the window and the softcap only forward, at this head size.
    if rule.fa3 and case.head_size == 128 and (case.rule == "causal" or not is_backward):
        peers["fa3"] = partial(calls, _fa3)
    return Workload(
        work=problem.forward_work * (2.5 if is_backward else 1),
        error=problem.checker(sets[0]),
        ours=partial(this_checkout, ours, list(ours)[: 2 if rule.built_in else 1]),
        peers=peers,
    )
