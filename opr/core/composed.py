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
    """Records the operator calls of a `ComposedAlgorithm`, on placeholder tensors.

    A placeholder has a layout and no memory, and can be sliced, permuted and reshaped like any Tensor. Its `owner`
    identifies the argument or scratch tensor that it views, and its `ptr` is the byte offset within that.

    Attributes:
        arguments: A placeholder for each argument that is present, by name.
        chunks: The layouts of the scratch tensors so far.
        calls: The calls recorded so far.
    """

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
        """Reserve a contiguous, uninitialised tensor in the workspace, and return its placeholder."""
        layout = TensorLayout(shape, dtype)
        self.chunks.append(layout)
        return Tensor(0, layout, self._handle.device, len(self.chunks) - 1)

    def slices(self, length: int, step: int) -> Iterator[slice]:
        """Yield the slices that cover `range(length)`, `step` at a time, for a loop that records calls.

        It ends the recipe early, and makes the algorithm unavailable, if the first pass shows that there will be over
        100,000 calls. So it does if there are several passes and `length` is over 2^28, or the arguments over 256 GiB.
        """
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
        """Like `slices`, over a batch. A fault in one of the loop's calls names its sequence's index in the whole."""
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
        """Record a call of another operator, with the arguments that its `exec` would take, less the workspace.

        Args:
            role: The call's name in `AlgorithmInfo.parts`. Calls with the same role share one entry of
                `ExecutionPolicy.sub_policy`. With None, the call has no entry there.
            operator: The operator's class.
            param: Its Param; by default one with default fields.
            algorithm: The name of the only algorithm that will do, if there is one.
            **tensors: Placeholders, or views of them. An argument that is None or left out is absent.
        """
        _limit_calls(len(self.calls) + 1)
        views = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        layouts = dict.fromkeys(operator.outputs) | {name: tensor.layout for name, tensor in views.items()}
        args = operator.make_args(
            self._handle, param or operator.Param(), layouts, self._pin if PREPROCESSED in views else None
        )
        self.calls.append(_Call(SubOperator(role, args, algorithm), views, self._first_sequence))

    def run_now(self, tensors: Tensors, stream: object) -> list[Tensor]:
        """Run the recorded calls on real `tensors` now, as in `Algorithm.preprocess`.

        Returns:
            The scratch tensors, which are newly allocated, in the order of their `scratch` calls.
        """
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
    """The base of algorithms that only call other operators. A subclass sets `name` and writes `compose`.

    Its availability, workspace and launches follow from the recorded calls, which run in order and share one chunk of
    workspace. It keeps `REPRODUCIBLE` or `EXACT` only if all of them have it, and gains their other attributes.
    """

    attribute = Attribute.REPRODUCIBLE

    @abstractmethod
    def compose(self, args: Args[P], recipe: Recipe) -> None:
        """Record the computation with `recipe.call`, on `recipe.arguments` and tensors from `recipe.scratch`."""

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
