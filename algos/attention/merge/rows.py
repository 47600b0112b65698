import math

from ....opr.attention.merge import MergeAttn
from ....opr.core.algorithm import Args, Binder, Tensors, register_algorithm
from ....opr.core.param import Param
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ...toolkit.strided import THREADS, grid_for
from ..shared.fields import with_axes
from ..shared.runs import lanes_for


def _side_fields(tensors: Tensors, suffix: str) -> dict[str, object]:
    return {"out": with_axes(tensors[f"out{suffix}"], 4), "lse": with_axes(tensors.get(f"lse{suffix}"), 3)}


@register_algorithm(MergeAttn, device="cuda", priority=50)
class RowsMergeAttn(KernelAlgorithm[Param]):
    name = "rows"

    def prepare(self, args: Args[Param], config: None) -> Binder:
        out = args.layouts["out"]
        (tokens, heads, size), word = out.shape[-3:], 16 // out.dtype.itemsize
        is_aligned = all(args.layouts[name].has_aligned_rows(16) for name in ("out_a", "out_b", "out"))
        width = word if is_aligned and size % word == 0 else 1
        rows, lanes = math.prod(out.shape[:-1]), lanes_for(size // width)
        kernel = self.load(args, "merge_attention_rows", Elem=out.dtype, VALUE_SIZE=size, WIDTH=width, LANES=lanes)
        return lambda tensors, _: kernel.bind(
            grid_for(rows * lanes, args.cuda.gpu),
            THREADS,
            a=_side_fields(tensors, "_a"),
            b=_side_fields(tensors, "_b"),
            merged=_side_fields(tensors, ""),
            rows=rows,
            tokens=tokens,
            heads=heads,
        )
