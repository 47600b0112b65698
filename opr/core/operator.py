"""Operator: the calls that every operator offers, written once."""

import dataclasses
from abc import ABC, abstractmethod
from collections import namedtuple
from collections.abc import Callable, Collection, Iterable, Mapping
from enum import Enum
from functools import cache, partial
from typing import Any, ClassVar, Generic, TypeVar, cast

from ...handle.attribute import Attribute
from ...handle.base import Handle
from ...handle.dtype import DType
from ...handle.errors import ArgumentError, ArgumentTypeError, OprkitError, UnknownNameError, unknown_name
from ...handle.layout import TensorLayout
from ...handle.registry import is_built_in, registry
from ...handle.tensor import Tensor
from ..preprocess import PREPROCESSED, Pin, Preprocessed, unfold_preprocessed
from . import param as param_module
from .algorithm import Args, P, Tensors
from .call import WHOLE_PARAM, allocate_tensors, site_of
from .dispatch import dispatcher_of
from .explain import AlgorithmInfo, Explanation, describe, explain, with_tuning
from .groups import fold_outputs, name_members, unfold_groups
from .memos import memos_of
from .param import field_values
from .plan import Plan, make_plan
from .policy import ExecutionPolicy, as_policy, constraints_for
from .rules import Layouts, refuse_zero_points, require
from .selection import UNPINNED, BindAll, choose
from .tuning.lookup import Selection, select, tune
from .tuning.results import Tuning

OperatorClass = TypeVar("OperatorClass", bound="type[Operator[Any]]")
Deduced = dict[str, TensorLayout | None]


class Deduction(Deduced):
    """The outputs' layouts, and what `deduce` learnt on the way. Algorithms find that in `args.problem`."""

    def __init__(self, problem: Any, /, **outputs: TensorLayout | None) -> None:
        super().__init__(outputs)
        self.problem = problem


class Operator(ABC, Generic[P]):
    """A subclass names its arguments and its Param, and writes `deduce`.

    Arguments go by keyword, or by position: the inputs, the outputs, and for `exec` the workspace. Queries take
    layouts or tensors. An output may also be left out, to be deduced; be a dtype; or be None, if it is unwanted.
    """

    name: ClassVar[str]
    aliases: ClassVar[tuple[str, ...]] = ()
    Param: ClassVar[type[Any]] = param_module.Param
    inputs: ClassVar[tuple[str, ...]]
    keyword_inputs: ClassVar[tuple[str, ...]] = ()
    """Optional inputs that have no position."""
    outputs: ClassVar[tuple[str, ...]]
    keyword_outputs: ClassVar[tuple[str, ...]] = ()
    """Outputs that have no position, and are produced only when a call names them."""
    groups: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """Keywords that take a mapping, each with the keyword inputs or outputs that the `member_names` stand for."""
    hints: ClassVar[tuple[str, ...]] = ()
    """Keyword inputs that only save time. Tuning does without them, as they might not suit inputs that it makes up."""
    optional: ClassVar[tuple[str, ...]] = ()
    """The inputs that may be absent and the outputs that may be unwanted."""
    incidental_outputs: ClassVar[tuple[str, ...]] = ()
    """Optional outputs that cost so little that a tuned result serves with or without them."""
    reserves: ClassVar[tuple[str, ...]] = ()
    """The arguments that are reserve spaces."""
    state_output: ClassVar[str] = ""
    """The reserve space that records the random state, if the operator has dropout."""
    forward: ClassVar["type[Operator[Any]] | None"] = None
    """The operator whose gradients this one computes."""
    in_place: ClassVar[tuple[tuple[str, str], ...]] = ()
    """Pairs of an output and an input that may be the very same view."""
    preprocesses: ClassVar[bool] = False
    """Whether calls take what `plan.preprocess` made, after the outputs, in place of the `constant_inputs`."""
    fixed_axes: ClassVar[Mapping[str, tuple[int, ...]]] = {}
    """By input, the axes that a model fixes, such as heads. Along the others, near lengths share a tuned result."""
    later_dtypes: ClassVar[tuple[tuple[str, str], ...]] = ()
    """Pairs of an input and a dtype that it could not have in oprkit 0.1.0. To take one, `Takes` names the dtype."""
    has_zero_points: ClassVar[bool] = False
    """Whether `deduce` allows for Quantized8Asymm and for zero points other than 0. If not, both are refused."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.name = cls.__dict__.get("name", cls.__name__)

    def __init__(self, handle: Handle, param: object = None, /, **fields: object) -> None:
        self.handle, self._dispatcher, self._policy = handle, dispatcher_of(handle), UNPINNED
        self._own_tensors: dict[str, Tensor] = {}  # state that every launch gets beside its arguments
        self._state = partial(_constant, self._own_tensors)
        self.param = cast(P, self.Param(**fields) if param is None else param)
        if param is not None and fields:
            self.param = dataclasses.replace(self.param, **fields)

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name not in ("_dispatcher", "_sites", "_state")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(
            state, _dispatcher=dispatcher_of(state["handle"]), _state=partial(_constant, state["_own_tensors"])
        )
        self._settle(self._param, self._policy)

    def __repr__(self) -> str:
        fields = "".join(f", {name}={value!r}" for name, value in self.param.changed_fields().items())
        return f"{self.name}({self.handle.device}{fields})"

    @classmethod
    @abstractmethod
    def deduce(cls, param: P, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduced:
        """Check the inputs, and give each output's layout, or None for one that this Param does not produce.

        `layouts` also holds those outputs that the caller gave in full. Return a Deduction to pass the problem on.
        """

    @classmethod
    def simplify(cls, param: P, layouts: Layouts) -> P:
        """For a valid problem, a Param that means the same and runs faster. Algorithms get that, and no `hints`."""
        return param

    @classmethod
    def all_outputs(cls) -> tuple[str, ...]:
        return cls.outputs + cls.keyword_outputs if cls.keyword_outputs else cls.outputs

    @classmethod
    def member_names(cls, param: P) -> tuple[str, ...]:
        """The keys of the `groups`, in the order of their arguments."""
        return ()

    @classmethod
    def later_forms(cls, args: Args[P]) -> tuple[str, ...]:
        """Names for the forms of this problem's inputs that oprkit 0.1.0 lacked. To take one, `Takes` names it."""
        return ()

    @classmethod
    def updated_inputs(cls, layouts: Layouts) -> tuple[str, ...]:
        """The inputs that this problem writes in place."""
        return ()

    @classmethod
    def views(cls, layouts: Layouts) -> Mapping[str, str]:
        """Inputs that look like views of others, by the names of those. Made-up inputs are such views, and copies of
        ones that start at the same address stay so."""
        return {}

    @classmethod
    def may_share_memory(cls, layouts: Layouts) -> tuple[str, ...]:
        """Written arguments that may overlap one another."""
        return ()

    @classmethod
    def constant_inputs(cls, param: P, layouts: Layouts) -> tuple[str, ...]:
        """The inputs that `plan.preprocess` takes."""
        return ()

    @classmethod
    def check_values(cls, param: P, tensors: Tensors) -> None:
        """On the CPU, raise for bad values, such as lengths, before anything is written."""

    @classmethod
    def steps_allowed(cls, param: P, layouts: Layouts) -> int:
        """How far an algorithm that is not EXACT may leave a quantised byte from `naive`'s."""
        return 1

    @classmethod
    def sample_values(cls, param: P, layouts: Layouts) -> Mapping[str, Any]:
        """For tuning on layouts alone, the inputs that random floats or zero integers do not suit, such as lengths.
        Each is an array that broadcasts, or a function of standard normal values."""
        return {}

    @classmethod
    def with_prologue(cls, args: Args[P], bind: BindAll) -> BindAll:
        """Add what must run before any algorithm."""
        return bind

    def _adopt(self, param: P) -> None:
        """Make the state that a newly assigned Param needs, since `exec` may not allocate."""

    @property
    def param(self) -> P:
        return self._param

    @param.setter
    def param(self, param: P) -> None:
        if type(param) is not self.Param:
            raise ArgumentTypeError(f"param is {param!r}; it must be a {self.name}.Param")
        self._adopt(param)
        self._settle(param, self._policy)

    @property
    def execution_policy(self) -> ExecutionPolicy:
        return self._policy

    @execution_policy.setter
    def execution_policy(self, policy: ExecutionPolicy | str | None) -> None:
        policy, kind = as_policy(policy), self.handle.device.kind
        names = [algorithm.name for algorithm in registry.algorithms(type(self), kind)]
        if policy.algo is not None and policy.algo not in names:
            raise UnknownNameError(unknown_name(f"{kind} algorithm of {self.name}", policy.algo, names))
        self._settle(self._param, policy)

    def deduce_layout(self, /, *positional: object, **keywords: object) -> Deduced:
        """The layouts of the inputs given and of every output. Preprocessed constants are handed back as they are."""
        given = self._named(positional, keywords)
        ready = given.get(PREPROCESSED)
        unfold_preprocessed(self.param, given)
        layouts = self._complete(self.param, self._layouts(given))
        if isinstance(ready, Preprocessed):
            kept = {name: layout for name, layout in layouts.items() if name not in ready.layouts}
            return cast(Deduced, kept | {PREPROCESSED: ready})
        return dict(layouts)

    def get_workspace_in_bytes(self, /, *positional: object, **keywords: object) -> int:
        return self._select_for_query(positional, keywords).choice.workspace_in_bytes

    def get_reservespace(self, /, *positional: object, **keywords: object) -> dict[str, int]:
        """The bytes of each output that carries state to the backward pass."""
        given = self._named(positional, keywords)
        written = [name for name in self.reserves if name in self.outputs]
        layouts = self.deduce_layout(**{name: value for name, value in given.items() if name not in written})
        return {name: cast(TensorLayout, layouts[name]).nbytes for name in written}

    def get_all_algorithms_info(self, /, *positional: object, **keywords: object) -> list[AlgorithmInfo]:
        """The available algorithms, the most preferred first."""
        findings = explain(self._query(positional, keywords), UNPINNED, constraints_for(self.handle))
        return [finding.info for finding in findings if finding.info]

    def get_algorithm_info_heuristic(
        self,
        /,
        *positional: object,
        workspace_limit_in_bytes: int | None = None,
        positive_attr: Attribute | None = None,
        negative_attr: Attribute | None = None,
        **keywords: object,
    ) -> AlgorithmInfo:
        """The most preferred algorithm within the limit that has every positive attribute and no negative one."""
        constraints = constraints_for(self.handle, workspace_limit_in_bytes, positive_attr, negative_attr)
        return describe(choose(self._query(positional, keywords), UNPINNED, constraints))

    def explain(self, /, *positional: object, **keywords: object) -> Explanation:
        """Every algorithm: chosen, available, or why not."""
        explanation = explain(self._query(positional, keywords), self._policy, constraints_for(self.handle))
        if explanation.chosen and (selection := self._select_for_query(positional, keywords)).trials:
            return with_tuning(explanation, selection)
        return explanation

    def tune(
        self,
        /,
        *positional: object,
        workspace_limit_in_bytes: int | None = None,
        positive_attr: Attribute | None = None,
        negative_attr: Attribute | None = None,
        algorithms: Collection[str] | None = None,
        remember: bool = True,
        **keywords: object,
    ) -> Tuning:
        """Time the algorithms, their configurations and their sub-operators, on scratch copies of what is written.
        With `remember` the result is stored, and serves later calls under the same limit and attributes."""
        constraints = constraints_for(self.handle, workspace_limit_in_bytes, positive_attr, negative_attr)
        names = [algorithms] if isinstance(algorithms, str) else algorithms
        return tune(self._query(positional, keywords), constraints, self._arrays(positional, keywords), names, remember)

    def plan(self, /, *positional: object, **keywords: object) -> Plan:
        """Make every choice and compile every kernel."""
        choice = self._select_for_query(positional, keywords).choice
        return make_plan(choice, self._own_tensors, self._policy, constraints_for(self.handle))

    def exec(self, /, *positional: object, stream: object = None, **keywords: object) -> None:
        """Compute into the caller's outputs. It allocates no device memory and never waits for the device,
        unless it is a problem's first call and the handle's strategy is PROFILE."""
        if keywords and not self._groups.isdisjoint(keywords):
            self._with_groups(Operator.exec, positional, stream, keywords)
        else:
            values = (*positional, *keywords.values())
            self._dispatcher.call(self._sites[0], self._settings, (*keywords,), values, stream)

    def __call__(self, /, *positional: object, stream: object = None, **keywords: object) -> Any:
        """Like `exec`, but allocate the outputs and workspace not given. Returns a named tuple of the outputs.
        A keyword output, or a group of them, is an attribute of that and none of its items."""
        if keywords and not self._groups.isdisjoint(keywords):
            return self._with_groups(Operator.__call__, positional, stream, keywords)
        values = (*positional, *keywords.values())
        outputs = self._dispatcher.call(self._sites[1], self._settings, (*keywords,), values, stream)
        for name, given in (*zip(self.outputs, positional[len(self.inputs) :], strict=False), *keywords.items()):
            if given is not None and name in self._written and not _is_description(given):
                outputs |= self.view_arguments(self.handle, {name: given}, stream)
        result = _result_type(type(self))._make(map(outputs.get, self.outputs))
        if self.keyword_outputs and not outputs.keys().isdisjoint(self.keyword_outputs):
            vars(result).update(fold_outputs(type(self), self._param, outputs))
        return result

    def _with_groups(
        self, call: Callable[..., Any], positional: tuple[object, ...], stream: object, keywords: Mapping[str, object]
    ) -> Any:
        unfolded = unfold_groups(type(self), self._param, keywords)
        try:
            return call(self, *positional, stream=stream, **unfolded)
        except OprkitError as error:
            name_members(error, type(self), self._param)
            raise

    def _settle(self, param: P, policy: ExecutionPolicy) -> None:
        """Ready what the calls of this Param and policy have in common. There is a site for `exec`, and one for the
        short call."""
        # A plugin's Param may change its own fields when it is made, so it is not taken apart.
        fields = field_values(param) if is_built_in(param) else {WHOLE_PARAM: param}
        state = self._state if self._own_tensors else None
        sites = [
            site_of(type(self), (*fields,), each, Attribute.DEFAULT, (), state, policy)
            for each in (None, allocate_tensors)
        ]
        settings = tuple(x.name if isinstance(x, Enum) else x for x in fields.values())  # a name is quicker to hash
        self._param, self._policy, self._sites, self._settings = param, policy, sites, settings
        self._groups, self._written = frozenset(self.groups), frozenset(self.all_outputs())

    def _named(self, positional: tuple[object, ...], keywords: Mapping[str, object]) -> dict[str, object]:
        return self.name_arguments(positional, unfold_groups(type(self), self._param, keywords))

    @classmethod
    def name_arguments(
        cls, positional: tuple[object, ...], keywords: Mapping[str, object], with_workspace: bool = False
    ) -> dict[str, object]:
        """Give the positional arguments of a call their names."""
        order = (*cls.inputs, *cls.outputs, *[PREPROCESSED] * cls.preprocesses, *["workspace"] * with_workspace)
        if len(positional) > len(order):
            raise ArgumentTypeError(
                f"{cls.name} takes {len(order)} arguments ({', '.join(order)}), not {len(positional)}"
            )
        named = dict(zip(order, positional, strict=False))
        for name in keywords:
            if name in named:
                raise ArgumentTypeError(f"{name} is given twice, by position and by keyword")
            if name not in order and name not in cls.keyword_inputs and name not in cls.keyword_outputs:
                known = (*order, *cls.keyword_inputs, *cls.keyword_outputs)
                raise ArgumentTypeError(unknown_name(f"argument of {cls.name}", name, cls.as_grouped(known)))
        return named | dict(keywords)

    @classmethod
    def as_grouped(cls, arguments: Iterable[str]) -> tuple[str, ...]:
        """As callers write them: a group's name stands for all its members."""
        group_of = {member: group for group, members in cls.groups.items() for member in members}
        return tuple(dict.fromkeys(group_of.get(name, name) for name in arguments))

    @classmethod
    def view_arguments(cls, handle: Handle, given: Mapping[str, object], stream: object) -> dict[str, Tensor]:
        """The arrays of a call as Tensors. An empty reserve space is the same as none."""
        target = handle.launch_stream(stream, given.values())
        tensors = {name: handle.view(name, array, target) for name, array in given.items() if array is not None}
        return {name: tensor for name, tensor in tensors.items() if tensor.layout.size or name not in cls.reserves}

    @classmethod
    def make_args(
        cls, handle: Handle, param: P, given: Mapping[str, TensorLayout | DType | None], pinned: Pin | None = None
    ) -> Args[P]:
        """Check a problem and deduce its outputs, as for a query. Composed algorithms describe their parts with it."""

        def check() -> Args[P]:
            found = cls._complete(param, given)
            present = {name: x for name, x in found.items() if x and (x.size or name not in cls.reserves)}
            if (simpler := cls.simplify(param, present)) is not param:
                present = {name: x for name, x in present.items() if name not in cls.hints}
            return Args(handle, cls, simpler, present, pin=pinned).knowing(found.problem)

        return memos_of(handle).problems.get((cls, param, tuple(given.items()), pinned), check)

    @classmethod
    def _complete(cls, param: P, given: Mapping[str, TensorLayout | DType | None]) -> Deduction:
        layouts = {name: value for name, value in given.items() if isinstance(value, TensorLayout)}
        for name in cls.inputs:
            if name not in layouts and name not in cls.optional:
                raise ArgumentTypeError(f"{name} is missing; {cls.name} needs it")
        dtypes = {name: getattr(value, "dtype", value) for name in cls.all_outputs() if (value := given.get(name))}
        if not cls.has_zero_points:
            refuse_zero_points(cls.name, given)
        deduced = cls.deduce(param, layouts, cast(Mapping[str, DType], dtypes))
        for name in cls.updated_inputs(layouts):
            require(
                not layouts[name].may_overlap_itself(), layouts, name, "it is written, so it must not overlap itself"
            )
        complete: Deduced = {
            name: layouts[name] for name in (*cls.inputs, *cls.keyword_inputs, PREPROCESSED) if name in layouts
        }
        for name in cls.outputs:
            complete[name] = cls._settle_output(name, given[name], deduced[name]) if name in given else deduced[name]
        for name in cls.keyword_outputs:
            if name in dtypes:
                complete[name] = cls._settle_output(name, given[name], deduced.get(name))
        return Deduction(getattr(deduced, "problem", None), **complete)

    @classmethod
    def _settle_output(
        cls, name: str, given: TensorLayout | DType | None, deduced: TensorLayout | None
    ) -> TensorLayout | None:
        if given is None:
            if deduced is not None and name not in cls.optional and (deduced.size or name not in cls.reserves):
                raise ArgumentTypeError(f"{name} is missing; {cls.name} writes {deduced} there")
            return None
        if deduced is None:
            raise ArgumentError(f"{name} is {given}, but with this Param {cls.name} does not produce it; pass None")
        if getattr(given, "dtype", given) != deduced.dtype:
            raise ArgumentTypeError(f"{name} is {given}; its dtype must be {deduced.dtype}")
        if isinstance(given, DType):
            return deduced
        if given.shape != deduced.shape:
            raise ArgumentError(f"{name} is {given}; its shape must be {list(deduced.shape)}")
        if given.may_overlap_itself():
            raise ArgumentError(f"{name} is {given}; an output's elements must not overlap one another")
        if name in cls.reserves and not given.has_aligned_rows(16):
            raise ArgumentError(f"{name} is {given}; a reserve space must be contiguous and aligned to 16 bytes")
        return given

    def _layouts(self, given: Mapping[str, object]) -> dict[str, TensorLayout | DType | None]:
        layouts: dict[str, TensorLayout | DType | None] = {}
        for name, value in given.items():
            if isinstance(value, TensorLayout | None) or (isinstance(value, DType) and name in self._written):
                layouts[name] = value
            else:
                layouts[name] = self.handle.view(name, value).layout
        return layouts

    def _query(self, positional: tuple[object, ...], keywords: Mapping[str, object]) -> Args[P]:
        given = self._named(positional, keywords)
        pinned = unfold_preprocessed(self.param, given)
        return self.make_args(self.handle, self.param, self._layouts(given), pinned)

    def _arrays(self, positional: tuple[object, ...], keywords: Mapping[str, object]) -> Tensors:
        """The arguments of a query that have contents."""
        given = self._named(positional, keywords)
        unfold_preprocessed(self.param, given)
        return self.view_arguments(self.handle, {n: x for n, x in given.items() if not _is_description(x)}, None)

    def _select_for_query(self, positional: tuple[object, ...], keywords: Mapping[str, object]) -> Selection:
        args, constraints = self._query(positional, keywords), constraints_for(self.handle)
        return select(args, self._policy, constraints, lambda: self._arrays(positional, keywords), None)


def _constant(tensors: Tensors, *_: object) -> Tensors:
    return tensors


def _is_description(output: object) -> bool:
    return isinstance(output, TensorLayout | DType | None)


@cache
def _result_type(operator: type[Operator[Any]]) -> Any:
    result: Any = namedtuple(f"{operator.__name__}Result", operator.outputs)  # type: ignore[misc]
    absent = dict.fromkeys(operator.as_grouped(operator.keyword_outputs))
    return type(result.__name__, (result,), absent) if absent else result


def register_operator(operator: OperatorClass) -> OperatorClass:
    """Let handles create an operator by its name."""
    registry.add_operator(operator)
    return operator
