"""Spec files: what operators must do, as cases. The format is in docs/reference/testing.md."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import yaml

from ..handle.errors import ArgumentError, OprkitError, unknown_name
from ..handle.plugins import load_plugins
from ..handle.registry import registry
from ..opr import __file__ as _opr_init
from ..opr.attention.tables import TableOperator
from ..opr.core.files import as_path, read_at_most
from ..opr.core.operator import Operator
from .case import Case, argument_names
from .compare import as_tolerance
from .named_functions import with_named_functions
from .spec_yaml import MAX_CHARACTERS, MAX_FILE_BYTES, read_scalar, read_yaml
from .tensor_spec import TensorSpec

FORMAT_VERSION = 1
MAX_SWEEP = 10_000
MAX_CASES = 50_000
BUILTIN_SPECS = Path(_opr_init).parent.parent / "opr_specs.yaml"
"""The path of the spec file that holds the test cases of the built-in operators."""

_CASE_KEYS = ("sweep", "param", "available", "unavailable", "refused", "tolerance", "gpu_only", "needs_shared_bytes")
_INHERIT_KEYS = ("except", "gpu_only", "available")
_LONGEST_MESSAGE = 2000
_NAME = re.compile(r"[A-Za-z_]\w*")

Bodies = Iterator[tuple[object, dict[str, Any]]]


class SpecError(ArgumentError):
    """A spec file is unreadable or has a mistake. The message names the file, and the case and key at fault."""


def load_specs(path: str | PathLike[str] = BUILTIN_SPECS) -> list[Case]:
    """Read a YAML spec file, by default oprkit's own, and return its cases with sweeps expanded.

    Raises:
        SpecError: The file is unreadable, invalid, or over a limit, such as that of 50,000 cases.
    """
    load_plugins()
    where, text = [str(as_path(path))], b""
    try:
        text = read_at_most(Path(path), MAX_FILE_BYTES)
        document = _read_document(text)
        # Sweeps are counted before any is expanded, so that a file over the limits is refused at once.
        count = characters = 0
        for _, _, bodies in _sections(document, where):
            for _, body in bodies:
                combinations, each = _sweep_size(body)
                count, characters = count + combinations, characters + combinations * each
                if count > MAX_CASES or characters > MAX_CHARACTERS:
                    limit = f"{MAX_CASES} cases" if count > MAX_CASES else f"{MAX_CHARACTERS:,} characters"
                    raise ArgumentError(f"with it the file is over the limit of {limit}")
        cases: list[Case] = []
        for operator, section, bodies in _sections(document, where):
            if "forward_cases" in section:
                where[2:] = ["forward_cases"]
                cases += _inherit(operator, cases, _mapping(section["forward_cases"], _INHERIT_KEYS))
            for name, body in bodies:
                cases += (_read_case(operator, f"{name}{suffix}", expanded) for suffix, expanded in _expand(body))
            if len(cases) > MAX_CASES:
                raise ArgumentError(f"with it the file is over the limit of {MAX_CASES} cases")
        return cases
    except OSError as error:
        raise SpecError(f"{path}: {error.strerror}") from error
    except (OprkitError, ValueError, yaml.YAMLError, RecursionError) as error:
        hint = "\nThe file has a no-break space, which YAML does not take for a space." * ("\xa0".encode() in text)
        raise SpecError(f"{': '.join(map(str, where))}: {error}"[:_LONGEST_MESSAGE] + hint) from error


def _sections(
    document: dict[Any, Any], where: list[str]
) -> Iterator[tuple[type[Operator[Any]], dict[Any, Any], Bodies]]:
    """Each operator, its part of the file, and its cases by name. `where` follows along, for an error's message."""

    def bodies(operator: type[Operator[Any]], section: dict[Any, Any]) -> Bodies:
        where[2:] = []
        for name, body in _mapping(section.get("cases", {} if section else None)).items():
            where[2:] = [f"case {name}"]
            yield name, _mapping(body, (*_CASE_KEYS, *_tensor_names(operator)))

    for name in (name for name in document if name not in ("version", "templates")):
        where[1:] = [name]
        operator, section = registry.operator(name), _mapping(document[name], ("cases", "forward_cases"))
        yield operator, section, bodies(operator, section)


def inline_case(operator_name: str, fields: Mapping[str, str]) -> Case:
    """A case without a name, from the text of each tensor and param."""
    load_plugins()
    operator = registry.operator(operator_name)
    tensors, params = _tensor_names(operator), [field.name for field in dataclasses.fields(operator.Param)]
    body: dict[str, Any] = {"param": {}}
    for key, text in fields.items():
        if key not in (*tensors, *params, *operator.Param.aliases):
            raise ArgumentError(unknown_name(f"argument or param of {operator.name}", key, (*tensors, *params)))
        if text.lower() in ("none", "null") or key in tensors:
            value = None if text.lower() in ("none", "null") else text
        else:
            value = read_scalar(text)
        (body if key in tensors else body["param"])[key] = value
    return _read_case(operator, "", body)


def _read_document(text: bytes) -> dict[Any, Any]:
    document = read_yaml(text)
    if document is None:
        raise ArgumentError(f"it is empty; a spec file starts with `version: {FORMAT_VERSION}`")
    version = _mapping(document).get("version")
    if str(_scalar("version", version)) not in (f"{FORMAT_VERSION}", f"{FORMAT_VERSION}.0"):
        raise ArgumentError(
            f"version is {'missing' if version is None else repr(version)}; this oprkit reads version {FORMAT_VERSION}"
        )
    return _mapping(document)


def _tensor_names(operator: type[Operator[Any]]) -> tuple[str, ...]:
    forward = (*operator.forward.inputs, *operator.forward.keyword_inputs) if operator.forward else ()
    return tuple(dict.fromkeys((*argument_names(operator), *forward)))


def _scalar(name: object, value: object) -> object:
    if isinstance(value, list | dict):
        raise ArgumentError(f"{name} takes single values, not a {type(value).__name__}")
    return value


def _inherit(operator: type[Operator[Any]], earlier: list[Case], rules: Mapping[str, Any]) -> list[Case]:
    """The forward operator's valid cases, as cases of its backward one."""
    sources = [case for case in earlier if case.operator is operator.forward and not case.refused]
    if not sources:
        raise ArgumentError(f"no case of a forward operator of {operator.name} stands above it")
    left_out, gpu_only, kept = (tuple(_typed(rules.get(key, []), list)) for key in _INHERIT_KEYS)
    _require_algorithms(operator, kept)
    for prefix in (*left_out, *gpu_only):
        if not any(case.name.startswith(_typed(prefix, str)) for case in sources):
            raise ArgumentError(unknown_name("case", prefix, [case.name for case in sources]))
    return [
        replace(
            case,
            operator=operator,
            # An output that the forward case does without is still needed here.
            tensors={name: spec for name, spec in case.tensors.items() if spec or name not in case.operator.outputs},
            available=tuple(name for name in case.available if name in kept),
            unavailable={},
            devices=("cuda",) if case.name.startswith(gpu_only) else case.devices,
        )
        for case in sources
        if not case.name.startswith(left_out)
    ]


def _require_algorithms(operator: type[Operator[Any]], names: Iterable[object]) -> None:
    known = list(dict.fromkeys(a.name for kind in ("cpu", "cuda") for a in registry.algorithms(operator, kind)))
    for name in (name for name in names if name not in known):
        raise ArgumentError(unknown_name("algorithm", name, known))


def _mapping(value: object, keys: tuple[str, ...] | None = None) -> dict[Any, Any]:
    if not isinstance(value, dict):
        found = "nothing" if value is None else f"a {type(value).__name__}"
        raise ArgumentError(f"expected a mapping of names to values, not {found}")
    for key in value.keys() - (keys or value.keys()):
        raise ArgumentError(unknown_name("key", key, keys or ()))
    return value


def _sweep_size(body: dict[str, Any]) -> tuple[int, int]:
    """Checks a case's sweep. Returns its combinations, and the most characters that the case can have in one."""
    sweep, longest = _mapping(body.get("sweep", {})), {}
    for names, values in sweep.items():
        width = len(str(names).split())
        rows_fit = isinstance(values, list) and (width == 1 or all(_is_row(row, width) for row in values))
        if not (width and values and rows_fit):
            raise ArgumentError(f"sweep: {names} needs a list of {'values' if width == 1 else f'{width}-value rows'}")
        for name, column in zip(str(names).split(), zip(*values, strict=True) if width > 1 else [values], strict=True):
            longest[name] = max(len(str(_scalar(f"sweep: {name}", value))) for value in column)
    if (count := math.prod(map(len, sweep.values()))) > MAX_SWEEP:
        raise ArgumentError(f"sweep: {count} combinations are over the limit of {MAX_SWEEP}")
    text = str([value for key, value in body.items() if key != "sweep"])
    return count, len(text) + sum(longest.get(name, 0) for name in (*longest, *_NAME.findall(text)))


def _expand(body: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """A sweep's names are replaced by each combination of their values. "A B: [[1, 2]]" moves two together."""
    sweep = body.get("sweep", {})
    for combination in itertools.product(*sweep.values()):
        bound: dict[str, object] = {}
        for names, value in zip(map(str.split, map(str, sweep)), combination, strict=True):
            bound |= dict(zip(names, value if len(names) > 1 else [value], strict=True))
        suffix = "".join(f"-{value}" for value in bound.values())
        yield suffix, {key: _substitute(value, bound) for key, value in body.items() if key != "sweep"}


def _is_row(row: object, width: int) -> bool:
    return isinstance(row, list) and len(row) == width


def _substitute(value: object, bound: Mapping[str, object], nested: bool = False) -> Any:
    if isinstance(value, dict) and not nested:
        return {key: _substitute(item, bound, nested=True) for key, item in value.items()}
    if isinstance(value, str):
        return bound.get(value, _NAME.sub(lambda match: str(bound.get(match[0], match[0])), value))
    return value


def _read_case(operator: type[Operator[Any]], name: str, body: dict[str, Any]) -> Case:
    fields: dict[str, Any] = {"param": {}, "tensors": {}}
    for key, value in body.items():
        try:
            if key not in _CASE_KEYS:
                spec = fields["tensors"][key] = None if value is None else TensorSpec.parse(_typed(value, str))
                if spec and not spec.layout and key not in operator.all_outputs() and "refused" not in body:
                    # Unquoted in braces, YAML ends the text at its bracket.
                    raise ArgumentError(f'an input needs a shape, in quotes: "{spec.dtype}[2,3]"')
            elif key == "param":
                fields[key] = {_typed(field, str): each for field, each in _mapping(value).items()}
                if issubclass(operator, TableOperator):
                    fields[key] = with_named_functions(fields[key])
                if "refused" not in body:
                    operator.Param(**fields[key])
            elif key in ("available", "unavailable"):
                fields[key] = tuple(_typed(value, list)) if key == "available" else _mapping(value)
                _require_algorithms(operator, fields[key])
                for words in value.values() if key == "unavailable" else ():
                    _typed(words, str)
            elif key == "gpu_only":
                fields["devices"] = ("cuda",) if _typed(value, bool) else Case.devices
            elif key == "needs_shared_bytes":
                if type(value) is not int or value < 0:
                    raise ArgumentError(f"{value!r} is no number of bytes")
                fields[key] = value
            else:
                fields[key] = _typed(value, str) if key == "refused" else as_tolerance(value)
        except (ValueError, TypeError, OverflowError) as error:
            raise ArgumentError(f"{key}: {error}") from error
    return Case(operator, name, **fields)


def _typed(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise ArgumentError(
            f"expected a {kind.__name__}, not {'nothing' if value is None else f'a {type(value).__name__}'}"
        )
    return value
