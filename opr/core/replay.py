"""Traces of calls, as one generated function that only checks and sets numbers.

`resize(*numbers)` takes a signature's sizes and scales. If a trace's guards hold, it packs the kernels' parameters, and
gives `move` and the makers of the outputs. `move(*addresses)` then writes the launch, and gives the function that
runs it. Either gives None if a guard fails.
"""

import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ...handle.cuda.launch import KernelLaunch
from ...handle.symbols import Expressions, Node, Trace

Run = Callable[[object], None]
"""Takes the call's `stream`."""
Move = Callable[..., Run | None]
Guard = tuple[Node, bool]


class _Path(NamedTuple):
    guards: list[Guard]
    """Those on sizes and scales."""
    needs: list[Node]
    lines: list[str]


def _define(nodes: Iterable[Node], known: set[str], moves: bool) -> list[str]:
    """The assignments that these nodes need, of those that depend on addresses or of the others."""
    lines = []
    for node in nodes:
        if node.expression and node.name not in known and (node.moves or not moves):
            known.add(node.name)
            lines += _define(node.operands, known, moves)
            lines += [f"{node.name} = {node.expression}"] if node.moves == moves else []
    return lines


def _test(guard: Guard, known: set[str], holds: bool) -> list[str]:
    node, truth = guard
    condition = node.expression if node.expression and node.name not in known else node.name
    return [*_define(node.operands, known, node.moves), f"if {'' if truth == holds else 'not '}({condition}):"]


def _indented(lines: Iterable[str]) -> list[str]:
    return [f" {line}" for line in lines]


def _branch(paths: Sequence[_Path], depth: int, known: set[str]) -> list[str]:
    """Traces agree up to the first guard that came out differently, so they form a tree."""
    lines = []
    while paths := [path for path in paths if depth <= len(path.guards)]:
        groups: dict[tuple[str, bool], list[_Path]] = {}
        for path in (path for path in paths if depth < len(path.guards)):
            groups.setdefault((path.guards[depth][0].name, path.guards[depth][1]), []).append(path)
        ended = [path for path in paths if depth == len(path.guards)]
        paths = [] if ended else groups.popitem()[1]
        for group in groups.values():
            lines += _test(group[0].guards[depth], known, holds=True)
            lines += _indented(_branch(group, depth + 1, set(known)))
        if ended:
            return lines + _define(ended[-1].needs, known, moves=False) + ended[-1].lines
        lines += [*_test(paths[0].guards[depth], known, holds=False), " return None"]
        depth += 1
    return lines


class Replay:
    def __init__(self, numbers: int) -> None:
        self.expressions = Expressions()
        self.paths: list[_Path] = []
        self.resize: Callable[..., tuple[Move, tuple[Any, ...]] | None] = lambda *numbers: None
        self._header = f"def resize({', '.join(f'n{index}' for index in range(numbers))}):"

    def add(self, trace: Trace, addresses: int, kernels: Sequence[KernelLaunch], run: Run, makers: object) -> None:
        """The trace's inputs are named n0, n1, … and a0, a1, …. Its kernels become the replay's own."""
        name_of, needs, known = self.expressions.name_of, list[Node](), set[str]()
        packing, writing, moving = [], [], [guard for guard in trace.guards.values() if guard[0].moves]
        for guard in moving:
            writing += [*_test(guard, known, holds=False), " return None"]
        needs += [node for node, _ in moving]
        for index, kernel in enumerate(kernels):
            fixed, code, values, end = bytes(kernel.memory), "<", list[Any](), 0
            writing.append(f"{name_of(kernel.memory)}[:] = block{index}")
            for offset, kind, symbol in sorted(kernel.symbols, key=lambda each: each[0]):
                if symbol.node.moves:
                    writing += _define([symbol.node], known, moves=True)
                    writing.append(self._write(kernel, offset, kind, self.expressions.spell(symbol, needs)))
                else:
                    code, values = f"{code}{offset - end}s{kind}", [*values, fixed[end:offset], symbol]
                    end = offset + struct.calcsize(kind)
            pack = struct.Struct(f"{code}{len(fixed) - end}s").pack
            packing.append(f"block{index} = {name_of(pack)}{self.expressions.spell((*values, fixed[end:]), needs)}")
        # What `move` reads are its defaults, which are quicker to bind than a closure's cells.
        kept = dict.fromkeys([*_fixed_operands(needs), *(f"block{index}" for index in range(len(kernels)))])
        parameters = [*(f"a{index}" for index in range(addresses)), *(f"{name}={name}" for name in kept)]
        lines = [*packing, f"def move({', '.join(parameters)}):", *_indented([*writing, f"return {name_of(run)}"])]
        lines.append(f"return move, {self.expressions.spell(makers, needs)}")
        paths = [*self.paths, _Path([guard for guard in trace.guards.values() if not guard[0].moves], needs, lines)]
        source = "\n".join([self._header, *_indented(_branch(paths, 0, set()))])
        exec(compile(source, "<oprkit replay>", "exec"), self.expressions.objects)
        self.paths, self.resize = paths, self.expressions.objects["resize"]

    def _write(self, kernel: KernelLaunch, offset: int, kind: str, value: str) -> str:
        name_of = self.expressions.name_of
        if kind == "Q":
            return f"{name_of(kernel.words)}[{offset // 8}] = {value}"
        return f"{name_of(struct.Struct(f'<{kind}').pack_into)}({name_of(kernel.memory)}, {offset}, {value})"


def _fixed_operands(nodes: Iterable[Node]) -> Iterable[str]:
    """Of the nodes that depend on addresses, what they read that does not."""
    for node in (node for node in nodes if node.moves):
        yield from (each.name for each in node.operands if not each.moves)
        yield from _fixed_operands(node.operands)
