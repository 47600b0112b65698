"""The rules of the package's layout."""

import ast
import importlib
import importlib.util
import re
from pathlib import Path

import pytest

import oprkit as ok

ROOT = Path(__file__).parents[2]
LAYERS = ["handle", "opr", "algos", "api"]


def sources(folder):
    found = sorted((ROOT / folder).rglob("*.py"))
    assert found
    return found


def own_imports(path):
    """Each module and name that a file takes from the package when it runs."""
    package = ".".join(["oprkit", *(part for part in path.relative_to(ROOT).parts[:-1] if part != "api")])
    tree = ast.parse(path.read_text())
    tree.body = [node for node in tree.body if "TYPE_CHECKING" not in ast.unparse(getattr(node, "test", ast.Pass()))]
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ((module, alias.name) for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_imports_run_one_way(layer):
    allowed = tuple(f"oprkit.{each}" for each in LAYERS[: LAYERS.index(layer) + 1])
    imports = [(path, module) for path in sources(layer) for module, _ in own_imports(path)]
    assert [each for each in imports if not each[1].startswith(allowed)] == []


def test_the_core_knows_no_operator():
    words = re.compile(r"attention|attn|filter|\blse\b", re.IGNORECASE)
    assert [(path.name, word) for path in sources("opr/core") for word in words.findall(path.read_text())] == []


def test_built_in_algorithms_use_only_what_a_plugin_can_import():
    exported = {name: getattr(module, name) for module in (ok, ok.extend) for name in module.__all__}
    params = [each.Param for each in exported.values() if isinstance(each, type) and issubclass(each, ok.Operator)]
    private = []
    for path in (path for path in sources("algos") if "toolkit" not in path.parts):
        for module, name in own_imports(path):
            if re.match(r"oprkit\.(handle|opr|algos\.toolkit)", module):
                thing = getattr(importlib.import_module(module), name)
                if exported.get(name) is not thing and not any(thing is each for each in params):
                    private.append((path.name, name))
        private += [(path.name, name) for name in re.findall(r"\b(?:args|handle|cuda|recipe)\._\w+", path.read_text())]
    assert private == []
