"""Plan, with every choice made, and Step, with every pointer known."""

from collections.abc import Callable, Container, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...handle.attribute import Attribute
from ...handle.base import Launch
from ...handle.device import CPU
from ...handle.errors import ArgumentError, ArgumentTypeError, WorkspaceError
from ...handle.interop import any_loan, any_torch
from ...handle.layout import TensorLayout
from ...handle.tensor import Tensor
from ...handle.workspace import as_workspace
from ..preprocess import PREPROCESSED, Preprocessed, dense, unfold_preprocessed, without_configs
from .algorithm import Args, Tensors
from .explain import describe
from .groups import unfold_groups
from .policy import Constraints, ExecutionPolicy
from .rules import Layouts
from .selection import Choice, choose, step_aside
from .slow_paths import warn_if_slow


class Step:
    """A plan that is bound to its tensors, from `Plan.bind`. Calling it only launches.

    It keeps the tensors alive, and each call reads their current contents.
    """

    def __init__(self, args: Args[Any], tensors: Tensors, launch: Launch, stream: object, follows_torch: bool) -> None:
        self._handle, self._tensors, self._launch, self._stream = args.handle, tensors, launch, stream
        self._run = runner(args, tensors, launch, follows_torch)
        self._follows_torch, self._holds_loans = follows_torch, any_loan(tensors.values())

    def __call__(self, stream: object = None) -> None:
        """Launch on `stream`; by default on the one given to `bind`, or else as `Handle.stream` says."""
        self._run(stream := self._stream if stream is None else stream)
        if self._holds_loans:
            self._handle._keep_for_launch(self._tensors, stream, self._follows_torch)


def runner(args: Args[Any], tensors: Tensors, launch: Launch, follows_torch: bool) -> Callable[[object], None]:
    """It takes a call's `stream`. On the CPU it first checks the values."""
    run = args.handle._launcher(launch, follows_torch)

    def check_and_run(stream: object) -> None:
        args.operator.check_values(args.param, tensors)
        run(stream)

    return check_and_run if args.handle.device == CPU else run


@dataclass(frozen=True)
class Plan:
    """An algorithm, chosen and compiled for one Param and one set of layouts by `Operator.plan`.

    Attributes:
        algorithm: The algorithm's name.
        workspace_in_bytes: The size of the workspace that `bind` needs.
        attribute: The algorithm's flags.
        config: Its configuration, such as a tile size; None if it has no variants.
    """

    algorithm: str
    workspace_in_bytes: int
    attribute: Attribute
    config: Hashable
    _choice: Choice = field(repr=False)
    _own_tensors: Tensors = field(repr=False, compare=False)
    _asked: tuple[ExecutionPolicy, Constraints] | None = field(default=None, repr=False, compare=False)

    @property
    def layouts(self) -> dict[str, TensorLayout]:
        """The layouts of the arguments that `bind` needs, by name, apart from preprocessed constants."""
        args = self._choice.args
        held = {PREPROCESSED, *args.pin.constants} if args.pin else ()
        return {name: layout for name, layout in args.layouts.items() if name not in held}

    @property
    def policy(self) -> ExecutionPolicy:
        """The `ExecutionPolicy` that pins this algorithm, its configuration and its sub-operators."""
        return describe(self._choice).policy

    @property
    def all_configs(self) -> list[Hashable]:
        """The algorithm's configurations for this problem, any of which an `ExecutionPolicy` can pin."""
        return [None] if self.config is None else list(self._choice.algorithm.configs(self._choice.args))

    def bind(self, /, *positional: object, stream: object = None, **keywords: object) -> Step:
        """Bind the plan to the arguments of `Operator.exec`, and return the `Step` that launches it.

        Each array must have the planned shape, dtype and strides, and at least the planned alignment. `stream` is the
        step's default.

        Raises:
            ArgumentError: A layout differs from the plan's, or something that is written is read-only or overlaps
                another argument.
            ArgumentTypeError: An argument is missing, or is not in the plan.
            WorkspaceError: The workspace is missing, too small or not contiguous.
            DeviceMismatchError: An array is on another device.
        """
        choice, args = self._choice, self._choice.args
        keywords = unfold_groups(args.operator, args.param, keywords)
        given = args.operator.name_arguments(positional, keywords, with_workspace=True)
        workspace, pinned = given.pop("workspace", None), unfold_preprocessed(args.param, given)
        given = {name: x for name, x in given.items() if name in args.layouts or name not in args.operator.hints}
        tensors = args.operator.view_arguments(args.handle, given, stream)
        if pinned is None:
            _check_layouts(tensors, args.layouts)
            tensors = {**tensors, **self._own_tensors}
        else:
            held = {name: dense(layout) for name, layout in args.layouts.items() if name in pinned.constants}
            layouts = {**args.layouts, **held, PREPROCESSED: tensors[PREPROCESSED].layout}
            _check_layouts(tensors, layouts)
            with_pin = args.operator.make_args(args.handle, args.param, layouts, pinned)
            choice = choose(with_pin, self.policy, Constraints())
        if self._asked and choice.steps_aside:
            workspace = room = None if workspace is None else as_workspace(workspace, 0)
            choice = step_aside(choice, *self._asked, room)
        return _bind_step(choice, tensors, workspace, stream)

    def preprocess(self, /, *positional: object, stream: object = None, **keywords: object) -> Preprocessed:
        """Copy the constant inputs, such as weights, into the form that the algorithm reads. It waits for the device.

        It takes the operator's `constant_inputs`, by position or by name, with the planned layouts. Later calls take
        the result in place of those inputs, which may then be freed.

        Raises:
            ArgumentError: The plan has nothing to preprocess or no output elements, or a layout differs from the
                plan's.
            ArgumentTypeError: A constant is missing, or an argument is not a constant.
        """
        args, handle, operator = self._choice.args, self._choice.args.handle, self._choice.args.operator
        if not operator.preprocesses or PREPROCESSED in args.layouts:
            raise ArgumentError(f"this plan of {operator.name} has nothing to preprocess")
        if len(positional) > len(args.constants):
            raise ArgumentTypeError(f"preprocess takes {', '.join(args.constants)}, not {len(positional)} arguments")
        given = dict(zip(args.constants, positional, strict=False))
        for name in given.keys() & keywords.keys():
            raise ArgumentTypeError(f"{name} is given twice, by position and by keyword")
        tensors = operator.view_arguments(handle, operator.name_arguments((), given | keywords), stream)
        for name in tensors.keys() - args.constants.keys():
            raise ArgumentTypeError(f"{name} is not a constant of this plan; those are {', '.join(args.constants)}")
        _check_layouts(tensors, args.constants)
        operator.check_values(args.param, tensors)
        if args.writes_nothing:
            raise ArgumentError("this plan has no output elements; preprocess with one that has")
        with handle.activate():
            data = self._choice.algorithm.preprocess(args, tensors, handle.launch_stream(stream, tensors.values()))
        handle.synchronize()
        held = {name: dense(layout) for name, layout in args.constants.items()}
        return Preprocessed(without_configs(self.policy), args.param, held, data)


def _check_layouts(tensors: Tensors, layouts: Layouts) -> None:
    for name in tensors.keys() ^ layouts.keys():
        state = "absent from the plan" if name in tensors else f"missing; the plan has {layouts[name]}"
        raise ArgumentTypeError(f"{name} is {state}")
    for name, planned in layouts.items():
        have = tensors[name].layout
        same_view = (have.shape, have.dtype, have.strides) == (planned.shape, planned.dtype, planned.strides)
        if not same_view or have.alignment < planned.alignment:
            raise ArgumentError(f"{name} is {have}; the plan was made for {planned}")


def make_plan(choice: Choice, own_tensors: Tensors, policy: ExecutionPolicy, constraints: Constraints) -> Plan:
    warn_if_slow(choice, policy, constraints)
    _ = choice.bind  # compiles now, so that binding with enough workspace never does
    name, config = choice.algorithm.name, choice.args.config
    return Plan(name, choice.workspace_in_bytes, choice.attribute, config, choice, own_tensors, (policy, constraints))


def _bind_step(choice: Choice, tensors: Tensors, workspace: object, stream: object) -> Step:
    scratch = None if workspace is None else as_workspace(workspace, choice.workspace_in_bytes)
    launch, kept = bind_checked(choice, tensors, scratch), {**tensors, "workspace": scratch} if scratch else tensors
    return Step(choice.args, kept, launch, stream, any_torch(kept.values()))


def bind_checked(choice: Choice, tensors: Tensors, workspace: Tensor | None, fresh: Container[str] = ()) -> Launch:
    """Check what layouts cannot show, the workspace and the addresses, and bind. What is `fresh` overlaps nothing."""
    args, needed = choice.args, choice.workspace_in_bytes
    if workspace is not None:
        args.handle.require_local("workspace", as_workspace(workspace, needed))
    elif needed:
        raise WorkspaceError(f"workspace is missing; {choice.algorithm.name} needs {needed} bytes")
    given = {**tensors, "workspace": workspace} if workspace and needed else tensors
    given = {name: tensor for name, tensor in given.items() if name not in fresh}
    same = [other for name, other in args.operator.in_place if _is_same_view(given.get(name), given.get(other))]
    apart = {name: tensor for name, tensor in given.items() if name not in same}
    _check_written(apart, (*args.written, "workspace"), args.operator.may_share_memory(args.layouts))
    bind = choice.bind
    with args.handle.activate():
        return bind(tensors, workspace if needed else None)


def _is_same_view(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None:
        return False
    return (a.ptr, a.shape, a.strides, a.dtype.itemsize) == (b.ptr, b.shape, b.strides, b.dtype.itemsize)


def _check_written(tensors: Mapping[str, Tensor], written: tuple[str, ...], sharing: tuple[str, ...]) -> None:
    for name in written:
        if tensor := tensors.get(name):
            if tensor.readonly:
                raise ArgumentError(f"{name} is read-only, or of a library whose arrays never change; it is written")
            for other_name, other in tensors.items():
                if other_name != name and not (name in sharing and other_name in sharing) and tensor.overlaps(other):
                    raise ArgumentError(f"{name} overlaps {other_name}; what is written must overlap nothing")
