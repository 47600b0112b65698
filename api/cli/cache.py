"""`oprkit cache`: the tuned results."""

import os
import shutil
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Annotated

import typer

from ..handle.errors import TuningCacheError
from ..handle.folders import cache_folder
from ..opr.core.tuning.results import record_to_json
from ..opr.core.tuning.store import TuningCache
from .common import JsonOption, print_json, reporting

app = typer.Typer(no_args_is_help=True, help="Show, clear, export or import the tuned results.")


@app.command()
@reporting
def show(as_json: JsonOption = False) -> None:
    """List the results, each with its winner."""
    cache = TuningCache()
    records = cache.records()
    if as_json:
        return print_json({"path": cache.path, "results": list(map(record_to_json, records))})
    typer.echo(f"{len(records)} results in {cache.path}")
    machine = attrgetter("device", "versions")
    for (device, versions), group in groupby(sorted(records, key=machine), machine):
        typer.echo(f"\n{device}; {versions}")
        for each in group:
            typer.echo(f"  {each.operator}: {'; '.join(filter(None, (each.problem, each.scope)))}")
            typer.echo(f"    {each.trials[0].label}, {each.trials[0].microseconds:,.1f} µs")


@app.command()
@reporting
def clear(kernels: Annotated[bool, typer.Option("--kernels", help="Delete the compiled kernels too.")] = False) -> None:
    """Delete the results."""
    cache, compiled = TuningCache(), cache_folder() / "kernels"
    cache.clear()
    if kernels and os.path.exists(compiled):
        try:
            shutil.rmtree(compiled)
        except OSError as error:
            raise TuningCacheError(str(error)) from error
    typer.echo(f"cleared {cache.path}{f' and {compiled}' if kernels else ''}")


@app.command()
@reporting
def export(file: Path) -> None:
    """Write the results to a JSON file, to ship with a deployment."""
    typer.echo(f"exported {TuningCache().export_to(file)} results to {file}")


@app.command("import")
@reporting
def import_results(file: Path) -> None:
    """Add the results of an exported file."""
    cache = TuningCache()
    typer.echo(f"imported {cache.import_from(file)} results into {cache.path}")
