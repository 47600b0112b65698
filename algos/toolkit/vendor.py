"""The boundary to vendor libraries. Their bindings raise any type of exception, and change between releases."""

import textwrap
from collections.abc import Callable
from typing import TypeVar

from ...handle.base import Launch
from ...handle.errors import DeviceError
from ...opr.core.algorithm import Unavailable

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


def raising_device_errors(library: str, launch: Launch) -> Launch:
    def checked_launch(stream: int) -> None:
        try:
            launch(stream)
        except Exception as error:
            raise DeviceError(f"{library} failed to run ({_in_one_line(error)})") from error

    return checked_launch
