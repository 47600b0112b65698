"""Spec files: what operators must do, as cases. The format is in docs/testing.md."""

import itertools
import math
import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from ..handle.dtype import DType
from ..handle.errors import ArgumentError, OprkitError, unknown_name
from ..handle.layout import TensorLayout
from ..handle.registry import registry
from ..handle.tensor import Tensor
from ..opr import __file__ as _opr_init
from ..opr.operator import Operator
from .tensor_spec import TensorSpec

FORMAT_VERSION = 1
MAX_SWEEP = 10_000
BUILTIN_SPECS = Path(_opr_init).parent.parent / "opr_specs.yaml"

_CASE_KEYS = ("sweep", "param", "available", "unavailable", "refused", "tolerance")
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
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")


@dataclass(frozen=True)
class Case:
    """One problem, with any sweep expanded."""

    operator: type[Operator[Any]]
    name: str
    param: Mapping[str, object]
    tensors: Mapping[str, TensorSpec | None]
    available: tuple[str, ...] = ()
    unavailable: Mapping[str, str] = field(default_factory=dict)
    """For each algorithm that must decline, words of its reason."""
    refused: str | None = None
    """Words of the error that the case must raise."""
    tolerance: float | None = None

    def __str__(self) -> str:
        return f"{self.operator.name}-{self.name}"

    def layouts(self) -> dict[str, TensorLayout | DType | None]:
        """The arguments, for a query."""
        return {name: None if spec is None else spec.layout or spec.dtype for name, spec in self.tensors.items()}

    def arguments(self) -> dict[str, Tensor | TensorLayout | DType | None]:
        """Inputs on the CPU, the same on every call, and the outputs' descriptions."""
        rng = np.random.default_rng(zlib.crc32(str(self).encode()))
        inputs = {name: spec for name, spec in self.tensors.items() if spec and name not in self.operator.outputs}
        return {**self.layouts(), **{name: spec.generate(rng) for name, spec in inputs.items()}}


def load_specs(path: str | PathLike[str] = BUILTIN_SPECS) -> list[Case]:
    """Every case of a spec file."""
    where = [str(path)]
    try:
        document = _mapping(yaml.load(Path(path).read_bytes(), _Loader))
        if document.get("version") != FORMAT_VERSION:
            raise ArgumentError(f"version is {document.get('version')!r}; this oprkit reads version {FORMAT_VERSION}")
        cases = []
        for operator_name in (name for name in document if name not in ("version", "templates")):
            where[1:] = [operator_name]
            operator, section = registry.operator(operator_name), _mapping(document[operator_name], ("cases",))
            for case_name, body in _mapping(section.get("cases")).items():
                where[2:] = [f"case {case_name}"]
                keys = (*_CASE_KEYS, *operator.inputs, *operator.keyword_inputs, *operator.outputs)
                for suffix, expanded in _expand(_mapping(body, keys)):
                    cases.append(_read_case(operator, f"{case_name}{suffix}", expanded))
        return cases
    except (OprkitError, OSError, yaml.YAMLError) as error:
        raise SpecError(f"{': '.join(map(str, where))}: {error}") from error


def _mapping(value: object, keys: tuple[str, ...] | None = None) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise ArgumentError(f"expected a mapping of names to values, not a {type(value).__name__}")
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
    known = list(dict.fromkeys(a.name for kind in ("cpu", "cuda") for a in registry.algorithms(operator, kind)))
    fields: dict[str, Any] = {"param": {}, "tensors": {}}
    for key, value in body.items():
        try:
            if key not in _CASE_KEYS:
                fields["tensors"][key] = None if value is None else TensorSpec.parse(_typed(value, str))
            elif key == "param":
                fields[key] = _mapping(value)
                if "refused" not in body:
                    operator.Param(**value)
            elif key in ("available", "unavailable"):
                fields[key] = tuple(_typed(value, list)) if key == "available" else _mapping(value)
                for algorithm in (each for each in fields[key] if each not in known):
                    raise ArgumentError(unknown_name("algorithm", algorithm, known))
            else:
                fields[key] = _typed(value, str if key == "refused" else float)
        except (ValueError, TypeError) as error:
            raise ArgumentError(f"{key}: {error}") from error
    return Case(operator, name, **fields)


def _typed(value: Any, kind: type) -> Any:
    if not isinstance(value, (int, float) if kind is float else kind):
        raise ArgumentError(f"expected a {kind.__name__}, not a {type(value).__name__}")
    return value
