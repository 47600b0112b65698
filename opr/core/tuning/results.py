"""What tuning found, and its stored form."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..policy import ExecutionPolicy

OUT_OF_MEMORY = "there is no memory for its workspace"
MAX_POLICY_DEPTH = 32


@dataclass(frozen=True)
class Trial:
    """The measurement of one candidate in tuning.

    Attributes:
        label: Its algorithm and configuration, and each sub-operator that is not left to the heuristic, as text.
        policy: The `ExecutionPolicy` that pins it.
        workspace_in_bytes: The workspace that it needs.
        microseconds: The time of one run, or None if it was rejected. On a GPU it is device time, with a cold L2 cache.
        rejection: Why it was rejected, such as a wrong result; else None.
    """

    label: str
    policy: ExecutionPolicy
    workspace_in_bytes: int
    microseconds: float | None
    rejection: str | None = None


@dataclass(frozen=True)
class Tuning:
    """The result of `Operator.tune`. It prints as a table.

    Attributes:
        problem: The operator, its settings, the device and the layouts, as text.
        trials: Every candidate, the winner first and the rejected last.
        heuristic: The trial of what the heuristic would have chosen.
    """

    problem: str
    trials: tuple[Trial, ...]
    heuristic: Trial

    @property
    def best(self) -> Trial:
        """The winning trial."""
        return self.trials[0]

    def __str__(self) -> str:
        lines = [self.problem]
        for trial in self.trials:
            time = "rejected" if trial.microseconds is None else f"{trial.microseconds:,.1f} µs"
            notes = (trial.label, trial.rejection, "the heuristic's choice" if trial is self.heuristic else None)
            lines.append(f"  {time:>14}  {'; '.join(note for note in notes if note)}")
        return "\n".join(lines)

    __repr__ = __str__


class TuningRecord(NamedTuple):
    """One result in a `TuningCache`. All fields but `trials` make up its key.

    Attributes:
        device: The device that was measured: for a GPU, its name and SM count.
        operator: The operator's name.
        problem: The settings and layouts, as text. A length after `~` is rounded up to a power of two.
        scope: The workspace limit and the attributes; empty if there were none.
        versions: Digests of the algorithms' sources, and the versions of the driver and the libraries.
        trials: The candidates that were not rejected, the winner first.
    """

    device: str
    operator: str
    problem: str
    scope: str
    versions: str
    trials: tuple[Trial, ...]


def _policy_to_json(policy: ExecutionPolicy) -> dict[str, Any] | None:
    if policy.algo is None:
        return None
    config = None if policy.config is None else str(policy.config)
    return {"algo": policy.algo, "config": config, "sub_policy": list(map(_policy_to_json, policy.sub_policy))}


def _policy_from_json(data: Any, depth: int = 1) -> ExecutionPolicy:
    if data is None:
        return ExecutionPolicy()
    if depth > MAX_POLICY_DEPTH:
        raise ValueError(f"its sub_policy is nested deeper than the limit of {MAX_POLICY_DEPTH}")
    return ExecutionPolicy(data["algo"], [_policy_from_json(x, depth + 1) for x in data["sub_policy"]], data["config"])


def trial_to_json(trial: Trial) -> dict[str, Any]:
    return vars(trial) | {"policy": _policy_to_json(trial.policy)}


def record_to_json(record: TuningRecord) -> dict[str, Any]:
    return record._asdict() | {"trials": list(map(trial_to_json, record.trials))}


def trials_from_json(data: Any) -> tuple[Trial, ...]:
    """Raises ValueError for anything but a list of timed trials."""
    try:
        trials = tuple(
            Trial(
                str(x["label"]), _policy_from_json(x["policy"]), int(x["workspace_in_bytes"]), float(x["microseconds"])
            )
            for x in data
        )
    except KeyError as error:
        raise ValueError(f"a trial or its policy lacks {error}") from None
    except (TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"a trial has a value of the wrong kind: {error}") from None
    if not trials or not all(trial.policy.algo and math.isfinite(trial.microseconds or 0) for trial in trials):
        raise ValueError("it needs trials, each with an algorithm and a time")
    "".join(trial.label for trial in trials).encode()  # half a character could not be printed
    return trials
