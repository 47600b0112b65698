from typing import cast

from ....handle.attribute import Attribute
from ....handle.base import Handle, Launch
from ....handle.workspace import WorkspaceBundle
from ....opr.attention.forward import AttnShape, FusedAttnForward, FusedAttnParam
from ....opr.attention.sequences import Storage
from ....opr.core.algorithm import Args, Availability, Binder, Tensors, Unavailable, in_sequence, register_algorithm
from ...toolkit.cudnn_library import BuiltGraph, has_cudnn
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ...toolkit.strided import THREADS, grid_for
from ..shared.fields import page_table_fields
from .cudnn_graph import GRAPH_TAKES, LENGTHS, OFFSETS, attention_graph, fits_graph
from .cudnn_preference import prefers_cudnn
from .problem import fits_tensor_cores, problem_constants, problem_fields


def _may_have_empty_rows(shape: AttnShape) -> bool:
    return shape.queries.is_ragged or shape.keys.is_ragged or shape.queries.rows > shape.keys.rows


@register_algorithm(FusedAttnForward, device="cuda", priority=30)
class CudnnFusedAttn(KernelAlgorithm[FusedAttnParam]):
    """cuDNN's graph attention. Each new shape costs it a second, so it mostly ranks below the own kernels."""

    name = "cudnn"
    takes = GRAPH_TAKES
    traceable = False
    attribute = Attribute.ACCURACY_DEPEND_ON_BATCH | Attribute.SLOW_TO_PLAN
    steps_aside = True

    def is_supported(self, handle: Handle) -> Availability:
        return has_cudnn(handle)

    def is_available(self, args: Args[FusedAttnParam]) -> Availability:
        if not (fits := fits_tensor_cores(args) and fits_graph(args)):
            return fits
        shape = args.problem
        if (shape.queries.storage is Storage.PACKED) != (shape.keys.storage is Storage.PACKED):
            return Unavailable("queries and keys must be both packed, or neither")
        graph = attention_graph(args)
        return graph if isinstance(graph, Unavailable) else True

    def goes_before(self, args: Args[FusedAttnParam]) -> str | None:
        return "mma" if prefers_cudnn(args) else None

    def get_attribute(self, args: Args[FusedAttnParam]) -> Attribute:
        # For a single query, the last bits of cuDNN's lse change from run to run.
        has_one_query = args.problem.scores[2] == 1
        return self.attribute if has_one_query else self.attribute | Attribute.REPRODUCIBLE

    def get_workspace_bundle(self, args: Args[FusedAttnParam]) -> WorkspaceBundle:
        """cuDNN's own workspace, then a chunk for each vector that cudnn.cuh prepares."""
        shape = args.problem
        vectors = [4 * shape.batch] * len(LENGTHS) + [8 * (shape.batch + 1)] * len(OFFSETS)
        vectors.append(4 * args.layouts["page_table"].size if "page_table" in args.layouts else 0)
        is_ragged = shape.queries.is_ragged or shape.keys.is_ragged
        return WorkspaceBundle(None, [cast(BuiltGraph, attention_graph(args)).workspace_bytes, *vectors * is_ragged])

    def prepare(self, args: Args[FusedAttnParam], config: None) -> Binder:
        shape, built = args.problem, cast(BuiltGraph, attention_graph(args))
        vector_names = [f"lengths:{name}" for name in LENGTHS] + [f"offsets:{name}" for name in OFFSETS]
        vector_names += ["pages:k"]
        constants = problem_constants(args, shape)
        kernels = [
            self.load(args, f"cudnn_{job}", **constants) for job in ("prepare_lengths", "clear_rows", "redo_rows")
        ]
        has_unused_keys = shape.keys.is_ragged and shape.keys.storage is not Storage.PACKED
        rows = shape.batch * shape.queries.rows * shape.heads if has_unused_keys else 0
        grids = (
            shape.batch if shape.queries.is_ragged or shape.keys.is_ragged else 0,
            shape.batch,
            grid_for(32 * rows, args.cuda.gpu),
        )

        def bind(tensors: Tensors, bundle: WorkspaceBundle) -> Launch:
            vectors = [bundle.get(index) for index in range(1, bundle.nr_workspace())]
            addresses = {name: tensor.ptr for name, tensor in tensors.items()}
            addresses |= dict(zip(vector_names, vectors, strict=False))
            addresses["pages:v"] = addresses.get("pages:k", 0)
            attend = built.bind(addresses, bundle.get(0))
            if not _may_have_empty_rows(shape):
                return attend
            prepare, clear, redo = (
                kernel.bind(
                    blocks,
                    THREADS,
                    state=args.cuda.fault_state,
                    problem=problem_fields(args.param, shape, tensors),
                    lengths=vectors[: len(LENGTHS)],
                    offsets=vectors[len(LENGTHS) : -1],
                    page_table=page_table_fields(tensors, "k"),
                    checked_pages=addresses.get("pages:k"),
                )
                for kernel, blocks in zip(kernels, grids, strict=True)
            )
            return in_sequence(prepare, attend, redo, clear)

        return bind
