"""One problem of a spec file, and its arguments."""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import numpy as np

from ..handle.cpu import CpuHandle
from ..handle.dtype import DType
from ..handle.layout import TensorLayout
from ..handle.tensor import Tensor
from ..opr.core.operator import Operator
from ..opr.core.tuning.host_memory import require_host_memory
from ..opr.core.tuning.samples import make_views
from .tensor_spec import TensorSpec

T = TypeVar("T")


def argument_names(operator: type[Operator[Any]]) -> tuple[str, ...]:
    return (*operator.inputs, *operator.keyword_inputs, *operator.all_outputs())


def _only(names: Iterable[str], values: Mapping[str, T]) -> dict[str, T]:
    return {name: values[name] for name in names if name in values}


@dataclass(frozen=True)
class Case:
    """One problem, with any sweep expanded.

    A backward operator's case describes the forward call too. What that call produces comes from its `naive`, and
    `diff`, unless the case has one, is random.
    """

    operator: type[Operator[Any]]
    name: str
    param: Mapping[str, object]
    tensors: Mapping[str, TensorSpec | None]
    available: tuple[str, ...] = ()
    unavailable: Mapping[str, str] = field(default_factory=dict)
    """For each algorithm that must decline, words of its reason."""
    refused: str | None = None
    """Words of the error that the case must raise. Such a case's arguments are taken as they stand."""
    tolerance: float | None = None
    devices: tuple[str, ...] = ("cpu", "cuda")
    needs_shared_bytes: int = 0
    """On a GPU whose blocks have less shared memory, `available` does not hold."""

    def __str__(self) -> str:
        return f"{self.operator.name}-{self.name}" if self.name else self.operator.name

    def layouts(self) -> dict[str, TensorLayout | DType | None]:
        """The arguments, for a query."""
        layouts = _only(argument_names(self.operator), self._described())
        if forward := self._forward():
            produced = self._forward_layouts(forward)
            layouts |= _only(self._carried_over(forward), produced)
            layouts.setdefault("diff", produced[forward.outputs[0]])
        return layouts

    def arguments(self) -> dict[str, Tensor | TensorLayout | DType | None]:
        """Inputs on the CPU, the same on every call, and the outputs' descriptions."""
        rng, forward = np.random.default_rng(zlib.crc32(str(self).encode())), self._forward()
        layouts, written = self.layouts(), (*self.operator.all_outputs(), *(forward.outputs if forward else ()))
        require_host_memory((self._described() | layouts).values())
        inputs = {name: spec.generate(rng) for name, spec in self.tensors.items() if spec and name not in written}
        inputs = make_views(self.operator, inputs)
        if forward:
            results = forward(**self._forward_layouts(forward) | _only(argument_names(type(forward)), inputs))
            inputs |= _only(self._carried_over(forward), results._asdict())
            if "diff" not in inputs:
                like = cast(TensorLayout, layouts["diff"])
                inputs["diff"] = TensorSpec(like.dtype, like, {}).generate(rng)
        return {**layouts, **_only(argument_names(self.operator), inputs)}

    def stated_inputs(self) -> dict[str, Tensor]:
        """The inputs whose contents the case describes, on the CPU."""
        rng, names = np.random.default_rng(0), (*self.operator.inputs, *self.operator.keyword_inputs)
        specs = {name: spec for name, spec in _only(names, self.tensors).items() if spec and spec.has_contents}
        require_host_memory(spec.layout for spec in specs.values())
        return {name: spec.generate(rng) for name, spec in specs.items()}

    def _described(self) -> dict[str, TensorLayout | DType | None]:
        return {name: None if spec is None else spec.layout or spec.dtype for name, spec in self.tensors.items()}

    def _forward(self) -> Operator[Any] | None:
        if self.operator.forward is None or self.refused:
            return None
        forward = CpuHandle().create_operator(self.operator.forward, **self.param)
        forward.execution_policy = "naive"
        return forward

    def _carried_over(self, forward: Operator[Any]) -> list[str]:
        return [name for name in forward.outputs if name in self.operator.inputs]

    def _forward_layouts(self, forward: Operator[Any]) -> dict[str, Any]:
        names = (*forward.inputs, *forward.keyword_inputs, *self._carried_over(forward))
        return forward.deduce_layout(**_only(names, self._described()))
