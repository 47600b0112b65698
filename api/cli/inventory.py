"""`oprkit info` and `oprkit list`: what this installation has."""

import dataclasses
import inspect
import platform
from enum import Enum
from importlib import metadata
from typing import Annotated, Any

import typer

from .. import __version__
from ..handle.create import create_handle, driver_version
from ..handle.cuda.handle import CudaHandle
from ..handle.errors import DeviceError
from ..handle.folders import cache_folder
from ..handle.plugins import load_plugins
from ..handle.registry import registry
from ..opr.core.operator import Operator
from ..opr.core.tuning.rig import rig_of
from .common import JsonOption, print_json

# The distributions that may provide each, and the extra that installs it.
_PACKAGES = {
    "NumPy": (("numpy",), ""),
    "CuPy": (("cupy-cuda13x", "cupy-cuda12x", "cupy"), "cuda{}"),
    "cuda-bindings": (("cuda-bindings",), "cuda{}"),
    "nvmath-python": (("nvmath-python",), "cuda{}"),
    "cuDNN frontend": (("nvidia-cudnn-frontend",), "cudnn{}"),
    "PyTorch": (("torch",), "torch"),
}


def _installed(distributions: tuple[str, ...]) -> str | None:
    return next((found.version for name in distributions for found in metadata.distributions(name=name)), None)


def _gpus() -> tuple[list[CudaHandle], str | None]:
    """Those that can be used, and why there is none."""
    try:
        first = create_handle("cuda")
        import cupy

        others = [create_handle(f"cuda:{index}") for index in range(1, cupy.cuda.runtime.getDeviceCount())]
    except DeviceError as error:
        return [], str(error)
    return [each for each in (first, *others) if isinstance(each, CudaHandle)], None


def _gather() -> dict[str, Any]:
    driver, (gpus, problem) = driver_version(), _gpus()
    cuda = 12 if driver and driver < 13000 else 13
    versions = {name: _installed(distributions) for name, (distributions, _) in _PACKAGES.items()}
    # Without a driver, no GPU package would help.
    missing = {
        name: f"pip install 'oprkit[{extra.format(cuda)}]'"
        for name, (_, extra) in _PACKAGES.items()
        if not versions[name] and (driver or "{}" not in extra)
    }
    if gpus:
        versions |= rig_of(gpus[0]).versions()
        for name, version in registry.libraries.items():
            if not isinstance(found := version(), str):
                versions[name], missing[name] = None, found.reason
    return {
        "oprkit": __version__,
        "python": platform.python_version(),
        "devices": [{"device": "cpu"}, *({"device": str(each.device), **vars(each.gpu)} for each in gpus)],
        "no_gpu": problem,
        "versions": {name: version for name, version in versions.items() if version},
        "missing": missing,
        "plugins": [plugin._asdict() for plugin in load_plugins()],
        "cache": str(cache_folder()),
    }


def info(as_json: JsonOption = False) -> None:
    """Show devices, library versions, plugins, and what to install for anything missing."""
    found = _gather()
    if as_json:
        return print_json(found)
    rows = [("oprkit", found["oprkit"]), ("Python", found["python"]), ("cpu", "available")]
    rows += [(gpu["device"], f"{gpu['name']}, sm_{gpu['sm']}, {gpu['sm_count']} SMs") for gpu in found["devices"][1:]]
    rows += [("GPU", f"none: {found['no_gpu']}")] * bool(found["no_gpu"])
    rows += [*found["versions"].items(), *((name, f"missing: {how}") for name, how in found["missing"].items())]
    rows += [
        (f"plugin {each['name']}", f"skipped: {each['error']}" if each["error"] else each["target"])
        for each in found["plugins"]
    ]
    rows.append(("cache", found["cache"]))
    width = max(len(name) for name, _ in rows)
    typer.echo("\n".join(f"{name:{width}}  {value}" for name, value in rows))


def _describe(operator: type[Operator[Any]]) -> dict[str, Any]:
    def field(each: "dataclasses.Field[Any]") -> dict[str, Any]:
        if isinstance(each.default, Enum):
            return {"default": each.default.name, "choices": list(type(each.default).__members__)}
        return {} if each.default is dataclasses.MISSING else {"default": each.default}

    return {
        "name": operator.name,
        "aliases": operator.aliases,
        "description": inspect.cleandoc(operator.__doc__ or ""),
        "inputs": operator.as_grouped((*operator.inputs, *operator.keyword_inputs)),
        "outputs": operator.as_grouped(operator.all_outputs()),
        "optional": operator.as_grouped((*operator.optional, *operator.keyword_inputs, *operator.keyword_outputs)),
        "param": {each.name: field(each) for each in dataclasses.fields(operator.Param)},
        "algorithms": {kind: [each.name for each in registry.algorithms(operator, kind)] for kind in ("cpu", "cuda")},
    }


def _in_full(entry: dict[str, Any]) -> list[str]:
    def arguments(names: tuple[str, ...]) -> str:
        return ", ".join(f"{name}?" if name in entry["optional"] else name for name in names)

    lines = [
        entry["description"],
        "",
        f"inputs   {arguments(entry['inputs'])}",
        f"outputs  {arguments(entry['outputs'])}",
    ]
    for name, field in entry["param"].items():
        choices = f"  ({', '.join(field['choices'])})" if "choices" in field else ""
        lines.append(f"param    {name} = {field.get('default', 'required')}{choices}")
    return lines + [f"{kind:9}{', '.join(names) or 'none'}" for kind, names in entry["algorithms"].items()]


def list_operators(
    operator: Annotated[str | None, typer.Argument(help="Show this one's arguments and params too.")] = None,
    as_json: JsonOption = False,
) -> None:
    """List operators and their algorithms, the most preferred first."""
    operators = [registry.operator(operator)] if operator else sorted(registry.operators(), key=lambda each: each.name)
    entries = list(map(_describe, operators))
    if as_json:
        return print_json(entries)
    if operator:
        return typer.echo("\n".join([entries[0]["name"], *_in_full(entries[0])]))
    rows = [(each["name"], *(", ".join(names) for names in each["algorithms"].values())) for each in entries]
    rows.insert(0, ("operator", "cpu", "cuda"))
    first, second = (max(len(row[column]) for row in rows) for column in range(2))
    typer.echo("\n".join(f"{name:{first}}  {cpu:{second}}  {cuda}".rstrip() for name, cpu, cuda in rows))
