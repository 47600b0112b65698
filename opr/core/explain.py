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
    """An available algorithm, as it would run a problem."""

    name: str
    attribute: Attribute
    workspace_in_bytes: int
    config: Hashable
    parts: Mapping[str, "AlgorithmInfo"]
    """What its sub-operators would run, by role, in the order of `sub_policy`."""

    def __hash__(self) -> int:
        return hash((self.name, self.config))

    @property
    def policy(self) -> ExecutionPolicy:
        """The policy that pins exactly this."""
        return ExecutionPolicy(self.name, [part.policy for part in self.parts.values()], self.config)


def describe(choice: Choice) -> AlgorithmInfo:
    parts = {role: describe(part) for role, part in choice.parts_by_role.items()}
    return AlgorithmInfo(choice.algorithm.name, choice.attribute, choice.workspace_in_bytes, choice.args.config, parts)


@dataclass(frozen=True)
class Finding:
    name: str
    info: AlgorithmInfo | None
    """None if the algorithm is unavailable."""
    reason: str | None
    """Why it is unavailable, or outside the limit or attributes."""
    chosen: bool
    microseconds: float | None = None
    """Its best time when the problem, or one with similar lengths, was tuned."""

    @property
    def status(self) -> str:
        if self.info is None:
            return "unavailable"
        return "chosen" if self.chosen else "excluded" if self.reason else "available"


@dataclass(frozen=True)
class Explanation:
    """A finding for each algorithm, the most preferred first. Index it by name, or print it."""

    problem: str
    findings: tuple[Finding, ...]
    pinned: bool
    tuned: bool = False

    @property
    def chosen(self) -> str | None:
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
