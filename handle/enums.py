"""Enum members as callers give them."""

from enum import Enum
from typing import Any

from .errors import UnknownNameError, unknown_name


def as_enum(name: str, value: object, kind: type[Enum]) -> Any:
    """A member of `kind`, given as itself, by name in any case, or by number."""
    if isinstance(value, kind):
        return value
    for member in kind:
        if str(value).upper() == member.name or (type(value) is int and value == member.value):
            return member
    raise UnknownNameError(unknown_name(name, value, kind.__members__))
