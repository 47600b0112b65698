"""The contract between the framework and an algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeVar, cast

from ...handle.attribute import Attribute
from ...handle.base import Handle, Launch
from ...handle.cuda.handle import CudaHandle
from ...handle.errors import ArgumentError, ArgumentTypeError
from ...handle.launches import Launches
from ...handle.plugins import load_plugins
from ...handle.registry import registry
from ...handle.tensor import Tensor
from ...handle.workspace import WorkspaceBundle
from ..preprocess import Pin, store_together
from .param import Param
from .rules import Layouts
from .takes import Takes

if TYPE_CHECKING:
    from .operator import Operator
    from .selection import Choice

P = TypeVar("P", bound=Param)
AlgorithmClass = TypeVar("AlgorithmClass", bound="type[Algorithm[Any]]")

Tensors = Mapping[str, Tensor]
Binder = Callable[[Tensors, WorkspaceBundle], Launch]
"""Takes the arguments that are present and the algorithm's own bundle, carved, and returns the launch."""


@dataclass(frozen=True)
class Unavailable:
    """A false value that says why."""

    reason: str

    def __bool__(self) -> bool:
        return False


Availability = Literal[True] | Unavailable


@dataclass(frozen=True, eq=False)
class Args(Generic[P]):
    """A valid problem. `config` and `parts` are filled in by the time they are needed."""

    handle: Handle
    operator: "type[Operator[P]]"
    param: P
    layouts: Layouts
    config: Any = None
    parts: "tuple[Choice, ...]" = ()
    """What was chosen for each entry of `get_subopr_list`."""
    pin: Pin | None = None
    """What preprocessed constants fix, if there are any."""

    @cached_property
    def problem(self) -> Any:
        """What `deduce` measured, such as the numbers of heads and tokens. None if it passes nothing on."""
        dtypes = {name: self.layouts[name].dtype for name in self.operator.all_outputs() if name in self.layouts}
        return getattr(self.operator.deduce(self.param, self.layouts, dtypes), "problem", None)

    def knowing(self, problem: object) -> "Args[P]":
        vars(self)["problem"] = problem
        return self

    def configured(self, config: Any, parts: "tuple[Choice, ...]" = ()) -> "Args[P]":
        return replace(self, config=config, parts=parts).knowing(self.problem)

    @property
    def cuda(self) -> CudaHandle:
        """The handle, for an algorithm registered on "cuda"."""
        return cast(CudaHandle, self.handle)

    @property
    def key(self) -> Hashable:
        return self.operator, self.param, tuple(self.layouts.items()), self.pin

    @property
    def constants(self) -> Layouts:
        """The inputs that preprocessed constants stand for, or would."""
        names = self.pin.constants if self.pin else self.operator.constant_inputs(self.param, self.layouts)
        return {name: layout for name, layout in self.layouts.items() if name in names}

    @property
    def written(self) -> tuple[str, ...]:
        """The outputs that are present, and the inputs that are updated in place."""
        outputs = (name for name in self.operator.all_outputs() if name in self.layouts)
        return (*outputs, *self.operator.updated_inputs(self.layouts))

    @property
    def writes_nothing(self) -> bool:
        """Whether an algorithm would have nothing to do. The random state is written for it."""
        return not any(self.layouts[name].size for name in self.written if name != self.operator.state_output)

    def __str__(self) -> str:
        param = ", ".join(f"{name}={value}" for name, value in self.param.changed_fields().items())
        layouts = ", ".join(f"{name}={layout}" for name, layout in self.layouts.items())
        return f"{self.operator.name}({param}) on {self.handle.device}: {layouts}"


@dataclass(frozen=True)
class SubOperator:
    """One call of another operator. Calls that share a `role` share one entry of `sub_policy`; without a role, the
    heuristic always chooses."""

    role: str | None
    args: Args[Any]
    algorithm: str | None = None
    """Set when only this algorithm of the sub-operator will do."""


class Algorithm(ABC, Generic[P]):
    """One way to compute an operator. One instance serves every handle, so it keeps no state."""

    name: ClassVar[str]
    attribute: ClassVar[Attribute] = Attribute.DEFAULT
    takes: ClassVar[Takes] = Takes()
    """The framework declines any other problem, before it asks `is_available`."""
    traceable: ClassVar[bool] = False
    """Whether its methods and its binder may be called with stand-ins for sizes and addresses, so that later calls
    only set numbers. They must then have no side effects, and the launch must be of kernels alone."""
    steps_aside: ClassVar[bool] = False
    """Whether an `exec` with too little workspace for it warns and runs the next that fits, and does not raise. It is
    for an algorithm or a configuration that is put before one for which programs bring less."""
    is_last_resort: ClassVar[bool] = False
    """Whether it is far slower than those before it, so that a large problem that falls to it draws a warning."""
    repacks: ClassVar[bool] = False
    """Whether it has its own `preprocess`. Its binder then reads the tensor PREPROCESSED, if that is present,
    in place of `args.constants`."""

    def is_supported(self, handle: Handle) -> Availability:
        """Whether the device and the installed libraries can run it at all."""
        return True

    def is_available(self, args: Args[P]) -> Availability:
        """Whether it will run this problem and be right."""
        return True

    def goes_after(self, args: Args[P]) -> str | None:
        """The name of an algorithm of lower priority that is faster here. It is asked before `is_available`."""
        return None

    def goes_before(self, args: Args[P]) -> str | None:
        """The name of an algorithm of higher priority that is slower here. It is asked first, of every problem, and
        must be traceable; so must `get_attribute`, which is then asked without a config."""
        return None

    def configs(self, args: Args[P]) -> Sequence[Hashable]:
        """Its variants for this problem, the best guess first."""
        return (None,)

    def get_attribute(self, args: Args[P]) -> Attribute:
        """Its attributes in the configuration `args.config`."""
        return self.attribute

    def get_subopr_list(self, args: Args[P]) -> Sequence[SubOperator] | Unavailable:
        """The calls of other operators that it makes, or why it cannot. It is available only if they all are."""
        return ()

    def get_workspace_bundle(self, args: Args[P]) -> WorkspaceBundle:
        """Its chunks of workspace, without a buffer. The same bundle, carved, goes to the binder."""
        return WorkspaceBundle(None, ())

    def preprocess(self, args: Args[P], constants: Tensors, stream: object) -> Tensor:
        """The constant inputs as new bytes. Their form may depend only on the Param and their own shapes and dtypes."""
        return store_together(args.handle, constants, stream)

    @abstractmethod
    def prepare(self, args: Args[P], config: Any) -> Binder:
        """Do all that depends on layouts alone, such as compiling."""


def register_algorithm(
    operator: "str | type[Operator[Any]]", *, device: str | tuple[str, ...], priority: int = 0
) -> Callable[[AlgorithmClass], AlgorithmClass]:
    """Add an algorithm for "cpu", "cuda" or both. The heuristic prefers a higher priority; built-in ones are 10-100."""
    kinds = (device,) if isinstance(device, str) else tuple(device)
    if not kinds or not {"cpu", "cuda"}.issuperset(kinds):
        raise ArgumentError(f"device is {device!r}; it must be 'cpu', 'cuda' or a tuple of both")

    def register(algorithm: AlgorithmClass) -> AlgorithmClass:
        if not isinstance(getattr(algorithm, "name", None), str):
            raise ArgumentTypeError(f"{algorithm.__name__} needs a `name`")
        if isinstance(operator, str) and not registry.has_operator(operator):
            load_plugins()
        registry.add_algorithm(operator, kinds, algorithm(), priority)
        return algorithm

    return register


def in_sequence(*launches: Launch) -> Launch:
    """One launch that makes these in order."""

    return Launches(launches)
