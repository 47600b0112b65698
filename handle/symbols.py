"""Numbers that record what is computed from them, so that ordinary code, run once, can be replayed on other numbers.

A Symbol has an example value and acts like it. Arithmetic gives new symbols. Whatever needs a real value, such as an
`if`, a hash or `int()`, gets the example's and leaves a guard: a condition under which the replay holds. Only text
leaves none, so text made of symbols is for messages alone.
"""

import math
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial, reduce
from typing import Any, NamedTuple, TypeVar, cast

from .bounds import (
    COMPARISONS,
    POLYNOMIAL,
    Bounds,
    Operation,
    Terms,
    bounds_of_result,
    bounds_shown_by,
    is_settled,
    terms_of_result,
)

F = TypeVar("F", bound=Callable[..., Any])

T = TypeVar("T")

_NUMBERS = (bool, int, float)


class Node(NamedTuple):
    """One assignment of the replay. An argument, such as an address, has no expression."""

    name: str
    expression: str | None = None
    operands: tuple["Node", ...] = ()
    moves: bool = False
    """Whether it depends on an address."""


class Expressions:
    """Shared by the traces of one replay, so that equal computations have equal names."""

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.objects: dict[str, Any] = {"__name__": __name__}
        """The replay's globals. Numbers alone are written into its source."""

    def name_of(self, thing: object) -> str:
        self.objects[name := f"o{id(thing)}"] = thing
        return name

    def spell(self, operand: Any, used: list[Node]) -> str:
        if type(operand) is Symbol and not operand.is_pinned:
            used.append(operand.node)
            return operand.node.name
        if type(operand := example(operand)) is tuple:
            return f"({''.join(f'{self.spell(each, used)}, ' for each in operand)})"
        return f"({operand!r})" if type(operand) in _NUMBERS and math.isfinite(operand) else self.name_of(operand)


class Trace:
    def __init__(self, expressions: Expressions, has_sizes: bool) -> None:
        self.expressions, self.has_sizes = expressions, has_sizes
        self.guards: dict[str, tuple[Node, bool]] = {}
        self._symbols: dict[str, Symbol] = {}
        """By the names of their nodes."""

    def numbers(self, values: Sequence[Any]) -> Any:
        """All of them as one symbol, for `lifted` functions."""
        return self._symbol(Node("numbers"), values)

    def number(self, index: int, value: object) -> Any:
        symbol = self._symbol(Node(f"n{index}", f"numbers[{index}]"), value)
        symbol.is_always_int = type(value) is int
        return symbol

    def address(self, index: int, value: int) -> Any:
        symbol = self._symbol(Node(f"a{index}", moves=True), value)
        symbol.is_always_int = True
        return symbol

    def _symbol(self, node: Node, value: object) -> "Symbol":
        return self._symbols.setdefault(node.name, Symbol(self, node, value))

    def apply(self, template: str, operands: tuple[Any, ...], value: object) -> Any:
        used: list[Node] = []
        text, nodes = (
            template.format(*(self.expressions.spell(each, used) for each in operands)),
            self.expressions.nodes,
        )
        if not used:
            return value
        if text not in nodes:
            nodes[text] = Node(f"t{len(nodes)}", text, tuple(used), any(each.moves for each in used))
        return self._symbol(nodes[text], value)

    def simplify(self, result: Any, terms: Terms | None) -> Any:
        """A quicker way to the same integer, if its terms show one."""
        if terms is None:
            return result
        if not (products := [names for names in terms if names]):
            return result.value
        if len(products) == 1:
            factors, scale, offset = [self._symbols[name] for name in products[0]], terms[products[0]], terms.get(())
            template = " * ".join(["{}"] * len(factors)) + f" * {scale}" * (scale != 1) + f" + {offset}" * bool(offset)
            result = factors[0] if template == "{}" else self.apply(template, (*factors,), result.value)
        if type(result) is Symbol:
            result.terms = terms
        return result


current_trace: ContextVar[Trace | None] = ContextVar("current_trace", default=None)


class UntraceableError(Exception):
    """Ends a trace at code that has not agreed to be given symbols."""


def is_tracing_sizes() -> bool:
    """If not, at most addresses are symbols."""
    trace = current_trace.get()
    return trace is not None and trace.has_sizes


class Symbol:
    __slots__ = ("bounds", "is_always_int", "is_pinned", "narrows", "node", "terms", "trace", "value")
    __array_ufunc__ = None  # NumPy's scalars then leave their arithmetic with it to the methods here

    def __init__(self, trace: Trace, node: Node, value: Any) -> None:
        self.trace, self.node, self.value, self.is_pinned = trace, node, value, False
        self.bounds, self.is_always_int = Bounds(), False
        """The latter if it is an int in every replay, as the larger of an int and a float is not."""
        self.terms: Terms = {(node.name,): 1}
        self.narrows: tuple[Symbol, Bounds] | None = None
        """For a comparison, what a guard on it shows of its left side."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # so that `isinstance` takes the branch that the value would
        return type(self.value)

    def __bool__(self) -> bool:
        if not self.is_pinned and self.bounds.low <= 0:
            self.trace.guards[self.node.name] = self.node, bool(self.value)
            self.is_pinned = type(self.value) is bool
            if self.narrows:
                self.narrows[0].narrow(self.narrows[1])
        return bool(self.value)

    def narrow(self, bounds: Bounds) -> None:
        self.bounds = self.bounds.meet(bounds)
        self.is_pinned |= self.bounds.low == self.bounds.high

    def __index__(self) -> int:
        return operator.index(pinned(self))

    def __int__(self) -> int:
        return int(pinned(self))

    def __float__(self) -> float:
        return float(pinned(self))

    def __hash__(self) -> int:
        return hash(pinned(self))

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, style: str) -> str:
        return format(self.value, style)

    def __neg__(self) -> Any:
        return _refined(self.trace.apply("-{}", (self,), -self.value), operator.sub, 0, self)

    def __abs__(self) -> Any:
        return self.trace.apply("abs({})", (self,), abs(self.value))

    def __round__(self) -> Any:
        return self.trace.apply("round({})", (self,), round(self.value))

    def bit_length(self) -> Any:
        return self.trace.apply("{}.bit_length()", (self,), self.value.bit_length())

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return operator.floordiv(self, other), operator.mod(self, other)


def _are_integers(left: Any, right: Any) -> bool:
    return all(each.is_always_int if type(each) is Symbol else type(each) is int for each in (left, right))


def _bounds_of(number: Any) -> Bounds:
    is_free = type(number) is Symbol and not number.is_pinned
    return number.bounds if is_free else Bounds(example(number), example(number))


def _terms_of(number: Any) -> Terms:
    return number.terms if type(number) is Symbol and not number.is_pinned else {(): example(number)}


def _refined(result: Any, operation: Operation, left: Any, right: Any) -> Any:
    """With what is known of the operands, if they are integers."""
    if type(result) is not Symbol or not _are_integers(left, right):
        return result
    if operation in POLYNOMIAL:
        result = result.trace.simplify(result, terms_of_result(operation, _terms_of(left), _terms_of(right)))
    if type(result) is Symbol:
        result.is_always_int = type(result.value) is int and operation is not operator.__pow__
        result.narrow(bounds_of_result(operation, _bounds_of(left), _bounds_of(right)))
        if operation in COMPARISONS and type(left) is Symbol and type(right) is int:
            result.narrows = left, bounds_shown_by(operation, left.bounds, right, bool(result.value))
    return result


def _binary(name: str, sign: str, is_reflected: bool) -> Callable[[Symbol, Any], Any]:
    compute = getattr(operator, f"__{name}__")
    neutral = {"add": 0, "sub": 0, "or": 0, "mul": 1, "floordiv": 1}.get(name)

    def method(self: Symbol, other: Any) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        own = self if type(other) is Symbol or type(other) in _NUMBERS else pinned(self)
        operands = (other, own) if is_reflected else (own, other)
        value = compute(*map(example, operands))
        is_zero = name == "mul" and type(other) is int is type(self.value) and other == 0
        if own is not self or is_zero or (other is self and type(self.value) is int and compute in COMPARISONS):
            return value
        is_neutral = type(other) is int and other == neutral and (not is_reflected or name in ("add", "or", "mul"))
        if is_neutral and self.is_always_int:
            return self
        if _are_integers(*operands) and is_settled(compute, *map(_bounds_of, operands)):
            return value
        return _refined(self.trace.apply(f"{{}} {sign} {{}}", operands, value), compute, *operands)

    return method


_ARITHMETIC = "add+ sub- mul* truediv/ floordiv// mod% pow** lshift<< rshift>> and& or| xor^"
for _operation in f"{_ARITHMETIC} eq== ne!= lt< le<= gt> ge>=".split():
    _name = "".join(letter for letter in _operation if letter.isalpha())
    setattr(Symbol, f"__{_name}__", _binary(_name, _operation[len(_name) :], is_reflected=False))
    if _operation in _ARITHMETIC.split():
        setattr(Symbol, f"__r{_name}__", _binary(_name, _operation[len(_name) :], is_reflected=True))


def example(number: Any) -> Any:
    """Its value, with no guard. It is for messages."""
    return number.value if type(number) is Symbol else number


def pinned(number: Any) -> Any:
    """Its value. The replay then holds only for that one."""
    if type(number) is Symbol and not number.is_pinned:
        bool(number.trace.apply("{} == {}", (number, number.value), True))
        number.is_pinned = True
    return example(number)


def _examples(operand: Any) -> Any:
    return tuple(map(_examples, operand)) if type(operand) is tuple else example(operand)


def lifted(function: F) -> F:
    """Decorate a pure function of numbers and tuples, so that a `traceable` algorithm can call it on symbolic sizes.

    The function always receives real values, and a replay calls it again. It may therefore branch and use `math` or
    NumPy without narrowing the sizes that a trace serves. It takes positional arguments only. If it is annotated to
    return `int`, it must always do so.
    """
    gives_ints = getattr(function, "__annotations__", {}).get("return") is int

    def call(*operands: Any) -> Any:
        if (trace := current_trace.get()) is None:
            return function(*operands)
        template = f"{trace.expressions.name_of(function)}({'{}, ' * len(operands)})"
        if type(result := trace.apply(template, operands, function(*_examples(operands)))) is Symbol and gives_ints:
            result.is_always_int = True
        return result

    call.__doc__ = function.__doc__
    return cast(F, call)


@lifted
def _cheapest(costs: tuple[float, ...]) -> int:
    return costs.index(min(costs))


def cheapest_first(options: Sequence[T], cost: Callable[[T], float]) -> list[T]:
    """Return `options` sorted by `cost`, for a `traceable` algorithm's `configs`.

    Unlike with `sorted`, a trace stays valid for all sizes at which the same option is cheapest. So nothing may depend
    on the order of the rest.
    """
    costs = tuple(map(cost, options))
    pinned(_cheapest(costs) if costs else None)
    return [options[index] for index in sorted(range(len(costs)), key=lambda index: example(costs[index]))]


def _extreme(function: F, sign: str) -> F:
    """Like `lifted`, but the replay compares the numbers by itself, in a fifth of the time of a call."""
    template, of_tuple = f"{{1}} if {{1}} {sign} {{0}} else {{0}}", lifted(function)

    def of_pair(trace: Trace, left: Any, right: Any) -> Any:
        value = function(example(left), example(right))
        if _are_integers(left, right):
            for low, high in ((left, right), (right, left)):
                if low is high or _bounds_of(low).high <= _bounds_of(high).low:
                    return low if function is min else high
        return _refined(trace.apply(template, (left, right), value), function, left, right)

    def call(*operands: Any) -> Any:
        if (trace := current_trace.get()) is None or len(operands) < 2:
            return of_tuple(*operands)
        return reduce(partial(of_pair, trace), operands)

    return cast(F, call)


minimum = _extreme(min, "<")
"""`min` of numbers, for a `traceable` algorithm: the trace holds whichever is smallest."""
maximum = _extreme(max, ">")
"""`max` of numbers, for a `traceable` algorithm: the trace holds whichever is largest."""
gcd = lifted(math.gcd)
"""`math.gcd`, for a `traceable` algorithm: the trace holds for any operands."""

# The API reference reads the strings above, and help() these.
minimum.__doc__ = "`min` of numbers, for a `traceable` algorithm: the trace holds whichever is smallest."
maximum.__doc__ = "`max` of numbers, for a `traceable` algorithm: the trace holds whichever is largest."
gcd.__doc__ = "`math.gcd`, for a `traceable` algorithm: the trace holds for any operands."
