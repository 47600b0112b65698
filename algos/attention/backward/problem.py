"""The host side of problem.cuh and score_gradient.cuh."""

from enum import Enum
from typing import Any

from ....handle.cuda.nvrtc import Constant
from ....handle.layout import TensorLayout
from ....opr.attention.forward import AttnShape, FusedAttnParam
from ....opr.attention.scores import has_float_bias
from ....opr.attention.sequences import Sequences
from ....opr.core.algorithm import Args, Tensors
from ..forward.problem import adjusts_scores, problem_constants, problem_fields
from ..shared.fields import with_axes
from ..shared.listing import Masking

_WIDEST_JOINT_PASS = 256
"""Of dk and dv together, in one warp. Their sums then take half of a thread's registers."""


class Pass(Enum):
    """One sweep over the scores, by the gradients that it gives."""

    QUERIES = ("dq",)
    KEYS_AND_VALUES = ("dk", "dv")
    ALL = ("dq", "dk", "dv")
    KEYS = ("dk",)
    VALUES = ("dv",)
    BIAS = ("dbias",)
    TABLES = ("dtables",)

    @property
    def has_key_rows(self) -> bool:
        return self not in (Pass.QUERIES, Pass.BIAS, Pass.TABLES)

    def rows(self, shape: AttnShape) -> tuple[Sequences, int]:
        """The sequences along its rows, and their heads."""
        return (shape.keys, shape.kv_heads) if self.has_key_rows else (shape.queries, shape.heads)

    def summed_width(self, shape: AttnShape) -> int:
        """Of its gradients together."""
        return sum(shape.value_size if name == "dv" else shape.head_size for name in self.value)


def main_passes(args: Args[FusedAttnParam], shape: AttnShape, sharers: int = 1) -> list[Pass]:
    """In the order in which they run. The others need that of the queries for large rows, even if dq is not wanted.
    `sharers` are the warps that share the sums of a row."""
    wanted = args.layouts.keys() | {"dq"}
    is_joint = {"dk", "dv"} <= wanted and shape.head_size + shape.value_size <= sharers * _WIDEST_JOINT_PASS
    by_key = [Pass.KEYS_AND_VALUES] if is_joint else [Pass.KEYS, Pass.VALUES]
    return [each for each in (Pass.QUERIES, *by_key) if each.value[0] in wanted]


def applies_rules(args: Args[FusedAttnParam], shape: AttnShape) -> bool:
    """Whether each score is looked at on its own. Along a row of keys, `key_windows` is not one span."""
    return adjusts_scores(args, shape) or "key_windows" in args.layouts


def pass_constants(
    args: Args[FusedAttnParam], shape: AttnShape, sweep: Pass, starts_from_terms: bool = False
) -> dict[str, Constant]:
    return problem_constants(args, shape) | {
        "ADJUST_SCORES": applies_rules(args, shape),
        "RENORMALIZE": has_float_bias(args.layouts),
        "KEY_ROWS": sweep.has_key_rows,
        "FOR_SCORES": sweep is not Pass.VALUES,
        "FOR_VALUES": "dv" in sweep.value,
        "STARTS_FROM_TERMS": starts_from_terms,
        "FOR_BIAS": sweep is Pass.BIAS,
        "FOR_TABLES": sweep is Pass.TABLES,
        "HAS_KEY_WINDOWS": sweep.has_key_rows and "key_windows" in args.layouts,
    }


def outer_length(layout: TensorLayout) -> int:
    """Of its batch axis, which a packed tensor lacks."""
    return layout.shape[0] if layout.ndim == 4 else 1


def terms_bytes(queries: int, has_extras: bool) -> int:
    """The size of QueryTerms. Every pass but that for dq has extras."""
    return 8 * queries + 4 * (queries if has_extras else 4)


def gradient_fields(param: FusedAttnParam, shape: AttnShape, tensors: Tensors) -> dict[str, Any]:
    """`tensors` also has "delta", "excess" and "large_marks"."""
    return {
        "forward": problem_fields(param, shape, tensors),
        **{name: with_axes(tensors.get(name), 4) for name in ("diff", "dq", "dk", "dv")},
        **{name: with_axes(tensors.get(name), 3) for name in ("dlse", "delta")},
        "to_excess": (tensors["excess"].ptr - tensors["delta"].ptr) // 4,
        "large_marks": tensors["large_marks"],
    }


def pass_fields(masking: Masking, sweep: Pass, tensors: Tensors) -> dict[str, Any]:
    fields = gradient_fields(masking.args.param, masking.args.problem, tensors)
    masking.complete(fields["forward"], tensors, of_keys=sweep.has_key_rows)
    return fields
