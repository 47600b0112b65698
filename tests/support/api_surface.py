"""The public API as data. Run this file with a release installed to print that release's record."""

import dataclasses
import dis
import inspect
from enum import Enum
from itertools import takewhile
from pathlib import Path

import torch
import typer
import yaml

import oprkit
import oprkit.testing
import oprkit.torch
from oprkit.cli import app

FLASH_MODULES = (oprkit.torch.flash_attn, oprkit.torch.flash_attn_3, oprkit.torch.vllm_flash_attn)
MODULES = (oprkit.extend, oprkit, oprkit.functional, oprkit.torch, *FLASH_MODULES, oprkit.testing)
HEADER = """\
# What programs may rely on, as printed by tests/support/api_surface.py. In later releases:
#   signatures  keep these parameters, and may gain some that have defaults
#   exactly     stay as they are
#   at_least    may grow
#   at_most     may shrink
"""


def _is_own(thing):
    return getattr(thing, "__module__", "").startswith("oprkit")


def _show(value):
    if isinstance(value, Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, Path):
        return f"<{value.name}>"
    return "<object>" if " at 0x" in repr(value) else repr(value)


def parameters(function):
    """As they are written in a `def`, with `/` and `*`."""
    given, written = list(inspect.signature(function).parameters.values()), []
    for each in given:
        if each.kind is each.KEYWORD_ONLY and not any(earlier.startswith("*") for earlier in written):
            written.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        written.append(stars + each.name + ("" if each.default is each.empty else f"={_show(each.default)}"))
    if unnamed := sum(each.kind is each.POSITIONAL_ONLY for each in given):
        written.insert(unnamed, "/")
    return written


def _instance_attributes(cls):
    if dataclasses.is_dataclass(cls):
        return {field.name for field in dataclasses.fields(cls)}
    steps = dis.get_instructions(cls.__init__) if inspect.isfunction(vars(cls).get("__init__")) else ()
    return {step.argval for step in steps if step.opname == "STORE_ATTR"}


class Surface:
    """With `inherited=False`, a class leaves out what it has from a base that is listed itself."""

    def __init__(self, inherited=True):
        self.signatures, self.exactly, self.at_least, self.at_most = {}, {}, {}, {}
        exported = {f"{each.__name__}.{name}": getattr(each, name) for each in MODULES for name in each.__all__}
        self._classes = [thing for thing in exported.values() if inspect.isclass(thing)]
        self._inherited = inherited
        self.at_least |= {module.__name__: sorted(module.__all__) for module in MODULES}
        for name, thing in exported.items():
            if inspect.isclass(thing):
                self._add_class(name, thing)
            elif inspect.isfunction(thing):
                self.signatures[name] = parameters(thing)
        self._add_torch_ops()
        self._add_command("oprkit", typer.main.get_command(app))

    def _add_class(self, name, cls):
        bases = [base for base in cls.__mro__[1:] if base in self._classes or base.__module__ == "builtins"]
        if names := [base.__name__ for base in bases if base is not object]:
            self.at_least[f"{name} bases"] = names
        if issubclass(cls, Enum):
            self.exactly |= {f"{name}.{key}": member.value for key, member in cls.__members__.items()}
            return
        if issubclass(cls, tuple):
            self.exactly[f"{name} fields"] = list(cls._fields)
        if cls in (oprkit.Operator, oprkit.Algorithm, oprkit.ComposedAlgorithm):
            self.at_most[f"{name} abstract methods"] = sorted(cls.__abstractmethods__)
        elif issubclass(cls, oprkit.Operator):
            self._add_operator(name, cls)
        owners = [
            owner
            for owner in cls.__mro__
            if _is_own(owner) and (self._inherited or not any(issubclass(base, owner) for base in bases))
        ]
        self._add_members(name, cls, owners)

    def _add_members(self, name, cls, owners):
        members = {member for owner in owners for member in (*vars(owner), *_instance_attributes(owner))}
        attributes, writable = [], []
        for member in sorted(members):
            if member.startswith("_") and not member.endswith("__"):
                continue
            found = inspect.getattr_static(cls, member, None)
            if inspect.isfunction(found) or isinstance(found, classmethod | staticmethod):
                if member in ("__init__", "__new__", "__call__") or not member.startswith("_"):
                    self.signatures[f"{name}.{member}"] = parameters(getattr(cls, member))
                elif member in ("__len__", "__iter__", "__getitem__", "__bool__", "__dlpack__", "__dlpack_device__"):
                    attributes.append(member)
            elif not member.startswith("_"):
                attributes.append(member)
                if isinstance(found, property) and found.fset:
                    writable.append(member)
        if attributes:
            self.at_least[f"{name} attributes"] = attributes
        if writable:
            self.at_least[f"{name} setters"] = writable

    def _add_operator(self, name, cls):
        # Outputs follow the inputs by position, and come back as a tuple, so neither may grow.
        self.exactly |= {f"{name}.{side}": list(getattr(cls, side)) for side in ("inputs", "outputs")}
        for kind in ("aliases", "keyword_inputs", "optional"):
            if names := getattr(cls, kind):
                self.at_least[f"{name}.{kind}"] = list(names)
        self.signatures[f"{name}.Param"] = parameters(cls.Param.__init__)[1:]
        if cls.Param.aliases:
            self.at_least[f"{name}.Param.aliases"] = [f"{alias}={field}" for alias, field in cls.Param.aliases.items()]

    def _add_torch_ops(self):
        for qualified in sorted(torch._C._dispatch_get_all_op_names()):
            if qualified.startswith("oprkit::"):
                schema = getattr(torch.ops.oprkit, qualified.removeprefix("oprkit::")).default._schema
                arguments, _, results = str(schema).removeprefix(f"{qualified}(").partition(") -> ")
                self.signatures[qualified], self.exactly[f"{qualified} returns"] = arguments.split(", "), results

    def _add_command(self, name, command):
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        options = [each for each in command.params if each not in arguments]
        self.signatures[f"$ {name}"] = [
            "*" * (each.nargs < 0) + each.name + ("" if each.required else f"={_show(each.default)}")
            for each in arguments
        ]
        self.at_most[f"$ {name} required options"] = [each.opts[0] for each in options if each.required]
        self.at_least[f"$ {name} options"] = [
            flag + ("" if each.is_flag else f" VALUE={_show(each.default)}")
            for each in options
            for flag in (*each.opts, *each.secondary_opts)
        ]
        for word, subcommand in getattr(command, "commands", {}).items():
            self._add_command(f"{name} {word}", subcommand)

    def as_dict(self):
        return {rule: getattr(self, rule) for rule in ("signatures", "exactly", "at_least", "at_most")}


def _split(written):
    """What can be given by position, and what can be given by name."""
    first_named = written.index("/") + 1 if "/" in written else 0
    ordered = [each for each in takewhile(lambda each: not each.startswith("*"), written) if each != "/"]
    named = [each for each in written[first_named:] if not each.startswith("*")]
    return ordered, named


def _still_serves(old, new, name_counts=True):
    (old_name, _, old_default), (new_name, _, new_default) = old.partition("="), new.partition("=")
    return (old_name == new_name or not name_counts) and old_default in ("", new_default)


def takes_every_call(old, new):
    """Whether each call that fits the parameters `old` means the same to `new`."""
    (old_ordered, old_named), (new_ordered, new_named) = _split(old), _split(new)

    def has_rest(written, stars):
        return any(each != "*" and len(each) - len(each.lstrip("*")) == stars for each in written)

    added = {*new_ordered[len(old_ordered) :], *(set(new_named) - set(new_ordered))}
    return (
        len(new_ordered) >= len(old_ordered)
        and all(_still_serves(a, b, a in old_named) for a, b in zip(old_ordered, new_ordered, strict=False))
        and all(any(_still_serves(a, b) for b in new_named) for a in old_named)
        and all("=" in each or each in old_named for each in added)
        and (not has_rest(old, 1) or (has_rest(new, 1) and len(new_ordered) == len(old_ordered)))
        and has_rest(new, 2) >= has_rest(old, 2)
    )


RULES = {
    "signatures": takes_every_call,
    "exactly": lambda old, new: old == new,
    "at_least": lambda old, new: set(old) <= set(new),
    "at_most": lambda old, new: set(old) >= set(new),
}

if __name__ == "__main__":
    record = Surface(inherited=False).as_dict()
    print(HEADER + yaml.safe_dump(record, default_flow_style=None, sort_keys=False, width=120), end="")
