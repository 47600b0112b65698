"""Problems on the command line: a spec file, or an operator and its `key=value` words."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from ..handle.base import Handle
from ..handle.errors import ArgumentError, OprkitError, UnknownNameError, unknown_name
from ..handle.registry import registry
from ..opr.core.tuning.rig import rig_of
from ..testing.case import Case
from ..testing.specs import SpecError, inline_case, load_specs

MAX_PROBLEM_BYTES = 256 << 30


def matching(cases: list[Case], text: str, source: object) -> list[Case]:
    found = [case for case in cases if text in str(case)]
    if not found:
        raise ArgumentError(f"{source} has no case{f' whose name contains {text!r}' if text else ''}")
    return found


def require_algorithms(names: list[str] | None, cases: list[Case], handle: Handle) -> None:
    known = {each.name: None for case in cases for each in registry.algorithms(case.operator, handle.device.kind)}
    for name in (name for name in names or () if name not in known):
        raise UnknownNameError(unknown_name(f"{handle.device.kind} algorithm of those cases", name, known))


def read_problems(words: list[str], match: str) -> list[Case]:
    first, *rest = words
    if not rest and (os.path.isfile(first) or not first.isidentifier()):
        return matching([case for case in load_specs(first) if not case.refused], match, first)
    fields = {}
    for word in rest:
        key, equals, value = word.partition("=")
        if not equals or key in fields:
            rule = "is given twice" if equals else "is not key=value; quote a tensor that has spaces"
            raise ArgumentError(f"{key!r} {rule}")
        fields[key] = value
    return [inline_case(first, fields)]


@contextmanager
def naming(words: list[str], case: Case) -> Iterator[None]:
    """Some mistakes in a file show only when its case is run."""
    try:
        yield
    except OprkitError as error:
        if not case.name:
            raise
        raise SpecError(f"{words[0]}: {case.operator.name}: case {case.name}: {error}") from error


def require_sane_size(case: Case) -> None:
    """No device holds more, so it is a slip in a shape."""
    sizes = {name: spec.layout.nbytes for name, spec in case.tensors.items() if spec and spec.layout}
    if (total := sum(sizes.values())) > MAX_PROBLEM_BYTES:
        raise ArgumentError(
            f"the tensors have {total >> 30:,} GiB, and {max(sizes, key=sizes.__getitem__)} is the largest; "
            f"the limit is {MAX_PROBLEM_BYTES >> 30} GiB"
        )


def trial_arguments(handle: Handle, case: Case) -> dict[str, object]:
    """Tensors where the case gives contents. The tuner makes up the rest, at full lengths."""
    return {**case.layouts(), **{name: rig_of(handle).copy_of(source) for name, source in case.stated_inputs().items()}}
