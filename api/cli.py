"""The `oprkit` command."""

from typing import Annotated

import typer

from .demo import run_demo
from .handle.errors import OprkitError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """GPU operators in the style of MegDNN."""


@app.command()
def demo(
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda or cuda:N. By default the GPU, if there is one.")
    ] = None,
) -> None:
    """Create an attention operator, explain its algorithms, and run each one."""
    try:
        run_demo(device)
    except OprkitError as error:
        typer.echo(f"oprkit: {error}", err=True)
        raise typer.Exit(1) from None
