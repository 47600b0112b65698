"""Testing operators and algorithms, built-in or your own."""

from .case import Case
from .checker import Checker, CheckError
from .generate import generate_tests
from .offline import OfflineHandle
from .posing import PosingHandle, posing_as
from .specs import BUILTIN_SPECS, SpecError, load_specs

__all__ = [
    "BUILTIN_SPECS",
    "Case",
    "CheckError",
    "Checker",
    "OfflineHandle",
    "PosingHandle",
    "SpecError",
    "generate_tests",
    "load_specs",
    "posing_as",
]
