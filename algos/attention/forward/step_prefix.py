"""The launch that meets a shared prefix: all the batch's queries, as one sequence, over the table's first row."""

from dataclasses import replace
from typing import Any

from ....opr.attention.forward import AttnShape, FusedAttnParam
from ....opr.attention.sequences import Sequences, Storage
from ....opr.core.algorithm import Args, Tensors
from ..shared.fields import reach, sequences_fields
from .step_workspace import count_tokens


def can_share_prefix(args: Args[FusedAttnParam]) -> bool:
    """No rule may depend on a query's place, and dense queries must be evenly spaced."""
    param, q = args.param, args.layouts["q"]
    has_window = param.window_left >= 0 or (param.window_right >= 0 and not param.causal)
    if "shared_prefix" not in args.layouts or "alibi_slopes" in args.layouts or has_window:
        return False
    return q.ndim == 3 or q.shape[1] == 1 or q.strides[0] == q.shape[1] * q.strides[1]


def all_queries_fields(shape: AttnShape, tensors: Tensors) -> dict[str, object]:
    tokens, is_packed = count_tokens(shape), shape.queries.storage is Storage.PACKED
    whole = replace(shape.queries, batch=1, rows=tokens, bound=tokens, seqlens=None)
    if not is_packed:
        return sequences_fields(replace(whole, cu_seqlens=None), tensors)
    return sequences_fields(whole, tensors) | {"stride": shape.batch * tensors["cu_seqlens_q"].strides[0]}


def problem_of_prefix(problem: dict[str, Any], shape: AttnShape, tensors: Tensors) -> dict[str, object]:
    """From the fields of the whole step."""
    q, bound = problem["q"], shape.keys.bound
    return problem | {
        "q": {"data": q.ptr, "stride": (0, q.strides[0 if shape.queries.rows == 1 else 1], *q.strides[2:])},
        "queries": all_queries_fields(shape, tensors),
        "keys": sequences_fields(Sequences(Storage.PAGED, 1, bound, bound, "shared_prefix"), tensors),
        "rules": problem["rules"] | {"keys_after": reach(-1), "draft_tokens": 0},
    }
