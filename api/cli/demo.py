"""`oprkit demo`: one problem through every algorithm."""

import time

import numpy as np
from rich.console import Console
from rich.table import Table

from ..handle.base import Handle
from ..handle.create import create_handle
from ..handle.device import CPU
from ..handle.dtype import bfloat16
from ..opr.attention.forward import FusedAttnForward
from ..opr.core.plan import Step
from ..testing.compare import relative_errors
from .common import DeviceOption

_TIMED_SECONDS = 0.1


def _microseconds(handle: Handle, step: Step) -> float:
    """Wall-clock time of a call, in a batch long enough to hide the final wait."""
    calls = 1
    while True:
        start = time.perf_counter()
        for _ in range(calls):
            step()
        handle.synchronize()
        if (elapsed := time.perf_counter() - start) > _TIMED_SECONDS:
            return 1e6 * elapsed / calls
        calls *= 4


def demo(device: DeviceOption = None) -> None:
    """Create an attention operator, explain its algorithms, and run each one."""
    handle, console = create_handle(device), Console(markup=False, highlight=False)
    length, rng = 256 if handle.device == CPU else 1024, np.random.default_rng(0)
    arrays = {
        name: rng.normal(size=(2, length, heads, 128)).astype(bfloat16.storage)
        for name, heads in (("q", 16), ("k", 4), ("v", 4))
    }
    inputs = {name: handle.tensor(array) for name, array in arrays.items()}
    attention = handle.create_operator(FusedAttnForward, causal=True)
    explanation = attention.explain(**inputs, lse=None)
    console.print(str(explanation), soft_wrap=True)

    expected = create_handle("cpu").create_operator(FusedAttnForward, attention.param)(**arrays).out.numpy()
    table = Table("algorithm", "workspace (bytes)", "worst relative error", "time (µs)", box=None)
    for name in (finding.name for finding in explanation if finding.info):
        attention.execution_policy = name
        plan = attention.plan(**inputs, lse=None)
        out = handle.empty(plan.layouts["out"])
        step = plan.bind(**inputs, out=out, workspace=handle.alloc_workspace(plan.workspace_in_bytes))
        step()
        error = relative_errors(out.numpy(), expected).max()
        table.add_row(name, f"{plan.workspace_in_bytes:,}", f"{error:.1e}", f"{_microseconds(handle, step):,.0f}")
    console.print("\nEach algorithm against naive, which computes in float64 and rounds to bfloat16:", table)
