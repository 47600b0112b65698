"""YAML as spec files use it, within limits: a few lines of aliases can stand for terabytes."""

import re
from typing import Any

import yaml

from ..handle.errors import ArgumentError

MAX_FILE_BYTES = 16 << 20
MAX_CASE_CHARACTERS = 1_000_000
MAX_CHARACTERS = 30_000_000
"""Of the file with its aliases written out, and again with its sweeps."""

_CASE_DEPTH = 3  # under an operator, `cases` and its name
_MERGE = "tag:yaml.org,2002:merge"
_NUMBER = r"[-+]?(\d+(\.\d*)?|\.\d+)"


class _Loader(yaml.SafeLoader):
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """PyYAML raises whatever it meets when a tag does not suit its value."""
        try:
            return super().construct_object(node, deep)
        except (LookupError, AttributeError, TypeError, OverflowError):
            problem = f"this is not a valid {node.tag.rpartition(':')[2]}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None


# YAML 1.1 reads 1e-3 as text.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(rf"{_NUMBER}[eE][-+]?\d+$"), "-+.0123456789")


def read_scalar(text: str) -> Any:
    """A word or a number as YAML reads it. Anything else stays text."""
    is_plain = len(text) < 100 and re.fullmatch(rf"[A-Za-z]+|{_NUMBER}([eE][-+]?\d+)?", text)
    return yaml.load(text, _Loader) if is_plain else text


def read_yaml(text: bytes) -> Any:
    """The document, without its `templates`: they count only where they are used."""
    loader = _Loader(text)
    root = loader.get_single_node()
    if root is None:
        return None
    if isinstance(root, yaml.MappingNode):
        root.value = [(key, value) for key, value in root.value if key.value != "templates"]
    _measure(root, (), {})
    return loader.construct_document(root)


def _measure(node: yaml.Node, place: tuple[str, ...], sizes: dict[yaml.Node, int | None]) -> int:
    """Its characters with every alias written out. Each node is visited once, however many aliases it has."""
    if node not in sizes:
        sizes[node] = None
        if isinstance(node, yaml.MappingNode):
            _refuse_repeats(node)
            parts = [(each, _within(place, key)) for key, value in node.value for each in (key, value)]
        else:
            parts = [(item, place) for item in node.value] if isinstance(node, yaml.SequenceNode) else []
        # Encoding also refuses an escape for half a character, which could not be printed.
        own = len(node.value.encode()) if isinstance(node, yaml.ScalarNode) else 0
        sizes[node] = 1 + own + sum(_measure(*part, sizes) for part in parts)
    size, where = sizes[node], "".join(f"{name}: " for name in place)
    if size is None:
        raise ArgumentError(f"{where}an alias refers to something that contains it")
    is_table = isinstance(node, yaml.MappingNode) and len(place) < _CASE_DEPTH
    if size > (limit := MAX_CHARACTERS if is_table else MAX_CASE_CHARACTERS):
        raise ArgumentError(f"{where}with its aliases written out, it is over the limit of {limit:,} characters")
    return size


def _within(place: tuple[str, ...], key: yaml.Node) -> tuple[str, ...]:
    return (*place, key.value[:80]) if isinstance(key, yaml.ScalarNode) and key.tag != _MERGE else place


def _refuse_repeats(node: yaml.MappingNode) -> None:
    """A repeated key would silently drop a case."""
    seen = set()
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is repeated", problem_mark=key.start_mark)
            seen.add(key.value)
