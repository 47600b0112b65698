"""The exceptions. Each is an OprkitError and the built-in that fits."""

import difflib
from collections.abc import Iterable


class OprkitError(Exception):
    """Base of every error that oprkit raises."""


class ArgumentError(OprkitError, ValueError):
    """An argument or a param has a value that the operator does not take."""


class ArgumentTypeError(OprkitError, TypeError):
    """An argument is missing, unexpected, or of the wrong type or dtype."""


class OutOfRangeError(OprkitError, IndexError):
    """An index is outside a tensor or a workspace bundle."""


class WorkspaceError(ArgumentError):
    """The workspace is too small, or is not a contiguous byte array."""


class DeviceMismatchError(ArgumentError):
    """An array lives on another device than the handle's."""


class UnknownNameError(OprkitError, ValueError):
    """No operator, algorithm, dtype or enum member has this name."""


class NoAlgorithmError(OprkitError, RuntimeError):
    """No algorithm takes the problem under the given policy, limit and attributes."""


class DeviceError(OprkitError, RuntimeError):
    """A device is missing, or its driver reported a failure."""


class CompileError(OprkitError, RuntimeError):
    """A kernel did not compile. The message holds NVRTC's log."""


class UnsupportedError(OprkitError, NotImplementedError):
    """A drop-in was asked for something that its original does and oprkit does not."""


class TuningCacheError(OprkitError, RuntimeError):
    """The tuning cache, or a file exported from one, cannot be read or written."""


def unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    """Word the complaint about a name, with the nearest valid one."""
    names = list(known)
    by_lower = {each.lower(): each for each in names}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower, n=1)
    hint = f"; did you mean {by_lower[nearest[0]]!r}?" if nearest else "."
    return f"unknown {kind} {name!r}{hint} Known: {', '.join(names) or 'none'}"
