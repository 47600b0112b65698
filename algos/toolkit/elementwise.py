"""The host's side of elementwise.cuh."""

from collections.abc import Mapping
from typing import Any

from ...handle.base import Launch
from ...handle.cuda.kernel import Kernel
from ...handle.cuda.nvrtc import Constant
from ...handle.layout import TensorLayout, ceil_div
from ...handle.symbols import maximum
from ...opr.core.algorithm import Args, Binder, Tensors
from .quantized import steps_fields
from .strided import THREADS, Walk, grid_for

_WORD_BYTES = 16


def _run_length(args: Args[Any]) -> int:
    """A word of the widest dtype, so that a warp's accesses to every tensor are dense."""
    return _WORD_BYTES // max(layout.dtype.itemsize for layout in args.layouts.values())


def _runs_at_once(args: Args[Any]) -> int:
    """Four loads a thread keep the memory busy."""
    return 4 // (len(args.layouts) - 1)


def elementwise_constants(args: Args[Any]) -> dict[str, Constant]:
    """Return the compile-time constants that elementwise.cuh needs: `DstElem`, `RUN` and `AT_ONCE`.

    The problem must have an output named `dst`, and from one to four inputs.
    """
    return {"DstElem": args.layouts["dst"].dtype, "RUN": _run_length(args), "AT_ONCE": _runs_at_once(args)}


def _count_runs(walk: Walk, layouts: Mapping[str, TensorLayout], run: int) -> int:
    for layout, (*outer, inner) in zip(layouts.values(), walk.strides, strict=True):
        if inner != 1 or layout.alignment < run * layout.dtype.itemsize or any(step % run for step in outer):
            return 0
    return 0 if len(walk.shape) > 1 and walk.shape[-1] % run else walk.count // run


def prepare_elementwise(args: Args[Any], kernel: Kernel) -> Binder:
    """Return the binder of a kernel that is built on elementwise.cuh, whose inputs broadcast to the output `dst`.

    The kernel's struct has `elements`, and for each argument a `TensorRef` and a `Steps`, as `dst` and `dst_steps`.
    """
    layouts, run = {"dst": args.layouts["dst"], **args.layouts}, _run_length(args)
    walk = Walk.over_layouts(*layouts.values())
    runs = _count_runs(walk, layouts, run)
    grid = grid_for(maximum(ceil_div(runs, _runs_at_once(args)), walk.count - runs * run), args.cuda.gpu)
    steps: dict[str, Any] = {f"{name}_steps": steps_fields(layout.dtype) for name, layout in layouts.items()}

    def bind(tensors: Tensors, _: object) -> Launch:
        fields = walk.fields(**{name: tensors[name] for name in layouts})
        elements = {"axes": fields.pop("axes"), "count": fields.pop("count"), "runs": runs}
        return kernel.bind(grid, THREADS, starts_early=True, elements=elements, **fields, **steps)

    return bind
