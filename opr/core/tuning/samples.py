"""Inputs for trials, where the caller gave only layouts."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ....handle.cpu import CpuHandle
from ....handle.dtype import FLOATS, QUANTIZED_BYTES, bool_, int64, uint8
from ....handle.layout import TensorLayout
from ....handle.tensor import Tensor
from ..algorithm import Args, Tensors
from ..policy import Constraints
from ..rules import layouts_of
from ..selection import UNPINNED, choose
from .rig import rig_of

if TYPE_CHECKING:
    from ..operator import Operator

_PERIOD = 1_000_003  # a prime, so that rows differ


def _sample(args: Args[Any], layout: TensorLayout, values: Any, rng: np.random.Generator) -> Tensor:
    """`values` is an array, a function that scales standard normal ones, or None."""
    host, dtype = rig_of(CpuHandle()).empty(layout), layout.dtype
    if values is None or callable(values):
        normal = rng.standard_normal(min(layout.size, _PERIOD), np.float32)
        if dtype in FLOATS or dtype.name == "qfloat8":
            drawn = values(normal) if values else normal
        elif dtype.name in QUANTIZED_BYTES:
            drawn = np.clip(40 * normal, -127, 127) + 128 * (dtype.name == "quint8")
        else:
            drawn = np.full_like(normal, dtype == bool_)
        values = np.resize(drawn.astype(dtype.storage), layout.shape)
    host.numpy()[...] = values
    return rig_of(args.handle).copy_of(host)


def make_views(operator: "type[Operator[Any]]", tensors: Tensors) -> dict[str, Tensor]:
    """Made-up tensors, in which all of the operator's `views` are such."""
    views = operator.views(layouts_of(tensors)).items()
    return {**tensors, **{name: tensors[base].view(tensors[name].layout) for name, base in views}}


def keep_views(operator: "type[Operator[Any]]", originals: Tensors, copies: Tensors) -> dict[str, Tensor]:
    """The copies, with a view of a copy wherever the originals have one of the operator's `views`."""
    kept = dict(copies)
    for name, base in operator.views(layouts_of(originals)).items():
        if base in copies and originals[name].ptr == originals[base].ptr:
            kept[name] = copies[base].view(originals[name].layout)
    return kept


def complete_inputs(args: Args[Any], given: Tensors) -> dict[str, Tensor]:
    """The caller's inputs, and made-up ones for the rest: random data at full lengths, and a counter for dropout."""
    operator, rng = args.operator, np.random.default_rng(0)
    tensors = {name: tensor for name, tensor in given.items() if name not in operator.all_outputs()}
    missing = [name for name in args.layouts if name not in tensors and name not in operator.all_outputs()]
    values = operator.sample_values(args.param, args.layouts) if missing else {}
    tensors |= {name: _sample(args, args.layouts[name], values.get(name), rng) for name in missing}
    views = operator.views(args.layouts).items()
    tensors |= {name: tensors[base].view(args.layouts[name]) for name, base in views if name in missing}
    counter = (
        {"rng_counter": _sample(args, TensorLayout((), int64), None, rng)}
        if getattr(args.param, "has_dropout", 0)
        else {}
    )
    tensors |= counter if operator.state_output else {}
    if operator.forward and (stale := set(missing) & set(operator.forward.outputs)):
        only_forward = {
            name: _sample(args, TensorLayout(values[name].shape, args.layouts["diff"].dtype), values[name], rng)
            for name in (values.keys() & operator.forward.inputs).difference(operator.inputs)
        }
        _run_forward(args, tensors | only_forward, counter, stale)
    return tensors


def _run_forward(args: Args[Any], tensors: Tensors, counter: Tensors, wanted: set[str]) -> None:
    """A backward pass needs outputs that belong to its inputs."""
    forward, rig = args.operator.forward, rig_of(args.handle)
    if forward is None or any(name not in tensors and name not in forward.optional for name in forward.inputs):
        return
    own = {name: tensors[name] for name in (*forward.inputs, *forward.keyword_inputs) if name in tensors}
    layouts = {name: tensor.layout for name, tensor in own.items()}
    choice = choose(forward.make_args(args.handle, args.param, layouts), UNPINNED, Constraints())
    own |= {name: rig.empty(choice.args.layouts[name]) for name in choice.args.written}
    workspace = rig.empty(TensorLayout((choice.workspace_in_bytes,), uint8))
    with args.handle.activate():
        rig.run(choice.bind({**own, **counter}, workspace))
    for name in wanted & own.keys():
        host = rig_of(CpuHandle()).empty(tensors[name].layout)
        host.numpy()[...] = own[name].numpy()
        rig.copy(tensors[name], host)
