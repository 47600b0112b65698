"""What the algorithms on tensor cores share: their workspace, the order of their kernels, and the small ones."""

from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ....handle.base import Launch
from ....handle.cuda.kernel import Kernel
from ....handle.dtype import float32, int32
from ....handle.layout import TensorLayout
from ....handle.workspace import WorkspaceBundle
from ....opr.attention.forward import AttnShape, FusedAttnParam
from ....opr.attention.tables import DTABLES
from ....opr.core.algorithm import Args, Binder, Tensors, in_sequence
from ....opr.core.rules import Layouts
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ...toolkit.strided import THREADS, grid_for
from ..forward.problem import without_functions
from ..forward.tiles import is_banded
from ..shared.fields import FUNCTION_TAKES, score_constants
from ..shared.listing import LISTED, Masking, carved, listed_or_not, masking_for
from .bias import BiasGradient
from .key_parts import key_parts_fields
from .problem import Pass, gradient_fields, main_passes, outer_length
from .staging import StagingAlgorithm
from .tables import TableGradients

_LARGE_MARKS = 128  # as in problem.cuh

BindKernels = Callable[[Tensors], Launch]
"""Takes the arguments and the chunks of workspace, by name."""
Grids = dict[str, tuple[int, int]]
"""The blocks and threads of kernels in row_sums.cuh."""


def _grids_before(args: Args[FusedAttnParam], shape: AttnShape) -> Grids:
    grids = {"attention_deltas": (_LARGE_MARKS + grid_for(4 * args.layouts["lse"].size, args.cuda.gpu), THREADS)}
    return grids | ({"attention_dsinks": (shape.heads, 1024)} if "dsinks" in args.layouts else {})


def _grids_after(args: Args[FusedAttnParam], shape: AttnShape, chunks: Layouts) -> Grids:
    gpu, parts, grids = args.cuda.gpu, chunks.get("key_parts"), {}
    if parts:
        grids["attention_merge_key_parts"] = grid_for(parts.size // (4 * parts.shape[0]), gpu), THREADS
    if shape.queries.is_ragged or shape.keys.is_ragged or ("progress" in chunks and _has_blind_queries(args, shape)):
        grids["attention_tend_gradients"] = gpu.sm_count, THREADS
    return grids


def _has_blind_queries(args: Args[FusedAttnParam], shape: AttnShape) -> bool:
    """Whether the band may show some query no key."""
    return is_banded(args.param) and shape.queries.rows > shape.keys.rows


def _load_small_kernel(args: Args[FusedAttnParam], shape: AttnShape, entry: str) -> Kernel:
    constants = {"HEAD_SIZE": shape.head_size, "VALUE_SIZE": shape.value_size, **score_constants({})}
    path = Path(__file__).with_name("row_sums.cuh")
    return args.cuda.load_kernel(path, entry, Elem=args.layouts["q"].dtype, **constants)


def _prepare_small_kernels(args: Args[FusedAttnParam], shape: AttnShape, grids: Grids) -> BindKernels:
    q, kernels = args.layouts["q"], {entry: _load_small_kernel(args, shape, entry) for entry in grids}
    return lambda tensors: in_sequence(
        *(
            kernel.bind(
                *grids[entry],
                state=args.cuda.fault_state,
                starts_early=True,
                problem=gradient_fields(without_functions(args.param), shape, tensors),
                dsinks=tensors.get("dsinks"),
                parts=key_parts_fields(tensors),
                progress=tensors.get("progress"),
                sums=tensors["progress"].layout.size if "progress" in tensors else 0,
                outer=outer_length(q),
                key_outer=outer_length(args.layouts["k"]),
            )
            for entry, kernel in kernels.items()
        )
    )


class PassesAlgorithm(StagingAlgorithm, KernelAlgorithm[FusedAttnParam]):
    takes = FUNCTION_TAKES
    steps_aside = True

    @abstractmethod
    def prepare_pass(self, masking: Masking, sweep: Pass) -> BindKernels: ...

    def prepare_copies(self, args: Args[FusedAttnParam]) -> list[BindKernels]:
        """They run before all else."""
        return []

    def masking(self, args: Args[FusedAttnParam]) -> Masking:
        is_listed = args.config == LISTED or listed_or_not(args, has_key_lists=True) == [LISTED]
        return masking_for(args, is_listed, has_key_lists=True)

    def passes(self, args: Args[FusedAttnParam]) -> list[Pass]:
        return main_passes(args, args.problem)

    def chunks(self, args: Args[FusedAttnParam]) -> dict[str, TensorLayout]:
        layouts, shape = args.layouts, args.problem
        chunks = dict.fromkeys(("delta", "excess"), TensorLayout(layouts["lse"].shape, float32))
        chunks["large_marks"] = TensorLayout((_LARGE_MARKS,), int32)
        if "dbias" in layouts:
            chunks["partial_sums"] = BiasGradient(args, shape).partial_sums
        if not layouts.keys().isdisjoint(DTABLES):
            chunks |= TableGradients(args, shape).chunks
        return chunks | self.masking(args).chunks()

    def bundle_in_place(self, args: Args[FusedAttnParam]) -> WorkspaceBundle:
        return WorkspaceBundle(None, [layout.nbytes for layout in self.chunks(args).values()])

    def prepare_in_place(self, args: Args[FusedAttnParam], config: Any) -> Binder:
        shape, chunks, masking = args.problem, self.chunks(args), self.masking(args)
        if len(listed_or_not(args, has_key_lists=True)) > 1:  # a later length may prefer the other way
            self._prepare_passes(args, masking_for(args, not masking.is_listed, has_key_lists=True))
        steps = self.prepare_copies(args) + self._prepare_passes(args, masking)
        if "dbias" in args.layouts:
            steps.append(BiasGradient(args, shape).prepare())
        for entry in ("attention_merge_key_parts", "attention_tend_gradients"):  # a later size may need them
            _load_small_kernel(args, shape, entry)
        steps.append(_prepare_small_kernels(args, shape, _grids_after(args, shape, chunks)))

        def bind(tensors: Tensors, bundle: WorkspaceBundle) -> Launch:
            own = carved(chunks, bundle)
            return in_sequence(*(step({**tensors, **own}) for step in steps))

        return bind

    def _prepare_passes(self, args: Args[FusedAttnParam], masking: Masking) -> list[BindKernels]:
        first = [masking.prepare(), _prepare_small_kernels(args, args.problem, _grids_before(args, args.problem))]
        steps = first + [self.prepare_pass(masking, sweep) for sweep in self.passes(args)]
        if not args.layouts.keys().isdisjoint(DTABLES):
            steps.append(TableGradients(args, args.problem).prepare(masking))
        return steps
