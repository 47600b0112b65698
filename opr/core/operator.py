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
    """A result of `Operator.deduce` that also passes on what it worked out: a dict of the outputs' layouts.

    Args:
        problem: Any description of the problem, such as its sizes. Algorithms receive it as `args.problem`.
        **outputs: Each output's layout, or None for one that is not produced.
    """

    def __init__(self, problem: Any, /, **outputs: TensorLayout | None) -> None:
        super().__init__(outputs)
        self.problem = problem


class Operator(ABC, Generic[P]):
    """The base of every operator. Create one with `Handle.create_operator`.

    There are three ways to run it. Calling it allocates the outputs and the workspace. `exec` writes into the caller's.
    `plan(...).bind(...)` does all the host's work ahead, and leaves only the launch.

    Arguments go by keyword, or by position: the inputs, the outputs, then the workspace. The queries (`deduce_layout`,
    the `get_` methods, `explain`, `tune` and `plan`) take a `TensorLayout` in place of any array. There, and when the
    operator is called, an output may be left out, to be deduced; be a dtype or a layout; or be None, if it is unwanted.

    A bad shape or value raises `ArgumentError`, and a bad dtype or a missing or unknown argument `ArgumentTypeError`. A
    valid problem that nothing can run raises `NoAlgorithmError`.

    To define an operator, subclass this, set `inputs`, `outputs` and `Param`, write `deduce`, and decorate the class
    with `register_operator`. The other class attributes, and the class methods that say "Override", are optional.

    Attributes:
        handle: The handle that it runs on.
        name: The name that it is registered under; by default the class's.
        aliases: Other names that `create_operator` accepts.
        Param: The class of its settings, a subclass of `oprkit.Param`.
        inputs: The names of the positional inputs, in order.
        keyword_inputs: Optional inputs that go by keyword only.
        outputs: The names of the positional outputs, in order.
        keyword_outputs: Outputs that go by keyword only, and are produced only if a call names them.
        groups: Keywords that take a mapping of names to arrays. Each lists the keyword inputs or outputs that the
            mapping is spread over, in the order of `member_names`.
        hints: Keyword inputs that affect only speed. Tuning leaves them out.
        optional: The positional inputs that may be absent, and the outputs that may be unwanted.
        incidental_outputs: Optional outputs so cheap that one tuned result serves with or without them.
        reserves: The arguments that are reserve spaces: opaque buffers that carry state to the backward pass.
        state_output: The reserve space that records the random state, if the operator has dropout.
        forward: For a backward operator, the class of the operator whose gradients it computes.
        in_place: `(output, input)` pairs that may be the very same view.
        preprocesses: Whether calls take the result of `Plan.preprocess`, after the outputs, in place of the
            `constant_inputs`.
        fixed_axes: By input, the axes that a model fixes, such as heads. A tuned result needs their exact lengths;
            along the others, lengths that round up to the same power of two share one.
        later_dtypes: `(input, dtype name)` pairs that oprkit 0.1.0 did not allow. An algorithm is offered such an input
            only if its `Takes` names the dtype.
        has_zero_points: Whether `deduce` handles `Quantized8Asymm` and zero points other than 0. If not, both raise
            `ArgumentTypeError` before it is called.
    """

    name: ClassVar[str]
    aliases: ClassVar[tuple[str, ...]] = ()
    Param: ClassVar[type[Any]] = param_module.Param
    inputs: ClassVar[tuple[str, ...]]
    keyword_inputs: ClassVar[tuple[str, ...]] = ()
    outputs: ClassVar[tuple[str, ...]]
    keyword_outputs: ClassVar[tuple[str, ...]] = ()
    groups: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    hints: ClassVar[tuple[str, ...]] = ()
    optional: ClassVar[tuple[str, ...]] = ()
    incidental_outputs: ClassVar[tuple[str, ...]] = ()
    reserves: ClassVar[tuple[str, ...]] = ()
    state_output: ClassVar[str] = ""
    forward: ClassVar["type[Operator[Any]] | None"] = None
    in_place: ClassVar[tuple[tuple[str, str], ...]] = ()
    preprocesses: ClassVar[bool] = False
    fixed_axes: ClassVar[Mapping[str, tuple[int, ...]]] = {}
    later_dtypes: ClassVar[tuple[tuple[str, str], ...]] = ()
    has_zero_points: ClassVar[bool] = False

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
        """Validate a problem and deduce its outputs. Every operator implements this; callers use `deduce_layout`.

        It must have no side effects. For a `traceable` algorithm it is also called with symbolic sizes.

        Args:
            param: The operator's settings.
            layouts: The inputs that are present, by name, and the outputs that the caller gave as arrays or layouts.
                Every required input is there.
            output_dtypes: The dtype of each output that the caller gave as an array, a layout or a dtype.

        Returns:
            The layout of every name in `outputs`, or None for one that this Param does not produce, and of each
            requested keyword output. The caller's outputs are then checked against these. Return an
            `oprkit.extend.Deduction` to give algorithms an `args.problem` too.

        Raises:
            ArgumentError: A shape or a value is invalid.
            ArgumentTypeError: A dtype is invalid.
        """

    @classmethod
    def simplify(cls, param: P, layouts: Layouts) -> P:
        """Override to replace the Param of a valid problem by an equivalent one that runs faster.

        If it returns another object than `param`, algorithms get that, and none of the `hints`.
        """
        return param

    @classmethod
    def all_outputs(cls) -> tuple[str, ...]:
        """Return `outputs` followed by `keyword_outputs`."""
        return cls.outputs + cls.keyword_outputs if cls.keyword_outputs else cls.outputs

    @classmethod
    def member_names(cls, param: P) -> tuple[str, ...]:
        """Override to give the keys that the mappings of `groups` may have, in the order of each group's arguments."""
        return ()

    @classmethod
    def later_forms(cls, args: Args[P]) -> tuple[str, ...]:
        """Override to name the forms of this problem's inputs that oprkit 0.1.0 did not allow.

        An algorithm is offered the problem only if its `Takes.inputs` lists them all.
        """
        return ()

    @classmethod
    def updated_inputs(cls, layouts: Layouts) -> tuple[str, ...]:
        """Override to name the inputs that this problem writes in place, such as a cache."""
        return ()

    @classmethod
    def views(cls, layouts: Layouts) -> Mapping[str, str]:
        """Override to map each input that may be a view of another input to the name of that one.

        Tuning and the `Checker` then keep it a view when they generate or copy the inputs.
        """
        return {}

    @classmethod
    def may_share_memory(cls, layouts: Layouts) -> tuple[str, ...]:
        """Override to name written arguments that may overlap one another. Any other overlap of theirs is an error."""
        return ()

    @classmethod
    def constant_inputs(cls, param: P, layouts: Layouts) -> tuple[str, ...]:
        """Override to name the inputs that `Plan.preprocess` takes, such as weights."""
        return ()

    @classmethod
    def check_values(cls, param: P, tensors: Tensors) -> None:
        """Override to raise `ArgumentError` for bad contents of the inputs, such as lengths.

        It runs before each call on the CPU, and on the constants of `Plan.preprocess` on any device. In a call on a
        GPU, the kernels must report bad values themselves.
        """

    @classmethod
    def steps_allowed(cls, param: P, layouts: Layouts) -> int:
        """Override to say by how many steps a quantised byte may differ from `naive`'s, in tuning and the `Checker`.

        The `Checker` allows an `EXACT` algorithm none.
        """
        return 1

    @classmethod
    def sample_values(cls, param: P, layouts: Layouts) -> Mapping[str, Any]:
        """Override to give valid contents to inputs, such as lengths, for tuning on layouts alone.

        Returns:
            By input, an array that broadcasts to it, or for floats a function that transforms standard normal values.
            Other inputs get random floats or quantised values, or integer zeros.
        """
        return {}

    @classmethod
    def with_prologue(cls, args: Args[P], bind: BindAll) -> BindAll:
        """Override to add work that precedes every algorithm, such as recording the random state.

        `bind` takes the tensors by name and the workspace, and returns the algorithm's `Launch`. Return a function of
        the same form.
        """
        return bind

    def _adopt(self, param: P) -> None:
        """Make the state that a newly assigned Param needs, since `exec` may not allocate."""

    @property
    def param(self) -> P:
        """The operator's settings, a frozen dataclass. Assign another instance of its `Param` to change them."""
        return self._param

    @param.setter
    def param(self, param: P) -> None:
        if type(param) is not self.Param:
            raise ArgumentTypeError(f"param is {param!r}; it must be a {self.name}.Param")
        self._adopt(param)
        self._settle(param, self._policy)

    @property
    def execution_policy(self) -> ExecutionPolicy:
        """Pins the algorithm. Assign an `ExecutionPolicy`, an algorithm's name, or None to unpin.

        A pin overrides tuned results, the workspace limit and the attributes. Assigning a name that the device has no
        algorithm of raises `UnknownNameError`.
        """
        return self._policy

    @execution_policy.setter
    def execution_policy(self, policy: ExecutionPolicy | str | None) -> None:
        policy, kind = as_policy(policy), self.handle.device.kind
        names = [algorithm.name for algorithm in registry.algorithms(type(self), kind)]
        if policy.algo is not None and policy.algo not in names:
            raise UnknownNameError(unknown_name(f"{kind} algorithm of {self.name}", policy.algo, names))
        self._settle(self._param, policy)

    def deduce_layout(self, /, *positional: object, **keywords: object) -> Deduced:
        """Validate the arguments, and return the layouts of the inputs given and of the outputs, by name.

        An output that is unwanted or not produced is None. The result can be passed on to any query as `**layouts`; for
        that, a preprocessed argument is returned as it is.
        """
        given = self._named(positional, keywords)
        ready = given.get(PREPROCESSED)
        unfold_preprocessed(self.param, given)
        layouts = self._complete(self.param, self._layouts(given))
        if isinstance(ready, Preprocessed):
            kept = {name: layout for name, layout in layouts.items() if name not in ready.layouts}
            return cast(Deduced, kept | {PREPROCESSED: ready})
        return dict(layouts)

    def get_workspace_in_bytes(self, /, *positional: object, **keywords: object) -> int:
        """Return the size of the workspace that `exec` needs for these arguments, at any alignment."""
        return self._select_for_query(positional, keywords).choice.workspace_in_bytes

    def get_reservespace(self, /, *positional: object, **keywords: object) -> dict[str, int]:
        """Return the bytes of each reserve space, an output that carries state to the backward pass, by name."""
        given = self._named(positional, keywords)
        written = [name for name in self.reserves if name in self.outputs]
        layouts = self.deduce_layout(**{name: value for name, value in given.items() if name not in written})
        return {name: cast(TensorLayout, layouts[name]).nbytes for name in written}

    def get_all_algorithms_info(self, /, *positional: object, **keywords: object) -> list[AlgorithmInfo]:
        """Return every algorithm that can run the problem, the most preferred first.

        Those outside the handle's workspace limit or attributes are included, and `execution_policy` is ignored.
        """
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
        """Return the heuristic's choice: the most preferred algorithm within the workspace limit and attributes.

        Tuned results and `execution_policy` are ignored.

        Args:
            *positional: The operator's arguments, as arrays or layouts.
            workspace_limit_in_bytes: The most workspace that it may need; by default the handle's limit.
            positive_attr: The flags that it must all have; by default the handle's.
            negative_attr: The flags that it must not have; by default the handle's.
            **keywords: The operator's arguments, by name.

        Raises:
            NoAlgorithmError: None qualifies.
        """
        constraints = constraints_for(self.handle, workspace_limit_in_bytes, positive_attr, negative_attr)
        return describe(choose(self._query(positional, keywords), UNPINNED, constraints))

    def explain(self, /, *positional: object, **keywords: object) -> Explanation:
        """Report which algorithm a call would run, and why each of the others would not. Print it for a table.

        It asks every algorithm, so on a GPU it may take a second or so for cuDNN to plan.
        """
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
        """Time the algorithms on this problem, in each configuration and with varied sub-operators, and rank them.

        It measures even if a result is stored, and waits for the device. Arrays are only read: what the operator writes
        is a scratch copy. A candidate that raises or gives a wrong result is rejected with a warning.

        Args:
            *positional: The operator's arguments. An input given as a layout gets generated contents.
            workspace_limit_in_bytes: The most workspace that a candidate may need; by default the handle's limit.
            positive_attr: The flags that a candidate must all have; by default the handle's.
            negative_attr: The flags that a candidate must not have; by default the handle's.
            algorithms: Only the algorithms with these names may win.
            remember: Store the result in the `TuningCache`, for later calls under the same limit and attributes. That
                may change the workspace that similar problems need, so query it again.
            **keywords: The operator's arguments, by name.

        Raises:
            NoAlgorithmError: No candidate qualifies and gives the right result.
            UnknownNameError: A name in `algorithms` is unknown.
            ArgumentError: The problem is invalid, or has no output elements.
            DeviceError: The handle cannot launch, or a CUDA graph is being captured.
            MemoryError: The tensors do not fit. It is an `OprkitError` too.
        """
        constraints = constraints_for(self.handle, workspace_limit_in_bytes, positive_attr, negative_attr)
        names = [algorithms] if isinstance(algorithms, str) else algorithms
        return tune(self._query(positional, keywords), constraints, self._arrays(positional, keywords), names, remember)

    def plan(self, /, *positional: object, **keywords: object) -> Plan:
        """Choose the algorithm for these layouts and compile its kernels, so that `Plan.bind` has neither to do.

        A plan depends on strides and alignment too, so for slices of a larger buffer pass the tensors themselves.
        """
        choice = self._select_for_query(positional, keywords).choice
        return make_plan(choice, self._own_tensors, self._policy, constraints_for(self.handle))

    def exec(self, /, *positional: object, stream: object = None, **keywords: object) -> None:
        """Run the operator into the caller's outputs, with the caller's `workspace`.

        It allocates no device memory and does not wait for the device, so it can be captured in a CUDA graph. The
        exception is a problem's first call under `Strategy.PROFILE`, which tunes. Bad values in GPU memory, such as
        lengths, are reported later, by `Handle.synchronize` or `Handle.poll`.

        Args:
            *positional: Arrays on the handle's device: the inputs, the outputs, then the workspace, which is any
                contiguous array of at least `get_workspace_in_bytes`. An output that is left out is unwanted.
            stream: A CuPy or torch stream, or a stream's address; by default as `Handle.stream` says.
            **keywords: The same arguments, by name.

        Raises:
            ArgumentError: A shape is invalid, or something that is written is read-only or overlaps another argument.
            ArgumentTypeError: A dtype is invalid, or an argument is missing or unknown.
            WorkspaceError: The workspace is missing, too small or not contiguous.
            DeviceMismatchError: An array is on another device.
            NoAlgorithmError: No algorithm can run the problem.
        """
        if keywords and not self._groups.isdisjoint(keywords):
            self._with_groups(Operator.exec, positional, stream, keywords)
        else:
            values = (*positional, *keywords.values())
            self._dispatcher.call(self._sites[0], self._settings, (*keywords,), values, stream)

    def __call__(self, /, *positional: object, stream: object = None, **keywords: object) -> Any:
        """Like `exec`, but allocate the workspace, and the outputs that are left out or given as dtypes or layouts.

        Returns:
            A named tuple of the `outputs` as Tensors, with None for any that is unwanted or not produced. A keyword
            output, or a group of them, is an attribute of the tuple but not one of its items.
        """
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
        """Return a call's arguments in one dict, by name. `with_workspace` allows a last one, "workspace".

        Raises:
            ArgumentTypeError: There are too many, or one is unknown or given twice.
        """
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
        """Return argument names as callers write them: the members of one of the `groups` become its name."""
        group_of = {member: group for group, members in cls.groups.items() for member in members}
        return tuple(dict.fromkeys(group_of.get(name, name) for name in arguments))

    @classmethod
    def view_arguments(cls, handle: Handle, given: Mapping[str, object], stream: object) -> dict[str, Tensor]:
        """Return a call's arrays as Tensors, as by `Handle.view`. None and empty reserve spaces are left out."""
        target = handle.launch_stream(stream, given.values())
        tensors = {name: handle.view(name, array, target) for name, array in given.items() if array is not None}
        return {name: tensor for name, tensor in tensors.items() if tensor.layout.size or name not in cls.reserves}

    @classmethod
    def make_args(
        cls, handle: Handle, param: P, given: Mapping[str, TensorLayout | DType | None], pinned: Pin | None = None
    ) -> Args[P]:
        """Validate a problem and deduce its outputs, and return the `Args` that algorithms get, as for a `SubOperator`.

        Args:
            handle: The handle that it would run on.
            param: The operator's settings.
            given: The layouts by name. An output may also be a dtype or None, or be left out.
            pinned: The `Args.pin` of a problem with preprocessed constants.
        """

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
            raise ArgumentError(f"{name} is {given}, but {cls.name} does not produce it here; pass None")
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
    """A class decorator that lets handles create the operator, by its class, its `name` or its `aliases`.

    Raises:
        ArgumentError: One of those names is taken.
    """
    registry.add_operator(operator)
    return operator
