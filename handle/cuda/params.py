"""A kernel's parameter struct, read from its source, so that the host's packing cannot drift from it."""

import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import ArgumentError, ArgumentTypeError, CompileError
from ..layout import round_up
from ..symbols import Symbol, example
from ..tensor import Tensor

_CODES = {
    "bool": "?",
    "int": "i",
    "unsigned": "I",
    "long long": "q",
    "unsigned long long": "Q",
    "float": "f",
    "double": "d",
}
_FIELD = re.compile(r"(?:const )?(?:ok::)?(?P<type>[\w ]+?)(?P<pointer>\*)? (?P<name>\w+)(?:\[(?P<count>\d+)\])?")


Symbols = list[tuple[int, str, Symbol]]
"""Under a trace, the values that were packed as examples, each with its offset and its struct code."""


@dataclass(frozen=True)
class Scalar:
    """A number or a pointer, or an array of them."""

    code: str
    count: int | None = None

    @property
    def alignment(self) -> int:
        return struct.calcsize(self.code)

    @property
    def size(self) -> int:
        return self.alignment * (self.count or 1)

    def pack(self, buffer: bytearray, offset: int, value: Any, symbols: Symbols) -> None:
        values = [value.ptr if isinstance(value, Tensor) else value] if self.count is None else [*value]
        if len(values) > (self.count or 1):
            raise struct.error(f"it has {self.count} elements")
        struct.pack_into(f"<{len(values)}{self.code}", buffer, offset, *map(example, values))
        symbols += [(offset + i * self.alignment, self.code, x) for i, x in enumerate(values) if type(x) is Symbol]


class _MapField(Scalar):
    """A tensor map, as its address and its other bytes, or as all its bytes."""

    alignment, size = 64, 128

    def pack(self, buffer: bytearray, offset: int, value: Any, symbols: Symbols) -> None:
        parts = zip((0, 8), ("Q", "120s"), value, strict=True) if isinstance(value, tuple) else [(0, self.code, value)]
        for at, code, part in parts:
            struct.pack_into(code, buffer, offset + at, example(part))
            symbols += [(offset + at, code, part)] if type(part) is Symbol else []


@dataclass(frozen=True)
class StructLayout:
    name: str
    fields: Mapping[str, "tuple[int, Scalar | StructLayout]"]
    size: int
    alignment: int

    def pack(self, buffer: bytearray, offset: int, values: Any, symbols: Symbols) -> None:
        """Write a value for every field, converted to its declared type. None leaves a field zero."""
        if isinstance(values, Tensor):
            # Length-1 axes get stride 0, so that they broadcast.
            strides = [step if n > 1 else 0 for n, step in zip(values.shape, values.strides, strict=True)]
            values = {"data": values.ptr, "stride": strides}
        elif self.name == "StreamState":
            values = {"first_sequence": None, **values}
        if values.keys() != self.fields.keys():
            raise ArgumentTypeError(f"{self.name} has the fields {sorted(self.fields)}, but got {sorted(values)}")
        for name, value in values.items():
            if value is not None:
                at, field = self.fields[name]
                try:
                    field.pack(buffer, offset + at, value, symbols)
                except (struct.error, OverflowError) as error:
                    raise ArgumentError(f"{self.name}.{name} cannot hold {value!r}: {error}") from None


def read_params(source: str, entry: str) -> StructLayout:
    """The layout of the one struct that the kernel `entry` takes. Of two structs of a name, the first counts."""
    source = re.sub(r"//.*|(?s:/\*.*?\*/)|\\\n", "", source)
    signature = re.search(rf"\b{re.escape(entry)}\(\s*(?:const\s+)?(?:__grid_constant__\s+)?(\w+)\s+\w+\s*\)", source)
    if signature is None:
        raise CompileError(f"the source has no kernel {entry}(Params p); a kernel takes one struct by value")
    return _read_struct(source, signature[1])


def _read_struct(source: str, name: str) -> StructLayout:
    body = re.search(rf"\bstruct {name} \{{([^{{}}]*)\}};", source)
    if body is None:
        raise CompileError(f"kernel parameter type {name} is not a plain struct or one of: {', '.join(_CODES)}")
    fields, size, alignment = {}, 0, 1
    for declaration in body[1].split(";")[:-1]:
        match = _FIELD.fullmatch(" ".join(declaration.split()))
        if match is None:
            raise CompileError(f"cannot read {declaration.strip()!r} in {name}; write `type name;` or `type* name;`")
        field = _read_field(source, match)
        offset = round_up(size, field.alignment)
        fields[match["name"]] = (offset, field)
        size, alignment = offset + field.size, max(alignment, field.alignment)
    return StructLayout(name, fields, round_up(size, alignment), alignment)


def _read_field(source: str, match: re.Match[str]) -> "Scalar | StructLayout":
    count = int(match["count"]) if match["count"] else None
    if code := "Q" if match["pointer"] else _CODES.get(match["type"]):
        return Scalar(code, count)
    if count is not None:
        raise CompileError(f"{match[0]!r}: only numbers and pointers can be array fields of a kernel's parameter")
    if match["type"] == "TensorMap":
        return _MapField("128s")
    return _read_struct(source, match["type"])
