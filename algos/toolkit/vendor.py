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
    """What `ask` returns, or the complaint with whatever it raised."""
    try:
        return ask()
    except Exception as error:
        return Unavailable(f"{complaint} ({_in_one_line(error)}){advice and '; '}{advice}")


def kept_plan(args: Args[Any], build: Callable[[Args[Any]], T], complaint: str) -> T | Unavailable:
    """What `build` makes of the problem and its config, or why it failed. The handle keeps either."""
    key = (build, args.key, args.config)
    return memos_of(args.handle).vendor_plans.get(key, lambda: or_unavailable(lambda: build(args), complaint))


def register_library(name: str, version: Callable[[], str | Unavailable]) -> None:
    """Its version is then shown by `oprkit info`, and a tuned result holds only for that version."""
    registry.libraries[name] = version


def raising_device_errors(library: str, launch: Launch) -> Launch:
    def checked_launch(stream: int) -> None:
        try:
            launch(stream)
        except Exception as error:
            raise DeviceError(f"{library} failed to run ({_in_one_line(error)})") from error

    return checked_launch
