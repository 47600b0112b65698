"""What `mma` and `wgmma` share: the order of their kernels, and the small ones.

No sum is shared between blocks, so results repeat bit for bit and the workspace is two floats a query. The price
is that the passes for dq and for dk each compute the scores: seven matrix products where atomics would need five.
"""

from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ....handle.base import Launch
from ....handle.dtype import float32, int32
from ....handle.layout import TensorLayout
from ....handle.workspace import WorkspaceBundle
from ....opr.attention.forward import AttnShape, FusedAttnParam
from ....opr.core.algorithm import Args, Binder, Tensors, in_sequence
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ...toolkit.strided import THREADS, grid_for
from ..shared.fields import score_constants
from .bias import BiasGradient
from .problem import Pass, gradient_fields, main_passes
from .staging import StagingAlgorithm

_LARGE_MARKS = 128  # as in problem.cuh

BindKernels = Callable[[Tensors], Launch]
"""Takes the arguments and the chunks of workspace, by name."""
Grids = dict[str, tuple[int, int]]
"""The blocks and threads of kernels in row_sums.cuh."""


def _chunks(args: Args[FusedAttnParam]) -> dict[str, TensorLayout]:
    layouts = args.layouts
    chunks = dict.fromkeys(("delta", "excess"), TensorLayout(layouts["lse"].shape, float32))
    chunks["large_marks"] = TensorLayout((_LARGE_MARKS,), int32)
    if "dbias" in layouts:
        chunks["partial_sums"] = BiasGradient(args, args.problem).partial_sums
    return chunks


def _grids_before(args: Args[FusedAttnParam], shape: AttnShape) -> Grids:
    grids = {"attention_deltas": (_LARGE_MARKS + grid_for(4 * args.layouts["lse"].size, args.cuda.gpu), THREADS)}
    return grids | ({"attention_dsinks": (shape.heads, 1024)} if "dsinks" in args.layouts else {})


def _grids_after(args: Args[FusedAttnParam], shape: AttnShape) -> Grids:
    is_ragged = shape.queries.is_ragged or shape.keys.is_ragged
    return {"attention_tend_gradients": (args.cuda.gpu.sm_count, THREADS)} if is_ragged else {}


def _prepare_small_kernels(args: Args[FusedAttnParam], shape: AttnShape, grids: Grids) -> BindKernels:
    q = args.layouts["q"]
    constants = {"Elem": q.dtype, "HEAD_SIZE": shape.head_size, "VALUE_SIZE": shape.value_size, **score_constants({})}
    kernels = {
        entry: args.cuda.load_kernel(Path(__file__).with_name("row_sums.cuh"), entry, **constants) for entry in grids
    }
    return lambda tensors: in_sequence(
        *(
            kernel.bind(
                *grids[entry],
                state=args.cuda.fault_state,
                starts_early=True,
                problem=gradient_fields(args.param, shape, tensors),
                dsinks=tensors.get("dsinks"),
                outer=q.shape[0] if q.ndim == 4 else 1,
            )
            for entry, kernel in kernels.items()
        )
    )


class PassesAlgorithm(StagingAlgorithm, KernelAlgorithm[FusedAttnParam]):
    @abstractmethod
    def prepare_pass(self, args: Args[FusedAttnParam], shape: AttnShape, sweep: Pass) -> BindKernels: ...

    def bundle_in_place(self, args: Args[FusedAttnParam]) -> WorkspaceBundle:
        return WorkspaceBundle(None, [layout.nbytes for layout in _chunks(args).values()])

    def prepare_in_place(self, args: Args[FusedAttnParam], config: Any) -> Binder:
        shape, chunks = args.problem, _chunks(args)
        steps = [_prepare_small_kernels(args, shape, _grids_before(args, shape))]
        steps += [self.prepare_pass(args, shape, sweep) for sweep in main_passes(args, shape)]
        if "dbias" in args.layouts:
            steps.append(BiasGradient(args, shape).prepare())
        steps.append(_prepare_small_kernels(args, shape, _grids_after(args, shape)))

        def bind(tensors: Tensors, bundle: WorkspaceBundle) -> Launch:
            own = {name: bundle.get_tensor(index, layout) for index, (name, layout) in enumerate(chunks.items())}
            return in_sequence(*(step({**tensors, **own}) for step in steps))

        return bind
