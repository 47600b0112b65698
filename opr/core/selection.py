"""Choosing an algorithm: one mechanism for every operator and sub-operator."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...handle.attribute import Attribute
from ...handle.base import Launch
from ...handle.dtype import uint8
from ...handle.errors import ArgumentError, NoAlgorithmError, UnknownNameError, unknown_name
from ...handle.layout import TensorLayout
from ...handle.registry import registry
from ...handle.symbols import UntraceableError, current_trace, is_tracing_sizes
from ...handle.tensor import Tensor
from ...handle.workspace import WorkspaceBundle
from ..preprocess import PREPROCESSED, narrow, view_stored
from .algorithm import Algorithm, Args, Availability, SubOperator, Tensors, Unavailable, in_sequence
from .memos import LruCache, memos_of
from .policy import Constraints, ExecutionPolicy
from .slow_plans import count_plan

BindAll = Callable[[Tensors, Tensor | None], Launch]
"""Takes tensors and a workspace that are known to fit."""

UNPINNED = ExecutionPolicy()
_UNCONSTRAINED = Constraints()
# A composed algorithm has these only if all its parts do, and any other attribute if one part does.
_NEEDS_ALL_PARTS = Attribute.REPRODUCIBLE | Attribute.EXACT


@dataclass(frozen=True, eq=False)
class Choice:
    """An available algorithm in one configuration, with its sub-operators chosen too."""

    algorithm: Algorithm[Any]
    args: Args[Any]
    attribute: Attribute
    bundle: WorkspaceBundle
    roles: tuple[str | None, ...] = ()
    """The role of each of `args.parts`."""

    @property
    def workspace_in_bytes(self) -> int:
        return self.bundle.total_size_in_bytes()

    @property
    def is_traceable(self) -> bool:
        return self.algorithm.traceable and all(part.is_traceable for part in self.args.parts)

    @property
    def steps_aside(self) -> bool:
        return self.algorithm.steps_aside or self._has_overtaking_part

    @cached_property
    def _has_overtaking_part(self) -> bool:
        """Such a part makes the workspace grow at some sizes alone, which a caller cannot foresee."""
        return any(
            (part.algorithm.steps_aside and part.algorithm.goes_before(part.args)) or part._has_overtaking_part
            for part in self.args.parts
        )

    @property
    def parts_by_role(self) -> dict[str, "Choice"]:
        first: dict[str, Choice] = {}
        for role, part in zip(self.roles, self.args.parts, strict=True):
            if role is not None:
                first.setdefault(role, part)
        return first

    @cached_property
    def bind(self) -> BindAll:
        """Compiles on first use."""
        return self.args.operator.with_prologue(self.args, self._prepare())

    def _prepare(self) -> BindAll:
        if self.args.writes_nothing:
            return lambda tensors, workspace: in_sequence()
        with self.args.handle.activate():
            binder = self.algorithm.prepare(self.args, self.args.config)
        empty = Tensor(0, TensorLayout((0,), uint8), self.args.handle.device)

        def bind(tensors: Tensors, workspace: Tensor | None) -> Launch:
            if current_trace.get() and not self.algorithm.traceable:
                raise UntraceableError(f"{self.algorithm.name} must be given real addresses")
            return binder(self._with_constants(tensors), self.bundle.carve(workspace or empty))

        return bind

    def _with_constants(self, tensors: Tensors) -> Tensors:
        if PREPROCESSED not in tensors or self.algorithm.repacks:
            return tensors
        return {**tensors, **view_stored(tensors[PREPROCESSED], self.args.constants)}

    def complaint(self, constraints: Constraints) -> str | None:
        return constraints.complaint(self.attribute, self.workspace_in_bytes)


Verdict = Choice | Unavailable


def algorithms_for(args: Args[Any], constraints: Constraints = _UNCONSTRAINED) -> list[Algorithm[Any]]:
    """The most preferred first."""
    order: list[Algorithm[Any]] = []
    for each in reversed(registry.algorithms(args.operator, args.handle.device.kind)):
        # Most have no say, and one that is not traceable would end a trace by being asked.
        has_say = type(each).goes_after is not Algorithm.goes_after and not args.writes_nothing
        faster = each.goes_after(args) if has_say and _may_be_asked(each, args) else None
        order.insert(next((place for place, other in enumerate(order, 1) if other.name == faster), 0), each)
    for each in () if args.writes_nothing else order.copy():
        # One that the attributes exclude stays behind, where it is not asked for a plan.
        if (slower := each.goes_before(args)) and not constraints.attribute_complaint(each.get_attribute(args)):
            ahead = [other.name for other in order[: order.index(each)]]
            if slower in ahead:
                order.insert(ahead.index(slower), order.pop(len(ahead)))
    return order


def choose(args: Args[Any], policy: ExecutionPolicy, constraints: Constraints) -> Choice:
    """The pinned algorithm, else the most preferred one within the constraints."""
    verdict = _nearest(args, policy, constraints, memos_of(args.handle).choices)
    if isinstance(verdict, Choice) and (policy.algo or not verdict.complaint(constraints)):
        return verdict
    if isinstance(verdict, Unavailable):
        problem = f"the pinned algorithm {policy.algo} is unavailable" if policy.algo else "no algorithm is available"
    elif constraints.attribute_complaint(verdict.attribute):
        problem = f"no algorithm has the attributes {constraints.positive} and lacks {constraints.negative}"
    else:
        least = verdict.workspace_in_bytes
        problem = f"the workspace limit of {constraints.limit} bytes is too low; the least that would do is {least}"
    lines = [f"{problem}\n  {args}"]
    for algorithm in algorithms_for(args, constraints):
        if policy.algo in (None, algorithm.name):
            each = assess(algorithm, args, policy, constraints)
            lines.append(
                f"{algorithm.name}: {each.complaint(constraints) if isinstance(each, Choice) else each.reason}"
            )
    raise NoAlgorithmError("\n  ".join(lines))


def usable(args: Args[Any], policy: ExecutionPolicy, constraints: Constraints) -> Choice | None:
    """What the policy pins, if that exists for this problem and is within the constraints."""
    try:
        verdict = _nearest(args, policy, constraints, memos_of(args.handle).choices)
    except (ArgumentError, UnknownNameError):
        return None
    return verdict if isinstance(verdict, Choice) and not verdict.complaint(constraints) else None


def step_aside(choice: Choice, policy: ExecutionPolicy, constraints: Constraints, workspace: Tensor | None) -> Choice:
    """If the choice needs more workspace than that, and its algorithm allows, the next that fits, with a warning."""
    room = workspace.layout.nbytes if workspace else 0
    if not choice.steps_aside or room >= choice.workspace_in_bytes:
        return choice
    args = choice.args.configured(None)
    if other := usable(args, policy, constraints._replace(limit=room)):
        slow, fast = (ExecutionPolicy(each.algorithm.name, config=each.args.config) for each in (other, choice))
        message = f"{args.operator.name} runs {slow} for want of workspace; {fast} is faster"
        if slow == fast:
            message = f"{args.operator.name} runs {slow} on slower parts for want of workspace"
        memos_of(args.handle).warn_once((fast.algo, args.operator), f"{message}. Ask get_workspace_in_bytes")
    return other or choice


def _may_be_asked(algorithm: Algorithm[Any], args: Args[Any]) -> Availability:
    if not (supported := algorithm.is_supported(args.handle)):
        return supported
    complaint = algorithm.takes.complaint(args)
    if not (complaint or algorithm.traceable) and is_tracing_sizes():
        raise UntraceableError(f"{algorithm.name} must be asked about each size")
    return Unavailable(complaint) if complaint else True


def availability(algorithm: Algorithm[Any], args: Args[Any]) -> Availability:
    """Ask an algorithm whether it can run a problem, as selection does: `is_supported`, `takes`, `is_available`."""
    return _may_be_asked(algorithm, args) and algorithm.is_available(args)


def assess(algorithm: Algorithm[Any], args: Args[Any], policy: ExecutionPolicy, constraints: Constraints) -> Verdict:
    """The algorithm in its first configuration within the constraints, else in the one that comes nearest."""
    if args.pin and (pinned := args.pin.policy).algo:
        narrowed = narrow(pinned, policy)
        if narrowed is None or algorithm.name != pinned.algo:
            parts = "".join(f" over {part.algo}" for part in pinned.sub_policy)
            return Unavailable(f"the weights were preprocessed for {pinned.algo}{parts}")
        policy = narrowed
    if args.writes_nothing and algorithm.is_supported(args.handle):
        return Choice(algorithm, args, algorithm.attribute | _NEEDS_ALL_PARTS, WorkspaceBundle(None, ()))
    if not (available := availability(algorithm, args)):
        return available if isinstance(available, Unavailable) else Unavailable("it gives no reason")
    configs = _pinned_configs(algorithm, args, policy)
    return _best((_configure(algorithm, args.configured(c), policy, constraints) for c in configs), constraints)


def _nearest(args: Args[Any], policy: ExecutionPolicy, constraints: Constraints, memo: LruCache) -> Verdict:
    def search() -> Verdict:
        if policy.algo is None:
            return _best(_candidates(args, policy, constraints), constraints)
        algorithms = {each.name: each for each in registry.algorithms(args.operator, args.handle.device.kind)}
        if policy.algo not in algorithms:
            kind = f"{args.handle.device.kind} algorithm of {args.operator.name}"
            raise UnknownNameError(unknown_name(kind, policy.algo, algorithms))
        return assess(algorithms[policy.algo], args, policy, constraints)

    return memo.get((args.key, policy, constraints, registry.generation), search)


def _candidates(args: Args[Any], policy: ExecutionPolicy, constraints: Constraints) -> Iterator[Verdict]:
    """Asking one that is slow to plan has its cost even if it is not chosen. So if that is excluded, it comes last."""
    order = algorithms_for(args, constraints)
    for each in sorted(order, key=lambda each: Attribute.SLOW_TO_PLAN in each.attribute & constraints.negative):
        verdict = assess(each, args, policy, constraints)
        if Attribute.SLOW_TO_PLAN in each.attribute and isinstance(verdict, Choice) and not args.writes_nothing:
            count_plan(each.name, args)
        yield verdict


def _best(verdicts: Iterator[Verdict], constraints: Constraints) -> Verdict:
    """The first within the constraints; later ones are not even assessed. Failing that, the nearest."""
    choices, reasons = [], []
    for verdict in verdicts:
        if isinstance(verdict, Unavailable):
            reasons.append(verdict.reason)
        elif verdict.complaint(constraints):
            choices.append(verdict)
        else:
            return verdict
    if not choices:
        return Unavailable("; ".join(dict.fromkeys(reasons)) or "none is registered")
    return min(choices, key=lambda c: (bool(constraints.attribute_complaint(c.attribute)), c.workspace_in_bytes))


def _pinned_configs(algorithm: Algorithm[Any], args: Args[Any], policy: ExecutionPolicy) -> Sequence[Hashable]:
    configs = algorithm.configs(args)
    if policy.config is None:
        return configs
    hash(tuple(configs))  # under a trace, this fixes the numbers that their text shows
    pinned = [config for config in configs if str(config) == str(policy.config)]
    if not pinned:
        raise UnknownNameError(unknown_name(f"config of {algorithm.name}", str(policy.config), map(str, configs)))
    return pinned


def _configure(algorithm: Algorithm[Any], args: Args[Any], policy: ExecutionPolicy, limits: Constraints) -> Verdict:
    subs = algorithm.get_subopr_list(args)
    if isinstance(subs, Unavailable):
        return subs
    policies = _sub_policies(algorithm, subs, policy)

    def with_parts(limit: int | None) -> Verdict:
        for_parts = Constraints(limit, limits.positive & _NEEDS_ALL_PARTS, limits.negative & ~_NEEDS_ALL_PARTS)
        attribute, parts = algorithm.get_attribute(args), []
        for sub in subs:
            own = ExecutionPolicy(sub.algorithm) if sub.algorithm else UNPINNED
            part = _nearest(sub.args, policies.get(sub.role, own), for_parts, memos_of(args.handle).part_choices)
            if isinstance(part, Unavailable):
                return Unavailable(f"its {sub.role or 'part'} ({sub.args.operator.name}) cannot run: {part.reason}")
            shared = attribute & part.attribute & _NEEDS_ALL_PARTS
            attribute = shared | ((attribute | part.attribute) & ~_NEEDS_ALL_PARTS)
            parts.append(part)
        complete = args.configured(args.config, tuple(parts))
        bundle = algorithm.get_workspace_bundle(complete)
        return Choice(algorithm, complete, attribute, bundle, tuple(sub.role for sub in subs))

    verdict = with_parts(limits.limit)
    if subs and isinstance(verdict, Choice) and limits.limit is not None and verdict.workspace_in_bytes > limits.limit:
        # The parts were offered the whole limit. Offer them what the algorithm's own chunks leave.
        own = verdict.workspace_in_bytes - max(part.workspace_in_bytes for part in verdict.args.parts)
        return with_parts(max(limits.limit - own, 0))
    return verdict


def _sub_policies(
    algorithm: Algorithm[Any], subs: Sequence[SubOperator], policy: ExecutionPolicy
) -> dict[str | None, ExecutionPolicy]:
    required = {sub.role: sub.algorithm for sub in subs if sub.role is not None}
    if policy.sub_policy and len(policy.sub_policy) != len(required):
        raise ArgumentError(
            f"sub_policy has {len(policy.sub_policy)} entries; {algorithm.name} has {len(required)} sub-operators "
            f"here: {', '.join(required) or 'none'}"
        )
    policies: dict[str | None, ExecutionPolicy]
    policies = dict(zip(required, policy.sub_policy or [UNPINNED] * len(required), strict=True))
    for role, name in required.items():
        if name and policies[role].algo is None:
            policies[role] = ExecutionPolicy(name)
        elif name and policies[role].algo != name:
            raise ArgumentError(f"sub_policy pins {policies[role].algo}; the {role} of {algorithm.name} must be {name}")
    return policies
