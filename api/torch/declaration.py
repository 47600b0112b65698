"""An op's arguments, declared once: its schema, its checks and their way to the operator all follow."""

from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import Any, get_args, get_type_hints

import torch

from ..handle.enums import as_enum
from ..opr.core.operator import Operator
from .plain_values import as_flag, as_number, as_optional_float, as_optional_int, require_tensors

_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "bool": as_flag,
    "int": partial(as_number, kind=int),
    "SymInt": partial(as_number, kind=int),
    "float": partial(as_number, kind=float),
    "float?": as_optional_float,
    "SymInt?": as_optional_int,
}
_PLAIN = frozenset((bool, int, float, str, type(None)))
_KEPT = 1024
_is_compiling = torch.compiler.is_compiling


def _member_name(name: str, value: Any, kind: type[Enum], names: tuple[str, ...]) -> str:
    return value if type(value) is str and value in names else str(as_enum(name, value, kind).name)


class Declaration:
    """The tensors, of which the first `required` must be given, and then the settings. A setting has the type of the
    operator's field of that name, unless `types` gives it one."""

    def __init__(
        self,
        operator: type[Operator[Any]],
        tensors: tuple[str, ...],
        required: int,
        settings: tuple[str, ...],
        written: tuple[str, ...] = (),
        **types: str,
    ) -> None:
        self.tensors, self.settings, self.written, self._required = tensors, settings, written, required
        self._checks, hints = list[tuple[str, Any]](), get_type_hints(operator.Param)
        marks = {name: f"({letter}!)" for name, letter in zip(written, "abcde", strict=False)}
        words = [f"Tensor{marks.get(name, '')}{'?' * (place >= required)} {name}" for place, name in enumerate(tensors)]
        for name in settings:
            kind, *may_be_none = get_args(hints.get(name)) or (hints.get(name, object),)
            spelt = types.get(name) or ("SymInt" if name in operator.Param.lengths else kind.__name__) + "?" * len(
                may_be_none
            )
            is_enum = issubclass(kind, Enum)
            words.append(f"{'str' if is_enum else spelt} {name}")
            check = partial(_member_name, kind=kind, names=tuple(kind.__members__)) if is_enum else _CHECKS[spelt]
            self._checks.append((name, check))
        self.arguments = ", ".join(words)
        self._checked: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    def check_tensors(self, *given: Any) -> dict[str, Any]:
        """All of them by name, the absent ones too."""
        named = dict(zip(self.tensors, given, strict=True))
        require_tensors(self._required, **named)
        return named

    def check_settings(self, *given: Any) -> tuple[Any, ...]:
        """The first so many, as the schema takes them. They come again in every layer, so their check is remembered."""
        if _is_compiling() or not _PLAIN.issuperset(kinds := (*map(type, given),)):
            return self._check_settings(given)
        if (checked := self._checked.get((given, kinds))) is None:
            if len(self._checked) >= _KEPT:
                self._checked.clear()
            checked = self._checked[given, kinds] = self._check_settings(given)
        return checked

    def _check_settings(self, given: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple([check(name, value) for (name, check), value in zip(self._checks, given, strict=False)])

    def split(self, arguments: tuple[Any, ...]) -> tuple[dict[str, Any], dict[str, Any]]:
        """An op's arguments as the tensors that are present and the settings, by name."""
        tensors = {name: each for name, each in zip(self.tensors, arguments, strict=False) if each is not None}
        return tensors, dict(zip(self.settings, arguments[len(self.tensors) :], strict=True))
