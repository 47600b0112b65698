"""Arguments in the form that an op's schema takes. Given anything else, torch raises an error of its own."""

import math
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from ..handle.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from ..opr.core.param import INT32_MAX

_NUMBERS: dict[Any, Any] = {int: (Integral, torch.SymInt), float: (Real, torch.SymInt, torch.SymFloat)}


def require_tensors(required: int, **arguments: object) -> None:
    """The first `required` of them must be tensors, and the others tensors or None."""
    for place, (name, value) in enumerate(arguments.items()):
        if (value is not None or place < required) and not isinstance(value, Tensor):
            raise ArgumentTypeError(f"{name} is a {type(value).__name__}; it must be a torch tensor")


def present_tensors(
    required: int, names: tuple[str, ...], values: tuple[Any, ...], spelt: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Those that are not None, by name, with the checks of `require_tensors`. Errors name them as they are `spelt`."""
    present = {}
    for place, value in enumerate(values):
        if value is not None or place < required:
            if not isinstance(value, Tensor):
                require_tensors(1, **{(spelt or names)[place]: value})
            present[names[place]] = value
    return present


def as_number(name: str, value: Any, kind: Any) -> Any:
    """An int or a float. An array of one element stands for its value, and reading one on a GPU waits."""
    if type(value) is kind and (kind is float or -INT32_MAX <= value <= INT32_MAX):
        return value
    if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
        raise UnsupportedError(f"{name} requires grad, but it is taken as a number and has no gradient; detach it")
    number = value.item() if hasattr(value, "item") and math.prod(value.shape) == 1 else value
    if not isinstance(number, _NUMBERS[kind]):
        raise ArgumentTypeError(f"{name} is {value!r}; it must be of type {kind.__name__}")
    if kind is int and abs(number) > INT32_MAX:
        raise ArgumentError(f"{name} is {value}; it must fit in 32 bits")
    return number


def as_flag(name: str, value: Any) -> Any:
    if type(value) is bool or isinstance(value, torch.SymBool):
        return value
    flag = value.item() if hasattr(value, "item") and math.prod(value.shape) == 1 else value
    if not isinstance(flag, Integral) or flag not in (0, 1):
        raise ArgumentTypeError(f"{name} is {value!r}; it must be of type bool")
    return bool(flag)


def as_optional_int(name: str, value: Any) -> Any:
    return None if value is None else as_number(name, value, int)


def as_optional_float(name: str, value: Any) -> Any:
    return None if value is None else as_number(name, value, float)


def as_int_pair(name: str, value: Any) -> tuple[int, int]:
    """Of any sequence or array of two."""
    try:
        first, second = value
    except (TypeError, ValueError):
        raise ArgumentTypeError(f"{name} is {value!r}; it must be a pair of integers") from None
    return as_number(name, first, int), as_number(name, second, int)
