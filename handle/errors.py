"""The exceptions. Each is an OprkitError and the built-in that fits."""

import difflib
from collections.abc import Iterable


class OprkitError(Exception):
    """The base of oprkit's exceptions. Each subclass also derives from the built-in exception that fits."""


class ArgumentError(OprkitError, ValueError):
    """An argument or a Param field has a shape or a value that is not accepted."""


class ArgumentTypeError(OprkitError, TypeError):
    """An argument or a Param field is missing, unexpected, or of the wrong type or dtype."""


class OutOfRangeError(OprkitError, IndexError):
    """An index is outside a `Tensor` or a `WorkspaceBundle`."""


class WorkspaceError(ArgumentError):
    """The workspace is missing, too small or not contiguous."""


class DeviceMismatchError(ArgumentError):
    """An array lives on another device than the handle's."""


class UnknownNameError(OprkitError, ValueError):
    """No operator, algorithm, dtype or enum member has this name."""


class NoAlgorithmError(OprkitError, RuntimeError):
    """No algorithm can run the problem under the given policy, workspace limit and attributes.

    The message gives each algorithm's reason.
    """


class DeviceError(OprkitError, RuntimeError):
    """A device or its software is missing, or its driver or a vendor library reported a failure."""


class CompileError(OprkitError, RuntimeError):
    """A kernel's source could not be read or compiled. After a failed compile, the message holds NVRTC's log."""


class UnsupportedError(OprkitError, NotImplementedError):
    """A drop-in replacement was asked for a feature that the original has and oprkit lacks."""


class TuningCacheError(OprkitError, RuntimeError):
    """The tuning cache, or a file exported from one, cannot be read or written."""


def unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    """Word the complaint about a name, with the nearest valid one."""
    names = list(known)
    by_lower = {each.lower(): each for each in names}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower, n=1)
    hint = f"; did you mean {by_lower[nearest[0]]!r}?" if nearest else "."
    return f"unknown {kind} {name!r}{hint} Known: {', '.join(names) or 'none'}"
