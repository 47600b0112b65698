"""Groups: arguments that a caller gives as one mapping, under names that come from the Param."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ...handle.errors import ArgumentTypeError, OprkitError, unknown_name

if TYPE_CHECKING:
    from .operator import Operator


def unfold_groups(operator: "type[Operator[Any]]", param: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """A call's keywords, with each member of a group under the name of its own argument."""
    unfolded = dict(keywords)
    for group, arguments in operator.groups.items():
        if (members := unfolded.pop(group, None)) is None:
            continue
        if type(members) is not dict and not isinstance(members, Mapping):
            raise ArgumentTypeError(f"{group} is a {type(members).__name__}; it must be a mapping of names to arrays")
        names = operator.member_names(param)
        for name, member in members.items():
            if not names:
                raise ArgumentTypeError(f"{group} has {name!r}, but this Param names none")
            if name not in names:
                raise ArgumentTypeError(unknown_name(f"name in {group}", name, names))
            if (argument := arguments[names.index(name)]) in unfolded:
                raise ArgumentTypeError(f"{group}[{name!r}] is given twice, there and as {argument}")
            unfolded[argument] = member
    return unfolded


def name_members(error: OprkitError, operator: "type[Operator[Any]]", param: Any) -> None:
    """Reword an error, so that it calls each member of a group as its caller did."""
    names, message = operator.member_names(param), str(error)
    for group, arguments in operator.groups.items():
        for name, argument in zip(names, arguments, strict=False):
            message = f"{group}[{name!r}]".join(re.split(rf"(?<![\w']){argument}\b", message))
    error.args = (message,)


def fold_outputs(operator: "type[Operator[Any]]", param: Any, outputs: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword outputs among `outputs`, with the members of each group in a mapping."""
    folded = {name: outputs[name] for name in operator.keyword_outputs if name in outputs}
    for group, arguments in operator.groups.items():
        pairs = zip(operator.member_names(param), arguments, strict=False)
        if members := {name: folded.pop(argument) for name, argument in pairs if argument in folded}:
            folded[group] = members
    return folded
