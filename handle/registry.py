"""Which operators and algorithms exist, by name."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from .changes import changes
from .errors import ArgumentError, UnknownNameError, unknown_name

if TYPE_CHECKING:
    from ..opr.core.algorithm import Algorithm, Unavailable
    from ..opr.core.operator import Operator


def is_built_in(thing: object) -> bool:
    """Of a class or an instance: whether it is oprkit's own, and no plugin's."""
    return thing.__module__.partition(".")[0] == __name__.partition(".")[0]


class Registry:
    def __init__(self) -> None:
        self._operators: dict[str, type[Operator[Any]]] = {}
        self._algorithms: dict[tuple[str, str], list[tuple[int, Algorithm[Any]]]] = {}
        self.generation = 0
        """Grows with each new algorithm, which outdates the choices made before it."""
        self.libraries: dict[str, Callable[[], str | Unavailable]] = {}
        """For each vendor library that GPU algorithms call, a function that gives its version."""

    @contextmanager
    def undoing_failure(self, spared: Callable[[type], bool]) -> Iterator[None]:
        """If the body raises, take back what it registered, but for the classes that are `spared`."""
        operators, algorithms = dict(self._operators), [each for ranked in self._algorithms.values() for each in ranked]
        try:
            yield
        except BaseException:
            self._operators = {name: x for name, x in self._operators.items() if name in operators or spared(x)}
            for ranked in self._algorithms.values():
                ranked[:] = [each for each in ranked if each in algorithms or spared(type(each[1]))]
            raise

    def add_operator(self, operator: "type[Operator[Any]]") -> None:
        names = (operator.name, *operator.aliases)
        for name in names:
            if name in self._operators:
                raise ArgumentError(f"an operator named {name!r} is already registered")
        self._operators.update(dict.fromkeys(names, operator))

    def add_algorithm(self, operator: object, kinds: tuple[str, ...], algorithm: "Algorithm[Any]", rank: int) -> None:
        owner = self.operator(operator)
        for kind in kinds:
            if any(other.name == algorithm.name for other in self.algorithms(owner, kind)):
                raise ArgumentError(f"{owner.name} already has a {kind} algorithm named {algorithm.name!r}")
        for kind in kinds:
            ranked = self._algorithms.setdefault((owner.name, kind), [])
            ranked.append((rank, algorithm))
            ranked.sort(key=lambda entry: -entry[0])
        self.generation += 1
        changes.note()

    def operator(self, name_or_class: object) -> "type[Operator[Any]]":
        name = getattr(name_or_class, "name", None) if isinstance(name_or_class, type) else name_or_class
        if not isinstance(name, str) or name not in self._operators:
            raise UnknownNameError(unknown_name("operator", name_or_class, sorted(self._operators)))
        return self._operators[name]

    def has_operator(self, name: str) -> bool:
        return name in self._operators

    def operators(self) -> "list[type[Operator[Any]]]":
        return list(dict.fromkeys(self._operators.values()))

    def algorithms(self, operator: "type[Operator[Any]]", kind: str) -> "list[Algorithm[Any]]":
        """Those for one kind of device, the most preferred first."""
        return [algorithm for _, algorithm in self._algorithms.get((operator.name, kind), [])]


registry = Registry()
