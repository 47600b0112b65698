"""What the attention operators share."""

from typing import cast

from ..core.algorithm import P, Tensors
from ..core.operator import Deduction, Operator
from ..core.rules import layouts_of


class AttentionOperator(Operator[P]):
    """Its `deduce` yields a problem that can check its own lengths and pages."""

    incidental_outputs = ("lse",)

    @classmethod
    def check_values(cls, param: P, tensors: Tensors) -> None:
        cast(Deduction, cls.deduce(param, layouts_of(tensors), {})).problem.check_values(tensors)
