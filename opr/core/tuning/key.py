"""What a tuned result is stored under."""

import hashlib
import inspect
import sys
from functools import cache
from pathlib import Path
from typing import Any

from ....handle.dtype import int32
from ....handle.layout import TensorLayout
from ....handle.registry import is_built_in, registry
from ....handle.symbols import lifted
from ...preprocess import PREPROCESSED
from ..algorithm import Args
from ..policy import Constraints
from .rig import rig_of

_ROOT = __name__.partition(".")[0]


@lifted
def bucket(length: int) -> int:
    """The power of two that stands for it."""
    return length and 1 << (length - 1).bit_length()


def _form(layout: TensorLayout, has_fixed_rows: bool) -> str:
    """What kernels tell apart in strides, without the lengths that those are made of."""
    axes = [axis for axis, length in enumerate(layout.shape) if length > 1]
    notes = []
    if (order := sorted(axes, key=lambda axis: -abs(layout.strides[axis]))) != axes:
        notes.append(f"order({','.join(map(str, order))})")
    notes += [f"{'reversed' if layout.strides[a] else 'broadcast'}({a})" for a in axes if layout.strides[a] <= 0]
    is_aligned = layout.has_aligned_rows(16) if has_fixed_rows else layout.alignment >= 16
    if not is_aligned and layout.ndim > 1 and layout.dtype != int32:
        notes.append("unaligned")
    if layout.dtype.zero_point:
        notes.append("zero-point")
    return "".join(f" {note}" for note in notes)


def problem_key(args: Args[Any]) -> str:
    """Such as `causal=True; q=float16[~8,~512,12,64]`. Seeds and quantisation scales do not affect speed."""
    operator, numbers = args.operator, list[Any]()

    def place(value: Any, is_bucketed: bool = False) -> str:
        """The text is filled in last, in one step that a trace can replay."""
        numbers.append(bucket(value) if is_bucketed else value)
        return "~{}" if is_bucketed else "{}"

    changed = args.param.changed_fields().items()
    fields = [
        name if name in args.param.quantisation_fields else f"{name}={place(value, name in args.param.lengths)}"
        for name, value in changed
        if name != "seed"
    ]
    tensors = []
    for name, layout in args.layouts.items():
        if name in operator.incidental_outputs and name in operator.outputs:
            continue  # a query deduces it where `exec` leaves it out, and the two must agree
        if name in operator.hints:
            continue
        fixed = {axis % layout.ndim for axis in operator.fixed_axes.get(name, ()) if layout.ndim}
        if name in operator.reserves or name == PREPROCESSED:
            tensors.append(name)
        else:
            lengths = (place(n, axis not in fixed) for axis, n in enumerate(layout.shape))
            shape = "" if name in operator.all_outputs() else f"[{','.join(lengths)}]"  # the inputs fix an output's
            tensors.append(f"{name}={layout.dtype.name}{shape}{_form(layout, layout.ndim - 1 in fixed)}")
    parts = ", ".join(fields), ", ".join(tensors), args.pin and f"preprocessed for {place(args.pin.policy)}"
    return lifted(str.format)("; ".join(part for part in parts if part), *numbers)


def scope_key(constraints: Constraints) -> str:
    """Empty without constraints."""
    words = ("limit", "requires", "excludes")
    unset = Constraints()
    return ", ".join(
        f"{word} {value!s}" for word, value, none in zip(words, constraints, unset, strict=True) if value != none
    )


@cache
def _digest(files: tuple[Path, ...]) -> str:
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()[:16]


@cache
def _own_sources() -> tuple[Path, ...]:
    folder = Path(inspect.getfile(sys.modules[f"{_ROOT}.algos"])).parent
    return tuple(sorted(file for file in folder.rglob("*") if file.suffix in (".py", ".cuh")))


def _plugin_sources(algorithm: object) -> tuple[Path, ...]:
    """Its module, and the kernels beside that. One defined in a notebook has no file."""
    module = Path(getattr(sys.modules.get(type(algorithm).__module__), "__file__", None) or "")
    return (module, *sorted(module.parent.glob("*.cuh"))) if module.is_file() else ()


def versions_key(args: Args[Any]) -> str:
    """All the code that a result measured: oprkit's algorithms, the operator's plugins, and the libraries."""
    versions = {"kernels": _digest(_own_sources()), **rig_of(args.handle).versions()}
    algorithms = registry.algorithms(args.operator, args.handle.device.kind)
    versions |= {each.name: _digest(_plugin_sources(each)) for each in algorithms if not is_built_in(each)}
    return ", ".join(f"{name} {version}" for name, version in versions.items())
