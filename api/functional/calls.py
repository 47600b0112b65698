"""Running an operator on a shared handle, with outputs and workspace from the caller's library."""

import threading
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..handle.attribute import Attribute
from ..handle.base import Handle
from ..handle.create import create_handle
from ..handle.device import CPU, Device, parse_device
from ..handle.interop import device_of
from ..opr.core.algorithm import Tensors
from ..opr.core.call import Site, site_of
from ..opr.core.dispatch import Dispatcher, dispatcher_of
from ..opr.core.operator import Operator
from .arrays import allocator_for

Arrays = dict[str, Any]

_lock = threading.RLock()
_handles: dict[Device, Handle] = {}
_dispatchers: dict[Hashable, Dispatcher] = {}
_dropout_counters: dict[tuple[Device, int], Tensors] = {}


def shared_handle(device: object) -> Handle:
    """The handle that `oprkit.functional` and `oprkit.torch` use on a device.

    Set its strategy, workspace limit or attributes to steer their choice of algorithms. On a GPU, its `synchronize()`
    waits for their calls, and raises if one met a bad length or page number.

    Args:
        device: `"cpu"`, `"cuda"`, `"cuda:N"`, or an object that prints so, such as a `torch.device`. `"cuda"` is GPU 0.

    Returns:
        The device's one shared handle, which is made at its first use.

    Raises:
        ArgumentError: `device` is none of those.
        DeviceError: That GPU is not available.
    """
    wanted = parse_device(device)
    with _lock:
        if wanted not in _handles:
            _handles[wanted] = create_handle(wanted)
        return _handles[wanted]


@contextmanager
def fresh_gpu_handles() -> Iterator[None]:
    """Within it the GPUs' shared handles are made anew. Afterwards the earlier ones serve again."""

    def exchange(incoming: dict[Device, Handle]) -> dict[Device, Handle]:
        with _lock:
            outgoing = {device: _handles.pop(device) for device in _handles.keys() - {CPU}}
            _handles.update(incoming)
            _dispatchers.clear()
        return outgoing

    earlier = exchange({})
    try:
        yield
    finally:
        exchange(earlier)


def shared_state(handle: Handle, operator: type[Operator[Any]], param: Any) -> Tensors:
    """One dropout counter for each device and seed, so that no mask is drawn twice."""
    if not (operator.state_output and getattr(param, "has_dropout", False)):
        return {}
    if (key := (handle.device, param.seed)) not in _dropout_counters:
        _dropout_counters[key] = operator(handle, param)._own_tensors
    return _dropout_counters[key]


def dispatcher_at(like: object, place: Hashable) -> Dispatcher:
    """The shared handle's, once it has been polled. `place` is any name for the device of `like`."""
    if (dispatcher := _dispatchers.get(place)) is None:
        dispatcher = _dispatchers[place] = dispatcher_of(shared_handle(device_of(like)))
    dispatcher.handle.poll()
    return dispatcher


def call_at(site: Site, like: object, place: Hashable, settings: tuple[Any, ...], arguments: Arrays) -> Arrays:
    """What the call allocates, by name."""
    return dispatcher_at(like, place).call(site, settings, (*arguments,), (*arguments.values(),), None)


def call_operator(
    operator: type[Operator[Any]],
    like: object,
    inputs: Arrays,
    fields: Mapping[str, Any],
    outputs: Mapping[str, object] | None = None,
    needs: Attribute = Attribute.DEFAULT,
) -> Arrays:
    """The outputs, of the kind of `like` and on its device. `outputs` names those that are unwanted or have a dtype of
    their own, and `needs` is required of the algorithm."""
    settings = tuple([value.item() if isinstance(value, np.generic) else value for value in fields.values()])
    site = site_of(operator, (*fields,), allocator_for(like), needs, (), shared_state, types=(*map(type, settings),))
    arguments = {name: array for name, array in inputs.items() if array is not None}
    arguments.update(outputs or ())
    return call_at(site, like, device_of(like), settings, arguments)
