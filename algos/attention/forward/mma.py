from dataclasses import replace

from ....handle.base import Launch
from ....handle.workspace import WorkspaceBundle
from ....opr.attention.cache_scales import is_by_token
from ....opr.attention.forward import FusedAttnForward, FusedAttnParam
from ....opr.attention.sequences import Storage
from ....opr.core.algorithm import Args, Availability, Binder, Tensors, register_algorithm
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ..shared.fields import SERVING_TAKES, page_table_fields, scale_constants, scale_fields
from ..shared.mma_tiles import BLOCK_ROWS, BLOCK_THREADS, count_tiles, tile_bytes
from .problem import fits_tensor_cores, problem_constants, problem_fields


@register_algorithm(FusedAttnForward, device="cuda", priority=70)
class MmaFusedAttn(KernelAlgorithm[FusedAttnParam]):
    """Every feature, on sm_80 and later."""

    name = "mma"
    takes = replace(SERVING_TAKES, dtypes=(...,))

    def is_available(self, args: Args[FusedAttnParam]) -> Availability:
        return fits_tensor_cores(args)

    def prepare(self, args: Args[FusedAttnParam], config: None) -> Binder:
        shape = args.problem
        # Wide heads take fewer keys, to fit the registers and the 99 KB of shared memory of sm_86.
        keys = 64 if max(shape.head_size, shape.value_size) <= 128 else 32
        shared_bytes = tile_bytes(BLOCK_ROWS + keys, shape.head_size) + tile_bytes(keys, shape.value_size)
        kernel = self.load(
            args,
            "attention_mma",
            **problem_constants(args, shape),
            **scale_constants(args.layouts),
            KeyElem=args.layouts["k"].dtype,
            ValueElem=args.layouts["v"].dtype,
            BLOCK_KEYS=keys,
            PAGED=shape.keys.storage is Storage.PAGED,
            SHARED_BYTES=shared_bytes,
        )

        def bind(tensors: Tensors, bundle: WorkspaceBundle) -> Launch:
            problem = problem_fields(args.param, shape, tensors)
            if is_by_token(tensors, "v_scale"):  # the values then load as real ones
                problem["value_scale"] = 1 / (1 - args.param.dropout_prob)
            return kernel.bind(
                count_tiles(shape.queries, shape.heads),
                BLOCK_THREADS,
                shared_bytes=shared_bytes,
                state=args.cuda.fault_state,
                problem=problem,
                page_table=page_table_fields(tensors, "k"),
                scales=scale_fields(tensors),
                value_unit=tensors["v"].dtype.unit,
            )

        return bind
