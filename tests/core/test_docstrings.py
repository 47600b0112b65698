"""Every public name has a docstring, and one place in the API reference."""

import ast
import dataclasses
import importlib.util
import inspect
import itertools
import re
from collections import Counter
from enum import Enum
from functools import cache, cached_property
from pathlib import Path

import pytest

import oprkit
import oprkit.testing
import oprkit.torch

REFERENCE = Path(__file__).parents[2] / "docs" / "reference" / "api"


def with_submodules(module):
    exported = (getattr(module, name) for name in module.__all__)
    return [module, *(each for inner in exported if inspect.ismodule(inner) for each in with_submodules(inner))]


MODULES = [each for module in (oprkit, oprkit.torch, oprkit.testing) for each in with_submodules(module)]
every_module = pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)


def is_from_torch(thing):
    return callable(thing) and thing.__module__.startswith("torch.")


def public_names(module):
    """Without submodules, and without what torch defines and documents."""
    exported = {name: getattr(module, name) for name in module.__all__}
    return [name for name, each in exported.items() if not (inspect.ismodule(each) or is_from_torch(each))]


def public_classes(module):
    return [each for name in public_names(module) if inspect.isclass(each := getattr(module, name))]


def is_own(cls):
    return cls.__module__.partition(".")[0] == "oprkit"


@cache
def statements_of(module_name):
    return ast.parse(inspect.getsource(importlib.import_module(module_name))).body


def written_docstring(module_name, name):
    """From the source, where a constant's is, and where none is inherited or generated. It follows imports."""
    for node, following in itertools.pairwise([*statements_of(module_name), None]):
        match node:
            case ast.FunctionDef() | ast.ClassDef() if node.name == name and ast.get_docstring(node):
                return ast.get_docstring(node)
            case ast.Assign(targets=[ast.Name(id=target)]) | ast.AnnAssign(target=ast.Name(id=target)):
                if target == name and isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant):
                    return following.value.value
            case ast.ImportFrom() if node.level:
                for alias in (alias for alias in node.names if name == (alias.asname or alias.name)):
                    package = importlib.import_module(module_name).__package__
                    origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                    return written_docstring(origin, alias.name)
    return None


def methods_of(cls):
    """The docstring of each public method and property. One that overrides may leave it to oprkit's base class."""
    found = {}
    for base in filter(is_own, cls.__mro__):
        for name, member in vars(base).items():
            is_method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
            if not name.startswith("_") and (is_method or isinstance(member, property | cached_property)):
                found[name] = found.get(name) or member.__doc__
    return found


def fields_of(cls):
    if issubclass(cls, Enum):
        return list(cls.__members__)
    names = [each.name for each in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    return [name for name in getattr(cls, "_fields", names) if not name.startswith("_")]


@every_module
def test_public_names_have_docstrings(module):
    assert module.__doc__
    assert [name for name in public_names(module) if not written_docstring(module.__name__, name)] == []


@every_module
def test_help_shows_the_docstrings_of_functions(module):
    functions = {name: each for name in public_names(module) if inspect.isfunction(each := getattr(module, name))}
    assert [
        name for name, each in functions.items() if inspect.getdoc(each) != written_docstring(module.__name__, name)
    ] == []


@every_module
def test_public_methods_and_properties_have_docstrings(module):
    classes = public_classes(module)
    assert [f"{cls.__name__}.{name}" for cls in classes for name, text in methods_of(cls).items() if not text] == []


@every_module
def test_fields_and_enum_members_are_in_the_docstring_of_their_class(module):
    """help() does not show the string below an attribute."""
    missing = []
    for cls in public_classes(module):
        text = "\n".join(inspect.cleandoc(base.__doc__ or "") for base in filter(is_own, cls.__mro__))
        described = re.findall(r"^    (\w+)(?: \(.*?\))?: ", text, re.MULTILINE)
        missing += [f"{cls.__name__}.{name}" for name in fields_of(cls) if name not in described]
    assert missing == []


def test_the_reference_lists_every_public_name_once():
    pages = "\n".join(page.read_text() for page in REFERENCE.glob("*.md"))
    # A function that shadows its module is listed as `name.name`.
    listed = Counter(re.sub(r"(\.\w+)\1$", r"\1", path) for path in re.findall(r"^::: (\S+)$", pages, re.MULTILINE))
    assert listed == Counter(f"{module.__name__}.{name}" for module in MODULES for name in public_names(module))


def test_the_reference_mentions_what_is_reexported_from_torch():
    page = (REFERENCE / "torch.md").read_text()
    names = [name for name in oprkit.torch.__all__ if is_from_torch(getattr(oprkit.torch, name))]
    assert [name for name in names if f"`{name}`" not in page] == []
