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
"""The type variable for an operator's `Param` class, as in `Algorithm[P]` and `Args[P]`."""
AlgorithmClass = TypeVar("AlgorithmClass", bound="type[Algorithm[Any]]")

Tensors = Mapping[str, Tensor]
"""The arguments of a call that are present, as Tensors, by name."""
Binder = Callable[[Tensors, WorkspaceBundle], Launch]
"""What `Algorithm.prepare` returns: a function `(tensors, bundle)` that returns the `Launch`.

`tensors` has the arguments that are present, by name. `bundle` has the chunks of `get_workspace_bundle`, placed in the
caller's workspace. It should only pack arguments, and leave all work on the device to the launch.
"""


@dataclass(frozen=True)
class Unavailable:
    """An algorithm's refusal, with the reason. It is false in a condition, so checks can be chained with `and`.

    Attributes:
        reason: What `explain` and `NoAlgorithmError` show, such as "it copies contiguous tensors only".
    """

    reason: str

    def __bool__(self) -> bool:
        return False


Availability = Literal[True] | Unavailable
"""`True`, or an `Unavailable` that says why not."""


@dataclass(frozen=True, eq=False)
class Args(Generic[P]):
    """A validated problem, as an algorithm's methods receive it. It has layouts, and no memory.

    Attributes:
        handle: The handle that it runs on.
        operator: The operator's class.
        param: The operator's settings.
        layouts: The inputs and outputs that are present, by name.
        config: The entry of `Algorithm.configs` under consideration. It is set for `get_attribute`, `get_subopr_list`
            and the methods that follow them.
        parts: What was chosen for each entry of `get_subopr_list`, set for `get_workspace_bundle` and `prepare`. Each
            has `workspace_in_bytes`, and `bind(tensors, workspace)`, which returns its `Launch`.
        pin: With preprocessed constants, the `policy` that they pin and the names of the `constants`; else None.
    """

    handle: Handle
    operator: "type[Operator[P]]"
    param: P
    layouts: Layouts
    config: Any = None
    parts: "tuple[Choice, ...]" = ()
    pin: Pin | None = None

    @cached_property
    def problem(self) -> Any:
        """The description, such as the sizes, that the operator's `deduce` put in a `Deduction`; else None."""
        dtypes = {name: self.layouts[name].dtype for name in self.operator.all_outputs() if name in self.layouts}
        return getattr(self.operator.deduce(self.param, self.layouts, dtypes), "problem", None)

    def knowing(self, problem: object) -> "Args[P]":
        """Set `problem`, so that `deduce` need not run again for it, and return this same object."""
        vars(self)["problem"] = problem
        return self

    def configured(self, config: Any, parts: "tuple[Choice, ...]" = ()) -> "Args[P]":
        """Return a copy with this `config` and these `parts`."""
        return replace(self, config=config, parts=parts).knowing(self.problem)

    @property
    def cuda(self) -> CudaHandle:
        """The handle, typed as a `CudaHandle`, for an algorithm that is registered for "cuda"."""
        return cast(CudaHandle, self.handle)

    @property
    def key(self) -> Hashable:
        """A cache key for the problem: the operator, the Param, the layouts and the pin. It omits the config."""
        return self.operator, self.param, tuple(self.layouts.items()), self.pin

    @property
    def constants(self) -> Layouts:
        """The layouts of the inputs that preprocessed constants replace, or would replace."""
        names = self.pin.constants if self.pin else self.operator.constant_inputs(self.param, self.layouts)
        return {name: layout for name, layout in self.layouts.items() if name in names}

    @property
    def written(self) -> tuple[str, ...]:
        """The names of the outputs that are present, and of the inputs that are updated in place."""
        outputs = (name for name in self.operator.all_outputs() if name in self.layouts)
        return (*outputs, *self.operator.updated_inputs(self.layouts))

    @property
    def writes_nothing(self) -> bool:
        """Whether all that is written, but for the random state, is empty. No algorithm runs for such a problem."""
        return not any(self.layouts[name].size for name in self.written if name != self.operator.state_output)

    def __str__(self) -> str:
        param = ", ".join(f"{name}={value}" for name, value in self.param.changed_fields().items())
        layouts = ", ".join(f"{name}={layout}" for name, layout in self.layouts.items())
        return f"{self.operator.name}({param}) on {self.handle.device}: {layouts}"


@dataclass(frozen=True)
class SubOperator:
    """A call that an algorithm makes to another operator, as listed by `Algorithm.get_subopr_list`.

    Attributes:
        role: The call's name in `AlgorithmInfo.parts`. Calls with the same role share one entry of
            `ExecutionPolicy.sub_policy`. With None, the call has no entry there.
        args: The call's problem, from that operator's `make_args`.
        algorithm: The name of the only algorithm that will do, if there is one.
    """

    role: str | None
    args: Args[Any]
    algorithm: str | None = None


class Algorithm(ABC, Generic[P]):
    """One implementation of an operator. Subclass it, set `name`, write `prepare`, and use `register_algorithm`.

    For each problem, selection checks `is_supported`, `takes` and `is_available`. Then, for each of the `configs` until
    one fits, it asks `get_subopr_list`, `get_attribute` and `get_workspace_bundle`. Only the chosen one is prepared.
    One instance serves every handle, so it must keep no state.

    Attributes:
        name: Its name, unique among the operator's algorithms for a kind of device.
        attribute: Its `Attribute` flags.
        takes: The optional arguments, Param fields and dtypes that it handles. Any other problem is declined for it.
        traceable: Whether its methods and its binder may be called with symbolic sizes, scales and addresses. Such a
            trace is replayed for later calls, which is much faster than selecting and binding again. They must then
            have no side effects, and the launch must be made of `Kernel.bind` and `in_sequence` alone.
        steps_aside: Whether an `exec` or a `bind` with too little workspace for it warns and runs the next algorithm
            that fits, instead of raising. Set it when it is preferred to one for which callers already bring less.
        is_last_resort: Whether it is far slower than those before it. A large problem that falls to it gives a warning.
        repacks: Whether it overrides `preprocess`. When the tensor `oprkit.extend.PREPROCESSED` is present, its binder
            must then read that in place of the inputs in `args.constants`.
    """

    name: ClassVar[str]
    attribute: ClassVar[Attribute] = Attribute.DEFAULT
    takes: ClassVar[Takes] = Takes()
    traceable: ClassVar[bool] = False
    steps_aside: ClassVar[bool] = False
    is_last_resort: ClassVar[bool] = False
    repacks: ClassVar[bool] = False

    def is_supported(self, handle: Handle) -> Availability:
        """Return True if the device and the installed libraries can run it at all, and otherwise `Unavailable`."""
        return True

    def is_available(self, args: Args[P]) -> Availability:
        """Return True if it can run this problem correctly, and otherwise `Unavailable`.

        The problem is valid, is within `takes`, and has something to write.
        """
        return True

    def goes_after(self, args: Args[P]) -> str | None:
        """Name an algorithm of lower priority that is faster on this problem, to be ranked behind it; or return None.

        It is asked after `takes` is checked, and before `is_available`.
        """
        return None

    def goes_before(self, args: Args[P]) -> str | None:
        """Name an algorithm of higher priority that is slower on this problem, to be ranked ahead of it; or None.

        It is asked before any other check, and with symbolic sizes even if the algorithm is not `traceable`. If it
        gives a name, `get_attribute` is asked in the same way, without a config.
        """
        return None

    def configs(self, args: Args[P]) -> Sequence[Hashable]:
        """Return its variants for this problem, such as tile sizes, the best guess first.

        Each is hashable and has a distinct `str`, by which policies and tuned results name it. The heuristic takes the
        first that meets the workspace limit and the attributes, and tuning times them all.
        """
        return (None,)

    def get_attribute(self, args: Args[P]) -> Attribute:
        """Return its flags in the configuration `args.config`; by default `attribute`."""
        return self.attribute

    def get_subopr_list(self, args: Args[P]) -> Sequence[SubOperator] | Unavailable:
        """Return the calls that it makes to other operators, or `Unavailable`.

        It is available only if they all are. The algorithms chosen for them come back in `args.parts`.
        """
        return ()

    def get_workspace_bundle(self, args: Args[P]) -> WorkspaceBundle:
        """Return the scratch memory that it needs, that of `args.parts` included, as `WorkspaceBundle(None, sizes)`.

        The binder gets the same chunks in the caller's workspace, uninitialised.
        """
        return WorkspaceBundle(None, ())

    def preprocess(self, args: Args[P], constants: Tensors, stream: object) -> Tensor:
        """Repack the constant inputs, on `stream`, into a new uint8 tensor. If you override it, set `repacks`.

        The format may depend only on the Param and on the constants' shapes and dtypes. By default they are stored as
        contiguous copies, which the binder gets under their own names.
        """
        return store_together(args.handle, constants, stream)

    @abstractmethod
    def prepare(self, args: Args[P], config: Any) -> Binder:
        """Do the work that depends on layouts alone, such as compiling, and return the `Binder`.

        The binder is called for each new set of addresses, and the launch that it returns for each run.

        Args:
            args: A problem for which the algorithm is available.
            config: The chosen entry of `configs`; the same as `args.config`.
        """


def register_algorithm(
    operator: "str | type[Operator[Any]]", *, device: str | tuple[str, ...], priority: int = 0
) -> Callable[[AlgorithmClass], AlgorithmClass]:
    """Return a class decorator that adds an `Algorithm` to an operator.

    Args:
        operator: The operator's class or name.
        device: "cpu", "cuda", or a tuple of both.
        priority: The heuristic prefers a higher one. Those of the built-in algorithms are from 10 to 100.

    Raises:
        ArgumentError: `device` is invalid, or the operator has an algorithm of that name for it already.
        ArgumentTypeError: The class has no `name`.
        UnknownNameError: The operator is not registered.
    """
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
    """Combine launches into one that makes them in order, on the same stream."""

    return Launches(launches)
