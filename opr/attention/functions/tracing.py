"""From a Python callable, written with NumPy's operators and functions, to a Function."""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from ....handle.errors import ArgumentTypeError
from .function import Function
from .recorder import Recorder, origin_of


def trace_score(function: Callable[..., Any] | Function) -> Function:
    """`function(score, b, h, i, j, *tables)` gives a score."""
    return _trace(function, is_mask=False)


def trace_mask(function: Callable[..., Any] | Function) -> Function:
    """`function(b, h, i, j, *tables)` gives true for a key that the query sees."""
    return _trace(function, is_mask=True)


def _trace(function: Callable[..., Any] | Function, is_mask: bool) -> Function:
    role, usual = ("mask_mod", "b, h, i, j") if is_mask else ("score_mod", "score, b, h, i, j")
    if isinstance(function, Function):
        if function.is_mask != is_mask:
            raise ArgumentTypeError(f"{role} was traced as a {'mask' if function.is_mask else 'score'} function")
        return function
    recorder = Recorder()
    arguments = recorder.arguments(is_mask)
    names = _table_names(function, len(arguments)) if callable(function) else None
    if names is None:
        raise ArgumentTypeError(f"{role} is {function!r}; it must be a function of ({usual}), then of its tables")
    result = function(*arguments, **{name: recorder.table(name) for name in names})
    return recorder.finish(result, is_mask, origin_of(function))


def _table_names(function: Callable[..., Any], count: int) -> tuple[str, ...] | None:
    """The parameters without a default after the first `count`; None if it cannot be called so."""
    if type(function) is FunctionType and not function.__dict__:  # a tenth of the time of `inspect`
        code = function.__code__
        if code.co_argcount >= count and not (code.co_kwonlyargcount or code.co_posonlyargcount):
            return code.co_varnames[count : code.co_argcount - len(function.__defaults__ or ())]
    try:
        signature = inspect.signature(function)
        bound = signature.bind_partial(*range(count)).arguments
    except (TypeError, ValueError):
        return None
    left = [each for name, each in signature.parameters.items() if name not in bound and each.default is each.empty]
    if any(each.kind is each.POSITIONAL_ONLY for each in left):
        return None
    return tuple(each.name for each in left if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
