"""Algorithms that only call other operators. One recipe gives their parts, their workspace and their launches."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...handle.attribute import Attribute
from ...handle.base import Launch
from ...handle.cuda.launch import count_sequences_from
from ...handle.dtype import DType
from ...handle.errors import NoAlgorithmError
from ...handle.layout import Shape, TensorLayout, ceil_div
from ...handle.tensor import Tensor
from ...handle.workspace import WorkspaceBundle
from ..preprocess import PREPROCESSED, Pin, run_unconstrained
from .algorithm import Algorithm, Args, Binder, P, SubOperator, Tensors, Unavailable, in_sequence
from .memos import memos_of
from .operator import Operator
from .param import Param
from .policy import ExecutionPolicy
from .selection import BindAll

# Planning takes time for each call, and a query on layouts may describe any size at all.
MAX_CALLS = 100_000
MAX_CHUNKED_LENGTH = 1 << 28
MAX_CHUNKED_BYTES = 256 << 30


class _TooLargeError(NoAlgorithmError):
    """Ends a recipe, whose algorithm is then unavailable."""


def _limit_calls(count: int) -> None:
    if count > MAX_CALLS:
        raise _TooLargeError(f"it would make over {MAX_CALLS:,} calls of other operators, which is the limit")


@dataclass(frozen=True)
class _Call:
    sub: SubOperator
    views: Tensors
    first_sequence: int


class Recipe:
    """Records calls on placeholder tensors. A placeholder's `owner` says which argument or chunk it views, and its
    `ptr` is the offset within that, so it can be sliced and reshaped like any Tensor."""

    def __init__(self, args: Args[Any]) -> None:
        self._handle = args.handle
        # A part that gets the preprocessed constants is pinned through `sub_policy`.
        self._pin = args.pin and Pin(ExecutionPolicy(), args.pin.constants)
        self.arguments = {name: Tensor(0, layout, args.handle.device, name) for name, layout in args.layouts.items()}
        self.chunks: list[TensorLayout] = []
        self.calls: list[_Call] = []
        self._passes = 1  # through the innermost loop over `slices`, in all
        self._first_sequence = 0

    def scratch(self, shape: Shape, dtype: DType) -> Tensor:
        """A new, uninitialised chunk of the workspace."""
        layout = TensorLayout(shape, dtype)
        self.chunks.append(layout)
        return Tensor(0, layout, self._handle.device, len(self.chunks) - 1)

    def slices(self, length: int, step: int) -> Iterator[slice]:
        """For a loop over chunks. If the calls of the first show that there will be too many, it ends the recipe."""
        if length > max(step, MAX_CHUNKED_LENGTH):
            raise _TooLargeError(f"an axis has length {length:,}; it works in chunks on at most {MAX_CHUNKED_LENGTH:,}")
        size = sum(tensor.layout.nbytes for tensor in self.arguments.values())
        if length > step and size > MAX_CHUNKED_BYTES:
            limit = f"{MAX_CHUNKED_BYTES >> 30} GiB"
            raise _TooLargeError(f"the arguments have {size >> 30:,} GiB; it works in chunks on at most {limit}")
        before, enclosing = len(self.calls), self._passes
        self._passes *= ceil_div(length, step)
        for first in range(0, length, step):
            yield slice(first, min(first + step, length))
            if first == 0:
                _limit_calls((len(self.calls) - before) * self._passes)
        self._passes = enclosing

    def sequences(self, batch: int, step: int) -> Iterator[slice]:
        """`slices` of a batch. The faults of the calls in the loop name a sequence by its place in the whole."""
        for items in self.slices(batch, step):
            self._first_sequence = items.start
            yield items
        self._first_sequence = 0

    def call(
        self,
        role: str | None,
        operator: type[Operator[Any]],
        param: Param | None = None,
        algorithm: str | None = None,
        /,
        **tensors: Tensor | None,
    ) -> None:
        """Call `operator` as `exec` would, on the given algorithm or else the heuristic's."""
        _limit_calls(len(self.calls) + 1)
        views = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        layouts = dict.fromkeys(operator.outputs) | {name: tensor.layout for name, tensor in views.items()}
        args = operator.make_args(
            self._handle, param or operator.Param(), layouts, self._pin if PREPROCESSED in views else None
        )
        self.calls.append(_Call(SubOperator(role, args, algorithm), views, self._first_sequence))

    def run_now(self, tensors: Tensors, stream: object) -> list[Tensor]:
        """Run the calls on `tensors`, with memory of their own for the chunks, which are returned."""
        chunks = [self._handle.allocate(layout, stream, ()) for layout in self.chunks]
        for call in self.calls:
            views = {name: _place(view, tensors, [chunk.ptr for chunk in chunks]) for name, view in call.views.items()}
            operator = self._handle.create_operator(call.sub.args.operator, call.sub.args.param)
            operator.execution_policy = call.sub.algorithm
            run_unconstrained(operator, views, stream)
        return chunks


def _place(view: Tensor, tensors: Tensors, chunks: list[int]) -> Tensor:
    base = chunks[view.owner] if isinstance(view.owner, int) else tensors[str(view.owner)].ptr
    return Tensor(base + view.ptr, view.layout, view.device)


class ComposedAlgorithm(Algorithm[P]):
    """A subclass writes `compose`. Its parts run one after another, so they share one chunk of workspace."""

    attribute = Attribute.REPRODUCIBLE

    @abstractmethod
    def compose(self, args: Args[P], recipe: Recipe) -> None: ...

    def get_subopr_list(self, args: Args[P]) -> list[SubOperator] | Unavailable:
        try:
            return [call.sub for call in self._recipe(args).calls]
        except _TooLargeError as error:
            return Unavailable(str(error))

    def get_workspace_bundle(self, args: Args[P]) -> WorkspaceBundle:
        for_parts = max((part.workspace_in_bytes for part in args.parts), default=0)
        return WorkspaceBundle(None, [*(chunk.nbytes for chunk in self._recipe(args).chunks), for_parts])

    def prepare(self, args: Args[P], config: Any) -> Binder:
        steps = [(part.bind, call) for part, call in zip(args.parts, self._recipe(args).calls, strict=True)]

        def bind(tensors: Tensors, bundle: WorkspaceBundle) -> Launch:
            chunks = [bundle.get(index) for index in range(bundle.nr_workspace())]
            for_parts = bundle.get_workspace(-1) if bundle.get_size(-1) else None

            def bind_call(part: BindAll, call: _Call) -> Launch:
                launch = part({name: _place(view, tensors, chunks) for name, view in call.views.items()}, for_parts)
                return count_sequences_from(launch, call.first_sequence)

            return in_sequence(*(bind_call(*step) for step in steps))

        return bind

    def _recipe(self, args: Args[P]) -> Recipe:
        def record() -> Recipe:
            recipe = Recipe(args)
            self.compose(args, recipe)
            return recipe

        return memos_of(args.handle).problems.get((self, args.key, args.config), record)
