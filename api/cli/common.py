"""Options and output that the commands share."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import wraps
from typing import Annotated, ParamSpec, TypeVar

import typer
from rich.console import Console
from rich.progress import track

from ..handle.errors import OprkitError

T = TypeVar("T")
Arguments = ParamSpec("Arguments")

DeviceOption = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. By default the GPU, if there is one.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
MatchOption = Annotated[str, typer.Option(help="Only the cases whose OPERATOR-NAME contains this text.")]


def reporting(command: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """An error that the user can mend is printed without a traceback."""

    @wraps(command)
    def run(*positional: Arguments.args, **keywords: Arguments.kwargs) -> None:
        try:
            command(*positional, **keywords)
        except (OprkitError, MemoryError) as error:
            typer.echo(f"oprkit: {error}", err=True)
            raise typer.Exit(1) from None

    return run


def print_json(data: object) -> None:
    typer.echo(json.dumps(data, indent=2, default=str))


def with_progress(items: Iterable[T], total: int, description: str) -> Iterator[T]:
    """The bar goes to a terminal's standard error, so it never mixes with data."""
    console = Console(stderr=True)
    return iter(track(items, description, total, console=console, transient=True, disable=not console.is_terminal))
