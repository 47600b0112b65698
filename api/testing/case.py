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
    """One test case of a spec file, from `load_specs`. A sweep gives a Case for each combination of its values.

    A backward operator's case describes the forward call too. The inputs that the forward pass produces are computed by
    its `naive` algorithm, and `diff` is random unless the case describes it.

    Attributes:
        operator: The operator's class.
        name: The case's name, followed by its values of any sweep.
        param: The Param's fields, by name.
        tensors: Each argument's description (dtype, layout and contents), or None for one that is absent.
        available: The algorithms that must accept the case.
        unavailable: For each algorithm that must decline it, text that its reason must contain.
        refused: For an invalid case, text that its error must contain. No forward pass is run for such a case.
        tolerance: Replaces the `Checker`'s tolerance for 16-bit floats.
        devices: The kinds of device that it runs on.
        needs_shared_bytes: `available` is not enforced on a GPU whose blocks have less shared memory than this.
    """

    operator: type[Operator[Any]]
    name: str
    param: Mapping[str, object]
    tensors: Mapping[str, TensorSpec | None]
    available: tuple[str, ...] = ()
    unavailable: Mapping[str, str] = field(default_factory=dict)
    refused: str | None = None
    tolerance: float | None = None
    devices: tuple[str, ...] = ("cpu", "cuda")
    needs_shared_bytes: int = 0

    def __str__(self) -> str:
        return f"{self.operator.name}-{self.name}" if self.name else self.operator.name

    def layouts(self) -> dict[str, TensorLayout | DType | None]:
        """Return the arguments as layouts, for a query such as `operator.explain(**case.layouts())`."""
        layouts = _only(argument_names(self.operator), self._described())
        if forward := self._forward():
            produced = self._forward_layouts(forward)
            layouts |= _only(self._carried_over(forward), produced)
            layouts.setdefault("diff", produced[forward.outputs[0]])
        return layouts

    def arguments(self) -> dict[str, Tensor | TensorLayout | DType | None]:
        """Return the arguments for `Checker.check`: the inputs as CPU tensors, and the outputs as described.

        Random contents are seeded by the case's name, so every call gives the same.
        """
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
        """Return, as CPU tensors, only the inputs whose contents the case specifies, such as sequence lengths."""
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
