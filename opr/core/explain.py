"""What selection found, for callers to read."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ...handle.attribute import Attribute
from .algorithm import Args, Unavailable
from .policy import Constraints, ExecutionPolicy
from .selection import UNPINNED, Choice, algorithms_for, assess
from .tuning.lookup import Selection


@dataclass(frozen=True)
class AlgorithmInfo:
    """How an available algorithm would run a problem.

    Attributes:
        name: The algorithm's name.
        attribute: Its flags, with those of its sub-operators taken into account.
        workspace_in_bytes: The workspace that it needs, with that of its sub-operators.
        config: Its configuration, such as a tile size; None if it has no variants.
        parts: What its sub-operators would run, by role, in the order of `ExecutionPolicy.sub_policy`.
    """

    name: str
    attribute: Attribute
    workspace_in_bytes: int
    config: Hashable
    parts: Mapping[str, "AlgorithmInfo"]

    def __hash__(self) -> int:
        return hash((self.name, self.config))

    @property
    def policy(self) -> ExecutionPolicy:
        """The `ExecutionPolicy` that pins this algorithm, its configuration and its sub-operators."""
        return ExecutionPolicy(self.name, [part.policy for part in self.parts.values()], self.config)


def describe(choice: Choice) -> AlgorithmInfo:
    parts = {role: describe(part) for role, part in choice.parts_by_role.items()}
    return AlgorithmInfo(choice.algorithm.name, choice.attribute, choice.workspace_in_bytes, choice.args.config, parts)


@dataclass(frozen=True)
class Finding:
    """One algorithm's row of an `Explanation`.

    Attributes:
        name: The algorithm's name.
        info: How it would run the problem, or None if it is unavailable.
        reason: Why it is unavailable, or excluded by the workspace limit or the attributes; else None.
        chosen: Whether a call would run it.
        microseconds: Its best time when this problem, or one with similar lengths, was tuned; else None.
    """

    name: str
    info: AlgorithmInfo | None
    reason: str | None
    chosen: bool
    microseconds: float | None = None

    @property
    def status(self) -> str:
        """One of "chosen", "available", "excluded" (by the workspace limit or the attributes) and "unavailable"."""
        if self.info is None:
            return "unavailable"
        return "chosen" if self.chosen else "excluded" if self.reason else "available"


@dataclass(frozen=True)
class Explanation:
    """The result of `Operator.explain`: a `Finding` for each algorithm.

    Print it for a table, iterate over it, or index it by an algorithm's name (an unknown one raises KeyError).

    Attributes:
        problem: The operator, its settings, the device and the layouts, as text.
        findings: One for each algorithm of the device, the most preferred first.
        pinned: Whether the operator's `execution_policy` names the algorithm.
        tuned: Whether the choice comes from a tuned result.
    """

    problem: str
    findings: tuple[Finding, ...]
    pinned: bool
    tuned: bool = False

    @property
    def chosen(self) -> str | None:
        """The name of the algorithm that a call would run, or None if there is none."""
        return next((finding.name for finding in self if finding.chosen), None)

    def __iter__(self) -> Iterator[Finding]:
        return iter(self.findings)

    def __getitem__(self, name: str) -> Finding:
        return {finding.name: finding for finding in self}[name]

    def __str__(self) -> str:
        lines = [self.problem]
        width = max((len(finding.name) for finding in self), default=0)
        for finding in self:
            notes = [finding.reason]
            if info := finding.info:
                how = "pinned by execution_policy" if self.pinned else "the most preferred that fits"
                how = "the fastest measured" if self.tuned else how
                notes = [
                    how if finding.chosen else finding.reason,
                    (finding.microseconds and f"{finding.microseconds:,.1f} µs") or None,
                ]
                notes.append(f"workspace {info.workspace_in_bytes} bytes")
                notes += [str(info.attribute), None if info.config is None else str(info.config)]
                notes.append(", ".join(f"{role}: {part.name}" for role, part in info.parts.items()))
            lines.append(f"  {finding.name:{width}}  {finding.status:11}  {'; '.join(note for note in notes if note)}")
        return "\n".join(lines)

    __repr__ = __str__


def explain(args: Args[Any], policy: ExecutionPolicy, constraints: Constraints) -> Explanation:
    findings: list[Finding] = []
    for algorithm in algorithms_for(args, constraints):
        pinned = algorithm.name == policy.algo
        verdict = assess(algorithm, args, policy if pinned else UNPINNED, constraints)
        if isinstance(verdict, Unavailable):
            findings.append(Finding(algorithm.name, None, verdict.reason, chosen=False))
        else:
            reason = None if pinned else verdict.complaint(constraints)
            first_fit = not (policy.algo or reason or any(finding.chosen for finding in findings))
            findings.append(Finding(algorithm.name, describe(verdict), reason, chosen=pinned or first_fit))
    return Explanation(str(args), tuple(findings), pinned=policy.algo is not None)


def with_tuning(explanation: Explanation, selection: Selection) -> Explanation:
    """The heuristic's findings, corrected for a tuned selection."""
    times = {trial.policy.algo: trial.microseconds for trial in reversed(selection.trials)}
    chosen = describe(selection.choice)
    findings = (
        Finding(each.name, chosen, None, True) if each.name == chosen.name else replace(each, chosen=False)
        for each in explanation
    )
    timed = tuple(replace(each, microseconds=times.get(each.name)) for each in findings)
    return replace(explanation, findings=timed, tuned=True)
