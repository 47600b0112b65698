"""The one-line description of a tensor in a spec file, such as `bfloat16[2,8,64] order(1,0,2) normal(0,3)`."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..handle.cpu import CpuHandle
from ..handle.dtype import PLAIN_DTYPES, QUANTIZED_DTYPES, DType, bool_
from ..handle.errors import ArgumentError, UnknownNameError, unknown_name
from ..handle.layout import MAX_ALIGNMENT, MAX_NDIM, Shape, TensorLayout
from ..handle.tensor import Array, Tensor
from ..opr.core.tuning.rig import rig_of

Rng = np.random.Generator

_HEAD = re.compile(r"\s*(?P<dtype>\w+)(?:\((?P<scale>[^()]*)\))?\s*(?:\[(?P<shape>[^][]*)\])?")
_MODIFIER = re.compile(r"\s+(?P<name>\w+)(?:\((?P<numbers>[^()]*)\))?")
_ONLY_MODIFIERS = re.compile(f"(?:{_MODIFIER.pattern})*")


def _values(rng: Rng, shape: Shape, *values: float) -> Array:
    if len(values) != math.prod(shape):
        raise ArgumentError(f"{len(values)} values do not fill the shape {list(shape)}")
    return np.reshape(values, shape)


def _running_sum(rng: Rng, shape: Shape, *lengths: float) -> Array:
    return _values(rng, shape, 0, *np.cumsum(lengths))


# Each takes the generator, the shape, and the modifier's numbers.
_DISTRIBUTIONS: dict[str, Callable[..., Array]] = {
    "normal": lambda rng, shape, mean=0, deviation=1: rng.normal(mean, deviation, shape),
    "uniform": lambda rng, shape, low, high: rng.uniform(low, high, shape),
    "integers": lambda rng, shape, low, high: rng.integers(low, high, shape, endpoint=True),
    "bernoulli": lambda rng, shape, share: rng.random(shape) < share,
    "constant": lambda rng, shape, value: np.full(shape, value),
    "permutation": lambda rng, shape: rng.permutation(math.prod(shape)).reshape(shape),
    "values": _values,
    "lengths": _running_sum,
}
_QUANTIZED_FORMS = {name: [f"{name}(scale)"] for name in QUANTIZED_DTYPES} | {
    "qint8": ["qint8(scale)", "qint8(scale,zero_point)"],
    "quint8": ["quint8(scale,zero_point)"],
}
_LARGEST_WHOLE = 2**53  # numbers are read as floats
_LISTED = ("values", "lengths")
_MODIFIERS = (*_DISTRIBUTIONS, "hide", "strides", "order", "alignment")


def _numbers(text: str | None) -> list[float]:
    return [float(item) for item in text.split(",")] if text and text.strip() else []


def _whole(numbers: list[float]) -> list[int]:
    if not all(number.is_integer() for number in numbers):
        raise ArgumentError(f"{numbers} must be whole numbers")
    if max(map(abs, numbers), default=0) > _LARGEST_WHOLE:
        raise ArgumentError(f"{numbers} must be within the limit of 2**53")
    return list(map(int, numbers))


def _quantized(name: str, numbers: list[float]) -> DType:
    forms = _QUANTIZED_FORMS[name]
    if len(numbers) not in (form.count(",") + 1 for form in forms):
        raise ArgumentError(f"{name} has {numbers}; write {' or '.join(forms)}")
    return QUANTIZED_DTYPES[name](numbers[0], *_whole(numbers[1:]))


def _check_contents(name: str, numbers: list[float], dtype: DType, shape: list[int]) -> None:
    """Finds mistakes now, while the file and the case can still be named."""
    is_integer = dtype.storage.kind in "iu"
    if name in ("bernoulli", "hide") and not all(0 <= share <= 1 for share in numbers):
        raise ArgumentError(f"{name} has {numbers}; a share must be from 0 to 1")
    if name in ("normal", "uniform", "integers") and not all(abs(number) < 1e300 for number in numbers):
        raise ArgumentError(f"{name} has {numbers}; they must be finite")
    if name == "hide":
        if is_integer or dtype == bool_:
            raise ArgumentError(f"hide writes -inf, which {dtype} cannot hold")
        return
    try:
        trial = _DISTRIBUTIONS[name](np.random.default_rng(0), shape if name in _LISTED else (), *numbers)
    except TypeError:
        raise ArgumentError(f"{name} does not take {len(numbers)} numbers") from None
    except (ValueError, OverflowError) as error:
        raise ArgumentError(str(error) if name in _LISTED else f"{name} has {numbers}: {error}") from None
    if is_integer and name in ("constant", *_LISTED):
        limits = np.iinfo(dtype.storage)
        for value in trial[~((limits.min <= trial) & (trial <= limits.max))]:
            raise ArgumentError(f"{name} gives {value:g}; {dtype} holds {limits.min} to {limits.max}")


@dataclass(frozen=True)
class TensorSpec:
    dtype: DType
    layout: TensorLayout | None
    """None for an output given as its dtype alone."""
    modifiers: dict[str, list[float]]

    @classmethod
    def parse(cls, text: str) -> "TensorSpec":
        head = _HEAD.match(text := text.strip())
        if head is None or not _ONLY_MODIFIERS.fullmatch(text, head.end()):
            raise ArgumentError(f"cannot read {text!r}; write a tensor like 'float16[2,3] uniform(0,1)'")
        if head["dtype"] in QUANTIZED_DTYPES and head["scale"]:
            dtype = _quantized(head["dtype"], _numbers(head["scale"]))
        elif head["dtype"] in PLAIN_DTYPES and head["scale"] is None:
            dtype = PLAIN_DTYPES[head["dtype"]]
        else:
            known = [*PLAIN_DTYPES, *(forms[0] for forms in _QUANTIZED_FORMS.values())]
            raise UnknownNameError(unknown_name("dtype", head["dtype"], known))
        modifiers = {match["name"]: _numbers(match["numbers"]) for match in _MODIFIER.finditer(text, head.end())}
        for name in modifiers.keys() - _MODIFIERS:
            raise UnknownNameError(unknown_name("modifier", name, _MODIFIERS))
        for name in (name for name in ("hide", "alignment") if len(modifiers.get(name, [0])) != 1):
            raise ArgumentError(f"{name} takes one number")
        if head["shape"] is None:
            return cls(dtype, None, modifiers)
        shape = _whole(_numbers(head["shape"]))
        if math.prod(filter(None, shape[: MAX_NDIM + 1])) > _LARGEST_WHOLE:
            raise ArgumentError(f"the shape {shape} is over the limit of 2**53 elements")
        strides = _whole(modifiers["strides"]) if "strides" in modifiers else None
        if "order" in modifiers:
            order = _whole(modifiers["order"])
            in_memory = TensorLayout(TensorLayout(shape, dtype).permute(*order).shape, dtype)
            strides = list(in_memory.permute(*np.argsort(order)).strides)
        (alignment,) = _whole(modifiers.get("alignment", [float(MAX_ALIGNMENT)]))
        for name in modifiers.keys() & {*_DISTRIBUTIONS, "hide"}:
            _check_contents(name, modifiers[name], dtype, shape)
        return cls(dtype, TensorLayout(shape, dtype, strides, alignment), modifiers)

    @property
    def has_contents(self) -> bool:
        return any(name in _DISTRIBUTIONS or name == "hide" for name in self.modifiers)

    def generate(self, rng: Rng) -> Tensor:
        """Random contents on the CPU. Numbers are stored values, so a quantised dtype's scale multiplies them."""
        layout = self.layout
        if layout is None:
            raise ArgumentError(f"an input needs a shape, not only the dtype {self.dtype}")
        name = next((name for name in self.modifiers if name in _DISTRIBUTIONS), None)
        if name is not None:
            values = _DISTRIBUTIONS[name](rng, layout.shape, *self.modifiers[name])
        elif self.dtype == bool_:
            values = rng.random(layout.shape) < 0.5
        elif self.dtype.name == "quint8":
            values = rng.integers(0, 256, layout.shape)
        elif self.dtype.storage.kind in "iu":
            values = rng.integers(-128 if self.dtype.storage.kind == "i" else 0, 128, layout.shape)
        else:
            values = rng.normal(size=layout.shape)
        if "hide" in self.modifiers:
            (share,) = self.modifiers["hide"]
            values = np.where(rng.random(layout.shape) < share, -np.inf, values)
        tensor = rig_of(CpuHandle()).empty(layout)
        tensor.numpy()[...] = values
        return tensor
