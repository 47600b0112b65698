"""What `mma` and `wgmma` share: the order of their kernels, and the small ones.

In separate passes no sum is shared between blocks, so results repeat bit for bit and the workspace is a float for each
query. The price is that the passes for dq and for dk each compute the scores: seven matrix products. One pass needs
five, and adds to dq by atomics.
"""

from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...handle.base import Launch
from ...handle.dtype import float32
from ...handle.layout import TensorLayout
from ...handle.workspace import WorkspaceBundle
from ...opr.algorithm import Args, Binder, Tensors, in_sequence
from ...opr.fused_attn import AttnShape, FusedAttnParam, attn_shape
from ...opr.scores import has_float_bias
from ..common.attention_fields import score_constants
from ..common.kernel_algorithm import KernelAlgorithm
from ..common.strided import THREADS, grid_for
from .bias import BiasGradient
from .problem import DQ_SUM_CHANNELS, ONE_PASS, Pass, gradient_fields, main_passes
from .staging import StagingAlgorithm

BindKernels = Callable[[Tensors], Launch]
"""Takes the arguments and the chunks of workspace, by name."""


def _chunks(args: Args[FusedAttnParam]) -> dict[str, TensorLayout]:
    layouts = args.layouts
    chunks = {"delta": TensorLayout(layouts["lse"].shape, float32)}
    if has_float_bias(layouts):
        chunks["excess"] = chunks["delta"]
        if "dq" not in layouts:
            chunks["dq"] = TensorLayout(layouts["q"].shape, layouts["q"].dtype)
    if args.config == ONE_PASS:
        chunks["dq_sums"] = TensorLayout((layouts["lse"].size, DQ_SUM_CHANNELS), float32)
    if "dbias" in layouts:
        chunks["partial_sums"] = BiasGradient(args, attn_shape(args.param, layouts)).partial_sums
    return chunks


def _prepare_small(args: Args[FusedAttnParam], shape: AttnShape, entry: str, blocks: int, threads: int) -> BindKernels:
    """A kernel of row_sums.cuh."""
    q = args.layouts["q"]
    constants = {"Elem": q.dtype, "HEAD_SIZE": shape.head_size, "VALUE_SIZE": shape.value_size, **score_constants({})}
    kernel = args.cuda.load_kernel(Path(__file__).with_name("row_sums.cuh"), entry, **constants)
    return lambda tensors: kernel.bind(
        blocks,
        threads,
        stream_state=args.cuda.stream_state,
        starts_early=True,
        problem=gradient_fields(args.param, shape, tensors),
        dsinks=tensors.get("dsinks"),
        outer=q.shape[0] if q.ndim == 4 else 1,
    )


class PassesAlgorithm(StagingAlgorithm, KernelAlgorithm[FusedAttnParam]):
    @abstractmethod
    def prepare_pass(self, args: Args[FusedAttnParam], shape: AttnShape, sweep: Pass) -> BindKernels: ...

    def bundle_in_place(self, args: Args[FusedAttnParam]) -> WorkspaceBundle:
        return WorkspaceBundle(None, [layout.nbytes for layout in _chunks(args).values()])

    def prepare_in_place(self, args: Args[FusedAttnParam], config: Any) -> Binder:
        shape, chunks = attn_shape(args.param, args.layouts), _chunks(args)
        rows, gpu = args.layouts["lse"].size, args.cuda.gpu
        steps = [_prepare_small(args, shape, "attention_deltas", max(grid_for(4 * rows, gpu), 1), THREADS)]
        if "dsinks" in args.layouts:
            steps.append(_prepare_small(args, shape, "attention_dsinks", shape.heads, 1024))
        steps += [self.prepare_pass(args, shape, sweep) for sweep in main_passes(args, shape)]
        if config == ONE_PASS:
            steps.append(_prepare_small(args, shape, "attention_round_dq", grid_for(8 * rows, gpu), THREADS))
        if "dbias" in args.layouts:
            steps.append(BiasGradient(args, shape).prepare())

        def bind(tensors: Tensors, bundle: WorkspaceBundle) -> Launch:
            own = {name: bundle.get_tensor(index, layout) for index, (name, layout) in enumerate(chunks.items())}
            return in_sequence(*(step({**tensors, **own}) for step in steps))

        return bind
