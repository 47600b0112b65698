"""Running an operator on a shared handle, with outputs and workspace from the caller's library."""

import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from ..handle.attribute import Attribute
from ..handle.base import Handle
from ..handle.create import create_handle
from ..handle.device import Device, parse_device
from ..handle.dtype import DType, uint8
from ..handle.interop import as_tensor, device_of
from ..handle.layout import TensorLayout
from ..opr.core.algorithm import Tensors
from ..opr.core.operator import Operator
from ..opr.core.repeats import signature
from .arrays import Maker, maker_like

_lock = threading.RLock()  # a handle serves one thread at a time, and autograd has threads of its own
_handles: dict[Device, Handle] = {}
# By device and seed. They outlive the cached operators, or a mask would be drawn again.
_dropout_counters: dict[tuple[Device, int], Tensors] = {}


def shared_handle(device: object) -> Handle:
    """The handle that these functions and `oprkit.torch` use on a device. Set its strategy, limit and attributes to
    steer them. On a GPU, their calls raise for a bad length that an earlier one met, as its `poll` does."""
    wanted = parse_device(device)
    with _lock:
        if wanted not in _handles:
            _handles[wanted] = create_handle(wanted)
        return _handles[wanted]


@dataclass(frozen=True, eq=False)
class _Allocations:
    """What one problem's calls allocate."""

    makers: dict[str, Maker]
    labels: dict[str, DType]
    """The quantised dtypes, which an array of another library cannot carry."""


Arrays = dict[str, Any]


class Caller:
    """An operator with its Param and its choice of outputs, on any device.

    `view` turns the caller's arrays into the operator's inputs. It must keep their order and addresses, and then runs
    only for a new problem.
    """

    def __init__(
        self,
        operator: type[Operator[Any]],
        param: Any,
        outputs: Mapping[str, DType | None],
        needs: Attribute,
        view: Callable[[Arrays], Arrays] = dict,
    ) -> None:
        self._operator, self._param, self._outputs, self._needs, self._view = (
            operator,
            param,
            outputs,
            needs or None,
            view,
        )
        self._instances: dict[Hashable, Operator[Any]] = {}

    def __call__(self, like: object, /, **arguments: object) -> Arrays:
        """The outputs, as arrays of the kind of `like` and on its device."""
        inputs = {name: array for name, array in arguments.items() if array is not None}
        return self.run(like, device_of(like), inputs)

    def run(self, like: object, place: Hashable, inputs: Arrays) -> Arrays:
        """`place` stands for the device, and no input is None."""
        with _lock:
            operator = self._instances.get(place) or self._instances.setdefault(place, self._create(device_of(like)))
            operator.handle.poll()
            if self._needs is None:
                return self._run(operator, like, inputs)
            usual = operator.handle.positive_attr
            try:
                operator.handle.positive_attr |= self._needs
                return self._run(operator, like, inputs)
            finally:
                operator.handle.positive_attr = usual

    def _create(self, device: Device) -> Operator[Any]:
        operator = shared_handle(device).create_operator(self._operator, self._param)
        if operator._own_tensors:
            operator._own_tensors = _dropout_counters.setdefault((device, self._param.seed), operator._own_tensors)
        return operator

    def _run(self, operator: Operator[Any], like: object, inputs: Arrays) -> Arrays:
        def describe() -> _Allocations:
            return self._allocations(operator, like, self._view(inputs))

        call, arrays = signature((), inputs), {}
        needed = operator._repeats.note((call[0], id(type(like))), describe) if call else describe()
        for name, maker in needed.makers.items():
            arrays[name] = array = maker.make()
            if call:  # allocators align alike every time, so the problem stands for the outputs' layouts too
                call = needed, (*call[1], maker.address(array))
        if not (step := operator._repeats.find_after_note(call)):
            labelled = {name: as_tensor(arrays[name], dtype) for name, dtype in needed.labels.items()}
            step = operator._bind_and_keep(call, (), self._view(inputs) | arrays | labelled, None)
        step()
        if step._borrows_loans:
            step._keep(inputs, None)
        return arrays

    def rerun(self, place: Hashable, like: object, inputs: Arrays) -> Callable[[tuple[int, ...]], Arrays | None] | None:
        """After `run`, a shortcut for inputs that differ only in their addresses. It gives None if it cannot serve."""
        call = signature((), inputs)
        if call is None or self._needs is not None:
            return None
        with _lock:
            operator = self._instances[place]
            repeats = operator._repeats
            needed = repeats.note(
                (call[0], id(type(like))), lambda: self._allocations(operator, like, self._view(inputs))
            )
        makers = tuple(needed.makers.items())

        def run_at(addresses: tuple[int, ...]) -> Arrays | None:
            arrays = {}
            for name, (make, address) in makers:
                arrays[name] = array = make()
                addresses += (address(array),)
            with _lock:
                operator.handle.poll()
                if step := repeats.find_after_note((needed, addresses)):
                    step()
                    return arrays
            return None

        return run_at

    def _allocations(self, operator: Operator[Any], like: object, inputs: Arrays) -> _Allocations:
        choice = operator._select_for_query((), {**inputs, **self._outputs}).choice
        layouts = {name: layout for name, layout in choice.args.layouts.items() if name in operator.outputs}
        labels = {name: layout.dtype for name, layout in layouts.items() if layout.dtype.scale}
        if choice.workspace_in_bytes:
            layouts["workspace"] = TensorLayout((choice.workspace_in_bytes,), uint8)
        return _Allocations({name: maker_like(like, operator.handle, each) for name, each in layouts.items()}, labels)


@lru_cache(maxsize=1024, typed=True)
def caller(
    operator: type[Operator[Any]],
    outputs: tuple[tuple[str, DType | None], ...] = (),
    needs: Attribute = Attribute.DEFAULT,
    param: object = None,
    /,
    **fields: object,
) -> Caller:
    """`outputs` names those that are unwanted or have a dtype of their own. `needs` is required of the algorithm."""
    complete = operator.Param(**fields) if param is None else replace(param, **fields)  # type: ignore[type-var]
    return Caller(operator, complete, dict(outputs), needs)
