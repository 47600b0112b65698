"""Another checkout of oprkit, in the same process as this one."""

import importlib.util
import sys
from functools import cache
from pathlib import Path
from types import ModuleType

import oprkit as ok


@cache
def import_checkout(folder: Path) -> ModuleType:
    """The package's imports are relative, so under another name it shares no module with the installed one."""
    # `api` is the package, and its subpackages `handle`, `opr` and `algos` lie beside it.
    places = [str(folder / "api"), str(folder)]
    spec = importlib.util.spec_from_file_location(
        "oprkit_baseline", folder / "api" / "__init__.py", submodule_search_locations=places
    )
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def library_of(handle: ok.Handle) -> ModuleType:
    """The checkout that made a handle. It takes only that one's dtypes and enums."""
    return sys.modules[type(handle).__module__.partition(".")[0]]
