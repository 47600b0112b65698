"""The `oprkit` command."""

import warnings
from collections.abc import Callable

import typer

from ..handle.plugins import load_plugins
from . import cache, check, demo, inventory, measure
from .common import reporting

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main(context: typer.Context) -> None:
    """GPU operators in the style of MegDNN."""
    context.with_resource(warnings.catch_warnings())
    warnings.showwarning = lambda message, *rest, **others: typer.echo(f"oprkit: warning: {message}", err=True)
    load_plugins()


_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo.demo,
    "info": inventory.info,
    "list": inventory.list_operators,
    "explain": measure.explain,
    "tune": measure.tune,
    "bench": measure.bench,
    "check": check.check,
}
for _name, _command in _COMMANDS.items():
    app.command(_name)(reporting(_command))
app.add_typer(cache.app, name="cache")
