"""Several launches as one."""

from collections.abc import Iterable

from .base import Launch


class Launches:
    """`parts` is flat, so that nesting costs a call nothing."""

    def __init__(self, launches: Iterable[Launch] = ()) -> None:
        self.parts: tuple[Launch, ...] = tuple(part for launch in launches for part in parts_of(launch))

    def __call__(self, stream: int) -> None:
        for part in self.parts:
            part(stream)


def parts_of(launch: Launch) -> tuple[Launch, ...]:
    return launch.parts if isinstance(launch, Launches) else (launch,)
