"""Param: an operator's settings, as a frozen dataclass whose fields are checked against their types."""

import dataclasses
import math
from collections.abc import Mapping
from enum import Enum
from functools import cache
from numbers import Integral, Real
from types import NoneType
from typing import Any, ClassVar, get_args, get_type_hints

import numpy as np

from ...handle.enums import as_enum
from ...handle.errors import ArgumentError, ArgumentTypeError, unknown_name
from ...handle.symbols import Symbol

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
INT32_MAX = 2**31 - 1
"""The largest value of a kernel's `int`."""


def _convert(name: str, value: Any, annotation: Any, may_be_infinite: bool) -> object:
    kind, *others = get_args(annotation) or (annotation,)
    is_flag, is_symbol = isinstance(value, bool | np.bool_), type(value) is Symbol
    if value is None and NoneType in others:
        return None
    if isinstance(kind, type) and issubclass(kind, Enum):
        return as_enum(name, value, kind)
    if kind is bool and (is_flag or (isinstance(value, Integral) and int(value) in (0, 1))):
        return bool(value)
    if kind is int and isinstance(value, Integral) and not is_flag:
        return value if is_symbol else int(value)
    if kind is float and isinstance(value, Real) and not is_flag:
        number: Any = value if is_symbol else float(value)
        if not (abs(number) <= _LARGEST_FLOAT32 or (may_be_infinite and math.isinf(number))):
            raise ArgumentError(f"{name} is {value}; it must be finite in float32")
        return number + 0.0  # -0.0 equals 0.0 as a key, so it must also act as 0.0
    if kind in (bool, int, float):
        raise ArgumentTypeError(f"{name} is {value!r}; it must be of type {kind.__name__}")
    return value


@cache
def _field_types(param_class: type) -> dict[str, Any]:
    hints = get_type_hints(param_class)
    return {field.name: hints[field.name] for field in dataclasses.fields(param_class)}


def field_values(param: Any) -> dict[str, Any]:
    """Those that its constructor takes."""
    return {field.name: getattr(param, field.name) for field in dataclasses.fields(param) if field.init}


def number_fields(param_class: "type[Param]") -> set[str]:
    """The floats, the lengths and the scales, which kernels take at run time."""
    floats = (name for name, kind in _field_types(param_class).items() if float in (kind, *get_args(kind)))
    return {*floats, *param_class.lengths, *param_class.quantisation_fields}


class _ParamType(type):
    def __call__(cls, *values: object, **fields: object) -> Any:
        aliases, known = getattr(cls, "aliases", {}), _field_types(cls)
        # An alias wins, because dataclasses.replace passes the old value under the field's own name.
        fields |= {aliases[alias]: fields.pop(alias) for alias in fields.keys() & aliases.keys()}
        for name in fields.keys() - known.keys():
            raise ArgumentTypeError(unknown_name("param", name, known))
        try:
            return super().__call__(*values, **fields)
        except TypeError as error:
            raise ArgumentTypeError(str(error)) from None


@dataclasses.dataclass(frozen=True)
class Param(metaclass=_ParamType):
    """The base of every operator's settings. Subclass it as a frozen dataclass, and validate values in `check`.

    Fields annotated as `bool`, `int`, `float` or an enum, with or without `| None`, are checked and converted on
    construction. An enum member may be given by value, or by name in any case. The attributes below are class variables
    that a subclass may set.

    Attributes:
        aliases: Other names for fields, as `{alias: field}`.
        may_be_infinite: The float fields that may be infinite. The others must be finite in float32.
        lengths: The fields that hold a length. Lengths that round up to the same power of two share a tuned result.
        quantisation_fields: The fields that hold a scale or a zero point. Their values do not affect which tuned result
            applies.
        holders: The fields whose values are frozen dataclasses with a tuple `numbers`, which kernels take at run time.

    Raises:
        ArgumentTypeError: A field is unknown, missing or of the wrong type.
        ArgumentError: A value is out of range.
        UnknownNameError: An enum has no such member.
    """

    aliases: ClassVar[Mapping[str, str]] = {}
    may_be_infinite: ClassVar[tuple[str, ...]] = ()
    lengths: ClassVar[tuple[str, ...]] = ()
    quantisation_fields: ClassVar[tuple[str, ...]] = ()
    holders: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        for name, annotation in _field_types(type(self)).items():
            object.__setattr__(
                self, name, _convert(name, getattr(self, name), annotation, name in self.may_be_infinite)
            )
        for alias, name in self.aliases.items():
            object.__setattr__(self, alias, getattr(self, name))
        self.check()

    def check(self) -> None:
        """Override to raise `ArgumentError` for invalid values. It runs on construction, after fields are converted."""

    def require_range(self, names: str, low: int, high: int = INT32_MAX) -> None:
        """Raise `ArgumentError` unless each field in the space-separated `names` is None or in `[low, high]`."""
        for name in names.split():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                raise ArgumentError(f"{name} is {value}; it must be from {low} to {high}")

    def require_probability(self, names: str) -> None:
        """Raise `ArgumentError` unless each field in the space-separated `names` is at least 0 and below 1."""
        for name in names.split():
            if not 0 <= getattr(self, name) < 1:
                raise ArgumentError(f"{name} is {getattr(self, name)}; it must be at least 0 and below 1")

    def fields_of(self, base: type["Param"]) -> dict[str, Any]:
        """Return this Param's values of the fields that the class `base` has, to build another Param from."""
        return {name: getattr(self, name) for name in _field_types(base)}

    def changed_fields(self) -> dict[str, object]:
        """Return the fields that differ from their defaults, with enum members as their names."""
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {f.name: v.name if isinstance(v, Enum) else v for f, v in values if v != f.default}
