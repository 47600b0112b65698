"""Spec files: what operators must do, as cases. The format is in docs/testing.md."""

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
from ..opr.operator import Operator
from .case import Case, argument_names
from .tensor_spec import TensorSpec

FORMAT_VERSION = 1
MAX_SWEEP = 10_000
MAX_CASES = 50_000
BUILTIN_SPECS = Path(_opr_init).parent.parent / "opr_specs.yaml"

_CASE_KEYS = ("sweep", "param", "available", "unavailable", "refused", "tolerance")
_INHERIT_KEYS = ("except", "gpu_only", "available")
_NAME = re.compile(r"[A-Za-z_]\w*")


class SpecError(ArgumentError):
    """A spec file has a mistake. The message names the file, the case and the key."""


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, which would silently drop a case."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is repeated", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 1e-3 as text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def load_specs(path: str | PathLike[str] = BUILTIN_SPECS) -> list[Case]:
    """Every case of a spec file."""
    load_plugins()
    where = [str(path)]
    try:
        document = _read_document(Path(path))
        cases: list[Case] = []
        for operator_name in (name for name in document if name not in ("version", "templates")):
            where[1:] = [operator_name]
            operator = registry.operator(operator_name)
            section = _mapping(document[operator_name], ("cases", "forward_cases"))
            keys = (*_CASE_KEYS, *_tensor_names(operator))
            if "forward_cases" in section:
                where[2:] = ["forward_cases"]
                cases += _inherit(operator, cases, _mapping(section["forward_cases"], _INHERIT_KEYS))
            where[2:] = []
            for case_name, body in _mapping(section.get("cases", {} if section else None)).items():
                where[2:] = [f"case {case_name}"]
                for suffix, expanded in _expand(_mapping(body, keys)):
                    cases.append(_read_case(operator, f"{case_name}{suffix}", expanded))
                if len(cases) > MAX_CASES:
                    raise ArgumentError(f"with it the file is over the limit of {MAX_CASES} cases")
        return cases
    except OSError as error:
        raise SpecError(f"{path}: {error.strerror}") from error
    except (OprkitError, ValueError, yaml.YAMLError, RecursionError) as error:
        hint = "\nThe file has a no-break space, which YAML does not take for a space." * (
            "\xa0".encode() in Path(path).read_bytes()
        )
        raise SpecError(f"{': '.join(map(str, where))}: {error}{hint}") from error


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
            value = (
                yaml.load(text, _Loader)
                if re.fullmatch(r"[A-Za-z]+|[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text)
                else text
            )
        (body if key in tensors else body["param"])[key] = value
    return _read_case(operator, "", body)


def _read_document(path: Path) -> dict[Any, Any]:
    with path.open("rb") as file:
        document = yaml.load(file, _Loader)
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


def _expand(body: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """A sweep's names are replaced by each combination of their values. "A B: [[1, 2]]" moves two together."""
    sweep = _mapping(body.get("sweep", {}))
    for names, values in sweep.items():
        width = len(str(names).split())
        rows_fit = isinstance(values, list) and (width == 1 or all(_is_row(row, width) for row in values))
        if not (values and rows_fit):
            raise ArgumentError(f"sweep: {names} needs a list of {'values' if width == 1 else f'{width}-value rows'}")
    if (count := math.prod(map(len, sweep.values()))) > MAX_SWEEP:
        raise ArgumentError(f"sweep: {count} combinations are over the limit of {MAX_SWEEP}")
    for combination in itertools.product(*sweep.values()):
        bound: dict[str, object] = {}
        for names, value in zip(map(str.split, map(str, sweep)), combination, strict=True):
            bound |= dict(zip(names, value if len(names) > 1 else [value], strict=True))
        suffix = "".join(f"-{_scalar(f'sweep: {name}', value)}" for name, value in bound.items())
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
                if spec and not spec.layout and key not in operator.outputs and "refused" not in body:
                    # Unquoted in braces, YAML ends the text at its bracket.
                    raise ArgumentError(f'an input needs a shape, in quotes: "{spec.dtype}[2,3]"')
            elif key == "param":
                fields[key] = _mapping(value)
                if "refused" not in body:
                    operator.Param(**value)
            elif key in ("available", "unavailable"):
                fields[key] = tuple(_typed(value, list)) if key == "available" else _mapping(value)
                _require_algorithms(operator, fields[key])
            else:
                fields[key] = _typed(value, str if key == "refused" else float)
        except (ValueError, TypeError) as error:
            raise ArgumentError(f"{key}: {error}") from error
    return Case(operator, name, **fields)


def _typed(value: Any, kind: type) -> Any:
    if not isinstance(value, (int, float) if kind is float else kind):
        raise ArgumentError(
            f"expected a {kind.__name__}, not {'nothing' if value is None else f'a {type(value).__name__}'}"
        )
    return value
