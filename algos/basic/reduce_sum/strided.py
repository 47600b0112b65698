import math
from dataclasses import dataclass

from ....handle.base import Launch
from ....handle.cuda.kernel import Kernel
from ....handle.dtype import float32
from ....handle.layout import TensorLayout, ceil_div
from ....handle.tensor import Tensor
from ....handle.workspace import WorkspaceBundle
from ....opr.basic.reduce import ReduceSum
from ....opr.core.algorithm import Args, Binder, Tensors, in_sequence, register_algorithm
from ....opr.core.param import Param
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ...toolkit.strided import THREADS, Walk

_TERMS_A_THREAD = 8
"""With fewer, a second launch costs more than splitting the sums saves."""


@dataclass(frozen=True)
class _Pass:
    """How one launch shares out the sums. Both walks are over src and then dst."""

    kept: Walk
    summed: Walk
    width: int
    """The adjacent sums that a thread takes."""
    lanes: int
    """The threads of a block that take different sums."""

    @classmethod
    def of(cls, src: TensorLayout, dst: TensorLayout) -> "_Pass":
        sizes, strides = (1,) * (src.ndim - dst.ndim) + dst.shape, (0,) * (src.ndim - dst.ndim) + dst.strides
        kept = Walk.over(sizes, [src.strides, strides])
        summed = Walk.over(
            tuple(n if size == 1 else 1 for n, size in zip(src.shape, sizes, strict=True)), [src.strides]
        )
        width, (*outer_steps, step) = 16 // src.dtype.itemsize, kept.strides[0]
        offsets = (kept.shape[-1], *outer_steps, *summed.strides[0] * (summed.count > 1))
        if step != 1 or src.alignment < 16 or math.gcd(*offsets) % width:
            width = 1
        # Enough lanes to read whole sectors, and more if the sums are too short to occupy the block.
        coalescing = 1 if summed.count > 1 and abs(summed.strides[0][-1]) < abs(step) else 4 if width > 1 else 32
        sharing = 1 << max(ceil_div(summed.count, 4) - 1, 0).bit_length()
        return cls(kept, summed, width, max(coalescing, THREADS // sharing))

    @property
    def blocks(self) -> int:
        return ceil_div(self.kept.count // self.width, self.lanes)

    def bind(self, kernel: Kernel, src: Tensor, dst: Tensor, splits: int = 1, split_step: int = 0) -> Launch:
        return kernel.bind(
            (min(self.blocks, 1 << 20), splits),
            THREADS,
            **self.kept.fields(src=src, dst=dst),
            summed_axes={"count": len(self.summed.shape), "size": self.summed.shape},
            summed_steps={"data": None, "stride": self.summed.strides[0]},
            terms=self.summed.count,
            split_step=split_step,
            lanes=self.lanes,
            is_wide=self.width > 1,
        )


def _partial_sums(args: Args[Param]) -> TensorLayout | None:
    """Few, long sums are split among blocks, whose results a second launch adds up."""
    dst = args.layouts["dst"]
    whole = _Pass.of(args.layouts["src"], dst)
    longest = whole.summed.count * whole.lanes // THREADS // _TERMS_A_THREAD
    splits = min(8 * args.cuda.gpu.sm_count // whole.blocks, longest)
    return TensorLayout((splits, dst.size), float32) if splits > 2 and dst.ndim < 7 else None


@register_algorithm(ReduceSum, device="cuda", priority=50)
class StridedReduceSum(KernelAlgorithm[Param]):
    name = "strided"

    def get_workspace_bundle(self, args: Args[Param]) -> WorkspaceBundle:
        partial = _partial_sums(args)
        return WorkspaceBundle(None, [partial.nbytes] if partial else [])

    def prepare(self, args: Args[Param], config: None) -> Binder:
        src, dst, partial = args.layouts["src"], args.layouts["dst"], _partial_sums(args)
        # All three, so that a later length compiles nothing.
        direct, first, second = (
            self.load(args, "reduce_sum_strided", SourceElem=source, Elem=target)
            for source, target in ((src.dtype, dst.dtype), (src.dtype, float32), (float32, dst.dtype))
        )
        if partial is None:
            whole = _Pass.of(src, dst)
            return lambda tensors, _: whole.bind(direct, tensors["src"], tensors["dst"])
        splits = partial.shape[0]
        split, join = (
            _Pass.of(src, TensorLayout(dst.shape, float32)),
            _Pass.of(partial.reshape(splits, *dst.shape), dst),
        )

        def bind(tensors: Tensors, bundle: WorkspaceBundle) -> Launch:
            sums = bundle.get_tensor(0, partial)
            return in_sequence(
                split.bind(first, tensors["src"], sums, splits, dst.size), join.bind(second, sums, tensors["dst"])
            )

        return bind
