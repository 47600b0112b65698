from typing import Any

from ....handle.layout import ceil_div
from ....opr.basic.matrix_mul import MatrixMul
from ....opr.core.algorithm import Args, Binder, register_algorithm
from ....opr.core.param import Param
from ...toolkit.kernel_algorithm import KernelAlgorithm
from .batches import batch_walk

_TILE, _THREADS = 64, 256


@register_algorithm(MatrixMul, device="cuda", priority=10)
class SimtMatrixMul(KernelAlgorithm[Param]):
    """Takes every layout, without tensor cores."""

    name = "simt"

    def prepare(self, args: Args[Param], config: None) -> Binder:
        a, c = args.layouts["a"], args.layouts["c"]
        kernel = self.load(args, "matrix_mul_simt", Elem=a.dtype, OutElem=c.dtype, TILE=_TILE)
        walk, (m, n) = batch_walk(args.layouts), c.shape[-2:]
        steps: dict[str, Any] = {
            f"{x}_steps": dict(zip(("row", "column"), args.layouts[x].strides[-2:], strict=True)) for x in "cab"
        }
        return lambda t, _: kernel.bind(
            walk.count * ceil_div(m, _TILE) * ceil_div(n, _TILE),
            _THREADS,
            **walk.fields(c=t["c"], a=t["a"], b=t["b"], bias=t.get("bias")),
            **steps,
            bias_step=args.layouts["bias"].strides[-1] if "bias" in t else 0,
            m=m,
            n=n,
            k=a.shape[-1],
        )
