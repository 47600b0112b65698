"""Traces of calls, as generated functions that only check and set numbers.

A path takes a signature's sizes and scales. If its trace's guards hold, it gives `move` and the makers of the outputs.
`move(*addresses)` then packs the kernels' parameters and gives the function that runs them, or None if a guard on the
addresses fails or a field cannot hold its number.
"""

import re
import struct
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ...handle.cuda.launch import KernelLaunch
from ...handle.symbols import Expressions, Node, Trace

Run = Callable[[object], None]
"""Takes the call's `stream`."""
Move = Callable[..., Run | None]
Resized = tuple[Move, Any, bool]
"""With the makers, and whether any argument is on loan."""
Guard = tuple[Node, bool]

_NAME = re.compile(r"\b[nt]\d+\b")
_MISFITS = struct.error, OverflowError
_LONGEST_FOLDED = 200  # characters, which keeps brackets within the depth that Python parses


@dataclass(slots=True)
class _Path:
    resize: Callable[..., Any]
    """For a guard that fails, it gives that one's place in `guards`."""
    guards: list[Guard]
    exits: dict[int, "_Path"]
    """By such a place, the path that goes on from there."""


def _define(nodes: Iterable[Node], known: set[str], moves: bool) -> list[str]:
    """The assignments that these nodes need, of those that depend on addresses or of the others."""
    lines = []
    for node in nodes:
        if node.expression and node.name not in known and (node.moves or not moves):
            known.add(node.name)
            lines += _define(node.operands, known, moves)
            lines += [f"{node.name} = {node.expression}"] if node.moves == moves else []
    return lines


def _check(guard: Guard, known: set[str], failure: int | None) -> list[str]:
    node, truth = guard
    condition = node.expression if node.expression and node.name not in known else node.name
    return [*_define(node.operands, known, node.moves), f"if {'not ' * truth}({condition}): return {failure}"]


def _fold(lines: list[str]) -> Iterable[str]:
    """Writes each value that is read once where it is read, which spares Python a variable."""
    mentions, folded = Counter(_NAME.findall(" ".join(lines))), dict[str, str]()
    for line in lines:
        line = _NAME.sub(lambda name: folded.get(name[0], name[0]), line)
        name, _, expression = line.strip().partition(" = ")
        if mentions[name] == 2 and len(expression) <= _LONGEST_FOLDED:
            folded[name] = f"({expression})"
        else:
            yield line


class Replay:
    """Its traces agree up to a guard that came out differently, so their paths form a tree."""

    def __init__(self) -> None:
        self.expressions, self.paths = Expressions(), 0
        self._root = _Path(lambda numbers: 0, [], {})

    def resize(self, numbers: Sequence[Any]) -> Resized | None:
        path: _Path | None = self._root.exits.get(0)
        while path and type(found := path.resize(numbers)) is int:
            path = path.exits.get(found)
        return found if path else None

    def add(
        self,
        trace: Trace,
        numbers: Sequence[Any],
        addresses: int,
        kernels: Sequence[KernelLaunch],
        run: Run,
        makers: Any,
        has_loans: bool,
    ) -> None:
        """For numbers that no path serves."""
        parent, passed = self._root, set[tuple[str, bool]]()
        while True:
            place = parent.resize(numbers)
            passed.update((node.name, truth) for node, truth in parent.guards[:place])
            if place not in parent.exits:
                break
            parent = parent.exits[place]
        guards = [each for each in trace.guards.values() if not each[0].moves and (each[0].name, each[1]) not in passed]
        known, needs = set[str](), list[Node]()
        lines = [line for index, guard in enumerate(guards) for line in _check(guard, known, index)]
        ending = self._ending(trace, addresses, kernels, run, needs)
        ending.append(f"return move, {self.expressions.spell(makers, needs)}, {has_loans}")
        body = _fold([*lines, *_define(needs, known, moves=False), *ending])
        source = "\n ".join(["def resize(numbers):", *body])
        exec(compile(source, "<oprkit replay>", "exec"), self.expressions.objects)
        parent.exits[place] = _Path(self.expressions.objects["resize"], guards, {})
        self.paths += 1

    def _ending(
        self, trace: Trace, addresses: int, kernels: Sequence[KernelLaunch], run: Run, needs: list[Node]
    ) -> list[str]:
        """The lines that define `move`. What it reads is added to `needs`."""
        name_of, known, packed = self.expressions.name_of, set[str](), list[Node]()
        moving = [guard for guard in trace.guards.values() if guard[0].moves]
        checking = [line for guard in moving for line in _check(guard, known, None)]
        packing = [self._packing(kernel, packed) for kernel in kernels]
        # What `move` reads are its defaults, which are quicker to bind than a closure's cells.
        kept = {node.name: node for node in _fixed_parts([*(node for node, _ in moving), *packed])}
        needs += kept.values()
        parameters = [*(f"a{index}" for index in range(addresses)), *(f"{name}={name}" for name in kept)]
        body = [*checking, *_define(packed, known, moves=True), *packing, f"return {name_of(run)}"]
        return [
            f"def move({', '.join(parameters)}):",
            " try:",
            *(f"  {line}" for line in body),
            f" except {name_of(_MISFITS)}: return None",
        ]

    def _packing(self, kernel: KernelLaunch, used: list[Node]) -> str:
        """One call writes all its bytes, in less time than a few stores take."""
        fixed, code, values, end = bytes(kernel.memory), "<", list[Any](), 0
        fields = sorted((each for each in kernel.symbols if not each[2].is_pinned), key=lambda each: each[0])
        for offset, kind, symbol in (*fields, (len(fixed), "", None)):
            gaps = [gap] if any(gap := fixed[end:offset]) else []  # zeros need no argument
            code += f"{len(gap)}{'s' if gaps else 'x'}{kind}"
            values += [*gaps, symbol] if kind else gaps
            end = offset + struct.calcsize(kind)
        pack = self.expressions.name_of(struct.Struct(code).pack_into)
        return f"{pack}{self.expressions.spell((kernel.memory, 0, *values), used)}"


def _fixed_parts(nodes: Iterable[Node]) -> Iterable[Node]:
    """Those that depend on no address, and what the others read that does not."""
    for node in nodes:
        yield from _fixed_parts(node.operands) if node.moves else (node,)
