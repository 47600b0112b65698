"""How a caller steers the choice of algorithm."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

from ...handle.attribute import Attribute
from ...handle.base import Handle
from ...handle.errors import ArgumentError, ArgumentTypeError


@dataclass(frozen=True, init=False)
class ExecutionPolicy:
    """Pins an algorithm, when assigned to `Operator.execution_policy`. What it leaves open is chosen as usual.

    A call raises `NoAlgorithmError` if the pinned algorithm is unavailable, `UnknownNameError` if it has no such
    `config`, and `ArgumentError` if `sub_policy` has the wrong length.

    Attributes:
        algo: The algorithm's name, or None to pin nothing.
        sub_policy: Empty, or an entry for each role in `AlgorithmInfo.parts`, in that order. Each may be given as a
            policy, an algorithm's name, or None for the heuristic's choice.
        config: One of `Plan.all_configs`, or its `str`. With None, the first that meets the workspace limit and the
            attributes.

    Raises:
        ArgumentError: `sub_policy` or `config` is given without `algo`.
    """

    algo: str | None
    sub_policy: tuple["ExecutionPolicy", ...]
    config: Hashable

    def __init__(
        self,
        algo: str | None = None,
        sub_policy: Iterable["ExecutionPolicy | str | None"] | None = None,
        config: Hashable = None,
    ) -> None:
        if not isinstance(algo, str | None):
            raise ArgumentTypeError(f"the policy's algorithm is {algo!r}; it must be a name")
        if isinstance(sub_policy, str) or not isinstance(sub_policy, Iterable | None):
            raise ArgumentTypeError(f"sub_policy is {sub_policy!r}; it must be a list, with an entry a sub-operator")
        if not isinstance(config, Hashable):
            raise ArgumentTypeError(f"config is {config!r}; it must be one of plan.all_configs, or its text")
        subs = tuple(map(as_policy, () if sub_policy is None else sub_policy))
        if algo is None and (subs or config is not None):
            raise ArgumentError("sub_policy and config belong to an algorithm, and the policy names none")
        object.__setattr__(self, "algo", algo)
        object.__setattr__(self, "sub_policy", subs)
        object.__setattr__(self, "config", config)

    def __str__(self) -> str:
        config = "" if self.config is None else f" ({self.config})"
        return f"{self.algo or 'any'}{config}{f' [{_listed(self.sub_policy)}]' if self.sub_policy else ''}"


def _listed(policies: Iterable[ExecutionPolicy]) -> str:
    return ", ".join(map(str, policies))


def as_policy(policy: ExecutionPolicy | str | None) -> ExecutionPolicy:
    return policy if isinstance(policy, ExecutionPolicy) else ExecutionPolicy(policy)


class Constraints(NamedTuple):
    """What the heuristic may choose from."""

    limit: int | None = None
    positive: Attribute = Attribute.DEFAULT
    negative: Attribute = Attribute.DEFAULT

    def attribute_complaint(self, attribute: Attribute) -> str | None:
        if missing := self.positive & ~attribute:
            return f"it is not {missing}"
        if excluded := self.negative & attribute:
            return f"it is {excluded}"
        return None

    def complaint(self, attribute: Attribute, workspace_in_bytes: int) -> str | None:
        if self.limit is not None and workspace_in_bytes > self.limit and not self.attribute_complaint(attribute):
            return f"it needs {workspace_in_bytes} bytes of workspace, over the limit of {self.limit}"
        return self.attribute_complaint(attribute)


def constraints_for(
    handle: Handle, limit: int | None = None, positive: Attribute | None = None, negative: Attribute | None = None
) -> Constraints:
    """The values given, and the handle's for the rest."""
    limit = handle.workspace_limit_in_bytes if limit is None else limit
    positive = handle.positive_attr if positive is None else positive
    negative = handle.negative_attr if negative is None else negative
    if limit is not None and not (isinstance(limit, Integral) and limit >= 0):
        raise ArgumentError(f"workspace_limit_in_bytes is {limit!r}; it must be a whole number, at least 0")
    if not (isinstance(positive, Attribute) and isinstance(negative, Attribute)):
        raise ArgumentTypeError(f"positive_attr and negative_attr are {positive!r} and {negative!r}; use Attribute")
    return Constraints(limit, positive, negative)
