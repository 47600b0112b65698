"""Packages that add operators or algorithms, through the entry-point group `oprkit.plugins`."""

import sys
import threading
import warnings
from functools import partial
from typing import NamedTuple

from .registry import registry


class Plugin(NamedTuple):
    name: str
    target: str
    error: str | None


_lock = threading.RLock()
_loaded: list[Plugin] | None = None


def _package(module: str) -> str:
    return module.partition(".")[0]


def _is_from(packages: set[str], registered: type) -> bool:
    """A plugin may import another before it fails, and that one will not be imported twice."""
    return _package(registered.__module__) in packages & sys.modules.keys()


def load_plugins() -> list[Plugin]:
    """Import each plugin, once. It waits for the first handle or spec file, because a plugin imports oprkit."""
    global _loaded
    with _lock:
        if _loaded is None:
            from importlib.metadata import entry_points

            _loaded = []  # a plugin may itself create a handle
            entries = sorted(entry_points(group="oprkit.plugins"), key=lambda entry: entry.name)
            for entry in entries:
                others = {_package(each.module) for each in entries} - {_package(entry.module)}
                try:
                    with registry.undoing_failure(partial(_is_from, others)):
                        entry.load()
                    _loaded.append(Plugin(entry.name, entry.value, None))
                except (Exception, SystemExit) as error:
                    _loaded.append(Plugin(entry.name, entry.value, f"{type(error).__name__}: {error}"))
            for plugin in (plugin for plugin in _loaded if plugin.error):
                warnings.warn(f"the oprkit plugin {plugin.name!r} is skipped: {plugin.error}", RuntimeWarning, 2)
        return list(_loaded)
