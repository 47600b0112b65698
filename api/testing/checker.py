"""Checker: holds each algorithm of an operator to `naive`."""

from collections.abc import Hashable, Mapping
from itertools import product
from typing import Any, cast

import numpy as np

from ..handle.attribute import Attribute
from ..handle.base import Handle
from ..handle.cpu import CpuHandle
from ..handle.dtype import QUANTIZED_BYTES, DType, uint8
from ..handle.errors import ArgumentTypeError, OprkitError
from ..handle.layout import TensorLayout
from ..handle.tensor import Array, Tensor
from ..opr.core.groups import unfold_groups
from ..opr.core.operator import Operator
from ..opr.core.policy import ExecutionPolicy
from ..opr.core.rules import layouts_of
from ..opr.core.tuning.host_memory import require_host_memory
from ..opr.core.tuning.samples import keep_views
from ..opr.preprocess import PREPROCESSED
from .compare import TOLERANCES, as_tolerance, mismatches, relative_errors, typical_size
from .drift import float_drifts, step_drifts
from .guarded import GuardedTensor

# The first is NaN in every float dtype. The second exposes whatever happens to look right under the first.
_POISONS = (0xFF, 0x5A)

# A gradient that cancels to nothing, as that of a lone key's score does, is judged against this share of `diff`.
_GRADIENT_FLOOR = 1 / 64

Answer = Mapping[str, Tensor]


class CheckError(OprkitError, AssertionError):
    """An algorithm failed a check. The message says which one, and how."""


class Checker:
    """Tests an operator's algorithms against its CPU reference algorithm, `naive`.

    Each algorithm runs twice, on copies of the inputs with guard bytes around them. Outputs are filled with garbage
    first, and so is the workspace, which is misaligned and of exactly the queried size. A check fails on:

    - an element that is wrong or was never written, or errors that are too large or too one-sided on average;
    - a write outside an output or the workspace, or a changed input;
    - two runs of a `REPRODUCIBLE` algorithm that differ.

    The tolerance is 2e-5 for float32, 2^-8 for float16 and 2^-5 for bfloat16, relative to the larger of the element
    and the root mean square of its row or tensor. Quantised bytes may be off by the operator's `steps_allowed`, usually
    1, unless the algorithm is `EXACT`. Other dtypes, and inputs that are updated in place, must match exactly. Every
    run draws the same dropout mask. If `naive` has several configurations, matching any of them passes.

    Args:
        handle: The handle whose algorithms are tested.
        operator: The operator's class or name.
        param: Its Param, as for `Handle.create_operator`.
        tolerance: Replaces the tolerance for float16 and bfloat16.
        **fields: Fields of the Param.
    """

    def __init__(
        self,
        handle: Handle,
        operator: str | type[Operator[Any]],
        param: object = None,
        /,
        *,
        tolerance: float | None = None,
        **fields: object,
    ) -> None:
        if not isinstance(handle, Handle):
            raise ArgumentTypeError(f"handle is {handle!r}; it must come from oprkit.create_handle")
        self._operator = handle.create_operator(operator, param, **fields)
        self._tolerance = None if tolerance is None else as_tolerance(tolerance)

    def check(
        self, algorithm: ExecutionPolicy | str | None = None, /, **arguments: object
    ) -> dict[str, dict[str, Array]]:
        """Check algorithms on one problem.

        Args:
            algorithm: A name, to check that algorithm in each configuration; an `ExecutionPolicy`, to check just that;
                or None, to check every available algorithm in each configuration.
            **arguments: The operator's arguments. Inputs are arrays on any device, whose strides and alignment are
                kept. An output may be a layout, a dtype or None, or be left out.

        Returns:
            For each algorithm, by name, its outputs and the inputs that it updated in place, as NumPy arrays. They are
            those of its first configuration.

        Raises:
            CheckError: An algorithm failed.
            NoAlgorithmError: The named algorithm is unavailable for the problem.
        """
        if not isinstance(algorithm, ExecutionPolicy | str | None):
            raise ArgumentTypeError(f"algorithm is {algorithm!r}; it must be a name or an ExecutionPolicy")
        cpu, outputs = CpuHandle(), self._operator.all_outputs()
        reference = self._fresh_operator(cpu, ExecutionPolicy("naive"))
        given = {
            name: value if isinstance(value, TensorLayout | DType | None) else cpu.tensor(value)
            for name, value in unfold_groups(type(reference), reference.param, arguments).items()
        }
        inputs = {name: value for name, value in given.items() if isinstance(value, Tensor) and name not in outputs}
        layouts = reference.deduce_layout(**given)
        for name in (name for name, layout in layouts.items() if layout and name not in (*inputs, *outputs)):
            raise ArgumentTypeError(f"{name} is the layout {layouts[name]}; the Checker needs an input's values")
        require_host_memory(layouts.values())
        configs = reference.plan(**layouts).all_configs
        answers = [self._answer(cpu, config, layouts, inputs) for config in configs]
        if algorithm is None:
            names = [info.name for info in self._operator.get_all_algorithms_info(**layouts)]
        else:
            names = [cast(str, algorithm.algo if isinstance(algorithm, ExecutionPolicy) else algorithm)]
        results: dict[str, dict[str, Array]] = {}
        for name in names:
            for policy in [algorithm] if isinstance(algorithm, ExecutionPolicy) else self._policies(name, layouts):
                results.setdefault(name, self._check_policy(policy, layouts, inputs, answers))
        return results

    def _answer(
        self, cpu: Handle, config: Hashable, layouts: Mapping[str, TensorLayout | None], inputs: Mapping[str, Tensor]
    ) -> Answer:
        updated = {
            name: GuardedTensor(cpu, inputs[name].layout, 0, inputs[name].numpy()).tensor
            for name in self._operator.updated_inputs(layouts_of(inputs))
        }
        reference = self._fresh_operator(cpu, ExecutionPolicy("naive", config=config))
        named = {name: cpu.empty(x) for name, x in layouts.items() if x and name in reference.keyword_outputs}
        copies = keep_views(type(reference), inputs, updated)
        return {**reference(**{**layouts, **inputs, **copies, **named})._asdict(), **updated, **named}

    def _fresh_operator(self, handle: Handle, policy: ExecutionPolicy) -> Operator[Any]:
        operator = handle.create_operator(type(self._operator), self._operator.param)
        operator.execution_policy = policy
        return operator

    def _policies(self, name: str, layouts: Mapping[str, TensorLayout | None]) -> list[ExecutionPolicy]:
        self._operator.execution_policy = name
        return [ExecutionPolicy(name, config=config) for config in self._operator.plan(**layouts).all_configs]

    def _check_policy(
        self,
        policy: ExecutionPolicy,
        layouts: Mapping[str, TensorLayout | None],
        inputs: Mapping[str, Tensor],
        answers: list[Answer],
    ) -> dict[str, Array]:
        self._operator.execution_policy = policy
        label = f"{policy.algo}" if policy.config is None else f"{policy.algo} ({policy.config})"
        first, second = (self._run(label, layouts, inputs, poison) for poison in _POISONS)
        attribute, present = self._operator.plan(**layouts).attribute, {name: x for name, x in layouts.items() if x}
        steps = 0 if Attribute.EXACT in attribute else self._operator.steps_allowed(self._operator.param, present)
        runs = {label: (first, second)}
        if self._operator.preprocesses and any(values.size for values in first.values()):
            runs[f"{label}, preprocessed"] = (first, self._run(label, layouts, inputs, _POISONS[0], preprocess=True))
        for (label, pair), name in product(runs.items(), first):
            if name not in self._operator.reserves:
                for run in pair:
                    faults = [self._fault(name, run[name], each[name], inputs, steps) for each in answers]
                    if all(faults):
                        others = (f"\nAgainst naive's other answer: {x}" for x in faults[:-1] if x != faults[-1])
                        raise CheckError(f"{label}: {faults[-1]}{''.join(others)}")
                if Attribute.REPRODUCIBLE in attribute and pair[0][name].tobytes() != pair[1][name].tobytes():
                    raise CheckError(f"{label} claims REPRODUCIBLE, but two runs gave different bits in {name}")
        return first

    def _run(
        self,
        label: str,
        layouts: Mapping[str, TensorLayout | None],
        inputs: Mapping[str, Tensor],
        poison: int,
        preprocess: bool = False,
    ) -> dict[str, Array]:
        handle = self._operator.handle
        workspace = TensorLayout((self._operator.get_workspace_in_bytes(**layouts),), uint8, alignment=1)
        buffers = {
            name: GuardedTensor(handle, layout, poison, inputs[name].numpy() if name in inputs else None)
            for name, layout in {**layouts, "workspace": workspace}.items()
            if layout is not None
        }
        copies = {name: buffer.tensor for name, buffer in buffers.items()}
        arguments: dict[str, Any] = keep_views(type(self._operator), inputs, copies)
        if preprocess:
            names = self._operator.constant_inputs(self._operator.param, layouts_of(inputs))
            constants = {name: arguments.pop(name) for name in names}
            arguments[PREPROCESSED] = self._operator.plan(**layouts).preprocess(**constants)
        self._fresh_operator(handle, self._operator.execution_policy).exec(**arguments)
        handle.synchronize()
        found = {name: buffer.inspect() for name, buffer in buffers.items()}
        updated = self._operator.updated_inputs(layouts_of(inputs))
        for name, inspection in found.items():
            if inspection.stray_write is not None:
                where = f"at byte {inspection.stray_write} of {buffers[name].tensor.layout}"
                raise CheckError(f"{label} wrote outside {name}, {where}")
            if inspection.changed and name in inputs and name not in updated:
                raise CheckError(f"{label} changed its input {name}")
        return {name: found[name].values for name in (*self._operator.all_outputs(), *updated) if name in found}

    def _fault(
        self, name: str, actual: Array, expected: Tensor, inputs: Mapping[str, Tensor], steps: int
    ) -> str | None:
        exact, dtype, floor = name in inputs, expected.dtype, 0.0
        if self._operator.forward and (diff := inputs.get("diff")):
            # A float32 gradient is no more precise than the 16-bit values that it is a sum of.
            dtype = max(dtype, diff.dtype, key=lambda each: TOLERANCES.get(each, 0.0))
            floor = _GRADIENT_FLOOR * typical_size(diff.numpy())
        tolerance = 0.0 if exact else TOLERANCES.get(dtype, 0.0)
        if self._tolerance is not None and tolerance and dtype.itemsize == 2:
            tolerance = self._tolerance
        wanted = expected.numpy()
        if expected.dtype.name in QUANTIZED_BYTES and not exact and steps:
            errors, tolerance = np.abs(np.array(actual, np.float64, ndmin=1) - wanted), steps
            drifts = step_drifts(*(x.astype(np.int16) - expected.dtype.zero_point for x in (actual, wanted)))
        elif tolerance:
            errors = relative_errors(actual, wanted, floor)
            drifts = float_drifts(actual, wanted, dtype, tolerance, floor)
        else:
            errors, drifts = mismatches(actual, wanted), iter(())
        wrong = errors > tolerance
        if not wrong.any():
            found = ", and ".join(map(str, drifts))
            worst = f"Its largest error is {errors.max(initial=0):.3g}, within the tolerance of {tolerance:.3g}"
            return f"{name} has {found}. {worst}" if found else None
        at = tuple(map(int, np.unravel_index(errors.argmax(), actual.shape)))
        unwritten = set(actual[at].tobytes()) in [{poison} for poison in _POISONS]
        return (
            f"{name}{list(at)} {'was never written' if unwritten else f'is {actual[at]}'}; naive gives "
            f"{wanted[at]}. {wrong.sum()} of {wrong.size} elements are off, by up to {errors.max():.3g}; "
            f"the tolerance is {tolerance:.3g}"
        )
