"""What an algorithm declares that it takes. The framework declines all else, so no input is ever ignored."""

import dataclasses
import tomllib
from collections.abc import Iterable
from enum import Enum
from functools import cache
from pathlib import Path
from types import EllipsisType
from typing import TYPE_CHECKING, Any

from ...handle.errors import ArgumentTypeError
from ...handle.registry import is_built_in

if TYPE_CHECKING:
    from .algorithm import Args
    from .operator import Operator

Names = tuple[str | EllipsisType, ...]
UNQUANTIZED = ("float32", "float16", "bfloat16", "int32", "int64", "uint8", "bool")
"""The names of all dtypes without a scale, for `Takes.dtypes`."""
ZERO_POINT = "zero_point"


@cache
def _first_release() -> dict[str, Any]:
    return tomllib.loads((Path(__file__).parents[1] / "first_release.toml").read_text())


@dataclasses.dataclass(frozen=True, kw_only=True)
class Takes:
    """Declares what an algorithm handles, as its `takes`. Any problem that uses more is declined for it.

    So an argument that the operator gains later is never silently ignored. Each field is a tuple of names, in which
    `...` stands for all that the operator offered in oprkit 0.1.0, or for all that a plugin's own operator offers.
    `Takes(inputs=(..., "name"))` adds to that, and `Takes(inputs=())` accepts no optional input.

    Attributes:
        inputs: The optional inputs, and any of the operator's `later_forms`.
        outputs: The keyword outputs.
        params: The Param fields that may differ from their defaults. An enum's members are listed one by one, as in
            "alignment=TOP_LEFT".
        dtypes: The names of the dtypes that any argument may have, such as "qint8". "zero_point" allows zero points
            other than 0.
    """

    inputs: Names = (...,)
    outputs: Names = (...,)
    params: Names = (...,)
    dtypes: Names = (...,)

    def __post_init__(self) -> None:
        for kind, names in vars(self).items():
            if not (isinstance(names, tuple) and all(isinstance(name, str | EllipsisType) for name in names)):
                raise ArgumentTypeError(f"{kind} is {names!r}; it must be a tuple of names, with or without `...`")

    def complaint(self, args: "Args[Any]") -> str | None:
        """Return the reason why the problem goes beyond this declaration, or None if it does not."""
        operator, param = args.operator, args.param
        optional = (name for name in (*operator.inputs, *operator.keyword_inputs) if name in args.layouts)
        optional = (name for name in optional if name in operator.optional or name in operator.keyword_inputs)
        settings = (
            f"{name}={value}" if isinstance(getattr(param, name), Enum) else name
            for name, value in param.changed_fields().items()
        )
        outputs = (name for name in operator.keyword_outputs if name in args.layouts)
        refused = _beyond((*optional, *operator.later_forms(args)), self.inputs, operator, "inputs")
        refused += _beyond(outputs, self.outputs, operator, "outputs")
        refused += _beyond(settings, self.params, operator, "params")
        if refused:
            return f"it does not take {', '.join(operator.as_grouped(refused))}"
        for name, layout in args.layouts.items():
            is_unnamed = (name, layout.dtype.name) in operator.later_dtypes and layout.dtype.name not in self.dtypes
            # An algorithm that takes zero points does not look at them, so that its trace serves any.
            kinds = [layout.dtype.name, *[ZERO_POINT] * bool(ZERO_POINT not in self.dtypes and layout.dtype.zero_point)]
            if is_unnamed or _beyond(kinds, self.dtypes, operator, "dtypes"):
                return f"{name} is {layout.dtype}, which it does not take"
        return None


def _beyond(used: Iterable[str], declared: Names, operator: "type[Operator[Any]]", kind: str) -> list[str]:
    refused = [name for name in used if name not in declared]
    if not refused or ... not in declared:
        return refused
    if not is_built_in(operator):
        return []
    offered = _first_release()[kind] if kind == "dtypes" else _first_release().get(operator.name, {}).get(kind, ())
    return [name for name in refused if name not in offered]
