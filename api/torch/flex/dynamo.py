"""Tracing a function under torch.compile.

Dynamo follows it on tensors with no axes, into a subgraph whose inputs are all that it captured. When that subgraph is
run, as AOTAutograd does once, the same operations meet a recorder's values, and so the function is traced as in eager.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...handle.errors import ArgumentError
from .values import Scalar, TorchRecorder, Traced

try:
    from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer
    from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper

    CAN_FOLLOW = True
except ImportError:  # they are private, and without them a call breaks the graph and runs eagerly
    CAN_FOLLOW = False

is_replaying = ContextVar("is_replaying", default=False)
"""False while Dynamo only wants to know the shapes of a call's results."""


@torch.compiler.allow_in_graph
def _arguments(device: torch.device, is_mask: bool) -> Any:
    if is_replaying.get():
        return tuple(TorchRecorder(device, is_mask).arguments(is_mask))
    dtypes = (torch.float32, *[torch.int32] * 4)[is_mask:]
    return tuple(torch.empty((), dtype=dtype, device=device) for dtype in dtypes)


@torch.compiler.allow_in_graph
def _index(tensor: Any, index: tuple[Any, ...]) -> Any:
    """Torch would ask an index with no axes for its value."""
    if isinstance(tensor, Scalar) or any(isinstance(each, Scalar) for each in index):
        return tensor[index]
    is_lone = [isinstance(each, Tensor) and not each.ndim for each in index]
    if not any(is_lone):
        return tensor[index]
    shape = tensor[tuple(0 if lone else each for each, lone in zip(index, is_lone, strict=True))].shape
    return tensor[tuple(each[None] if lone else each for each, lone in zip(index, is_lone, strict=True))].view(shape)


class _Indexing(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__:
            return _index(args[0], args[1] if isinstance(args[1], tuple) else (args[1],))
        return function(*args, **(kwargs or {}))


def _call_indexing(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    with _Indexing():
        return function(*arguments)


def follow(function: Callable[..., Any], device: torch.device, is_mask: bool) -> tuple[Any, Any]:
    """Within `in_subgraph`: one of the function's arguments, and its result. Pass them to `finish`, in a function that
    is allowed in the graph."""
    arguments = _arguments(device, is_mask)
    # Entering a mode counts as a side effect, although it is undone at once.
    return arguments[0], _disable_side_effect_safety_checks_for_current_subtracer(_call_indexing, function, arguments)


def finish(argument: Scalar, result: Any) -> Traced:
    return argument.recorder.traced(result)


def _replaying(subgraph: Any) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        token = is_replaying.set(True)
        try:
            return subgraph(*inputs)
        except ArgumentError:
            if isinstance(subgraph, torch.fx.GraphModule):  # after a graph break it is the body itself
                torch.fx.Interpreter(subgraph).run(*inputs)  # which adds the user's line to the message
            raise
        finally:
            is_replaying.reset(token)

    return run


def in_subgraph(body: Callable[[], Any]) -> Any:
    return dynamo_bypassing_wrapper(_replaying, body)
