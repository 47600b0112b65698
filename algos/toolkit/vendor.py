"""The boundary to vendor libraries. Their bindings raise any type of exception, and change between releases."""

import textwrap
from collections.abc import Callable
from typing import Any, TypeVar

from ...handle.base import Launch
from ...handle.errors import DeviceError
from ...handle.registry import registry
from ...opr.core.algorithm import Args, Unavailable
from ...opr.core.memos import memos_of

T = TypeVar("T")

_LONGEST_MESSAGE = 500  # after the cause, the cuDNN frontend lists why each of some fifty engines declines


def _in_one_line(error: Exception) -> str:
    return textwrap.shorten(f"{type(error).__name__}: {error}", _LONGEST_MESSAGE)


def or_unavailable(ask: Callable[[], T], complaint: str, advice: str = "") -> T | Unavailable:
    """Return `ask()`, or if it raises, an `Unavailable` made of `complaint`, the exception's text and `advice`."""
    try:
        return ask()
    except Exception as error:
        return Unavailable(f"{complaint} ({_in_one_line(error)}){advice and '; '}{advice}")


def kept_plan(args: Args[Any], build: Callable[[Args[Any]], T], complaint: str) -> T | Unavailable:
    """Return `build(args)`, a vendor library's plan, or if that raises, an `Unavailable` that starts with `complaint`.

    The handle caches either outcome by `build`, the problem and its config, so pass the same function each time.
    """
    key = (build, args.key, args.config)
    return memos_of(args.handle).vendor_plans.get(key, lambda: or_unavailable(lambda: build(args), complaint))


def register_library(name: str, version: Callable[[], str | Unavailable]) -> None:
    """Declare a vendor library that GPU algorithms call, with a function that returns its version or `Unavailable`.

    `oprkit info` shows the version, and a tuned result is used only with the version that it was measured with.
    """
    registry.libraries[name] = version


def raising_device_errors(library: str, launch: Launch) -> Launch:
    """Wrap a vendor library's launch, so that any exception from it becomes a `DeviceError` that names `library`."""

    def checked_launch(stream: int) -> None:
        try:
            launch(stream)
        except Exception as error:
            raise DeviceError(f"{library} failed to run ({_in_one_line(error)})") from error

    return checked_launch
