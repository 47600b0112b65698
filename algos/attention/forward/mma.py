from dataclasses import replace

from ....handle.attribute import Attribute
from ....handle.base import Launch
from ....handle.workspace import WorkspaceBundle
from ....opr.attention.cache_scales import is_by_token
from ....opr.attention.forward import SERVING_INPUTS, FusedAttnForward, FusedAttnParam
from ....opr.attention.sequences import Storage
from ....opr.core.algorithm import Args, Availability, Binder, Tensors, in_sequence, register_algorithm
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ..shared.fields import FUNCTION_TAKES, page_table_fields, scale_constants, scale_fields
from ..shared.listing import LISTED, Masking, carved, listing_attribute, listing_configs, masking_for
from ..shared.mma_tiles import BLOCK_ROWS, BLOCK_THREADS, count_tiles, tile_bytes
from .problem import fits_tensor_cores, problem_constants, problem_fields


@register_algorithm(FusedAttnForward, device="cuda", priority=70)
class MmaFusedAttn(KernelAlgorithm[FusedAttnParam]):
    """Every feature, on sm_80 and later."""

    name = "mma"
    takes = replace(FUNCTION_TAKES, inputs=(*FUNCTION_TAKES.inputs, *SERVING_INPUTS))
    steps_aside = True

    def is_available(self, args: Args[FusedAttnParam]) -> Availability:
        return fits_tensor_cores(args)

    def configs(self, args: Args[FusedAttnParam]) -> list[str | None]:
        return listing_configs(args, has_key_lists=False)

    def get_attribute(self, args: Args[FusedAttnParam]) -> Attribute:
        return self.attribute | listing_attribute(args, args.config == LISTED)

    def get_workspace_bundle(self, args: Args[FusedAttnParam]) -> WorkspaceBundle:
        chunks = masking_for(args, args.config == LISTED, has_key_lists=False).chunks()
        return WorkspaceBundle(None, [layout.nbytes for layout in chunks.values()])

    def prepare(self, args: Args[FusedAttnParam], config: str | None) -> Binder:
        # Both are compiled now, so that a later length that prefers the other compiles nothing.
        return {each: self._prepare(masking_for(args, each == LISTED, False)) for each in self.configs(args)}[config]

    def _prepare(self, masking: Masking) -> Binder:
        args, shape, build = masking.args, masking.args.problem, masking.prepare()
        # Wide heads take fewer keys, to fit the registers and the 99 KB of shared memory of sm_86.
        keys = 64 if max(shape.head_size, shape.value_size) <= 128 else 32
        shared_bytes = tile_bytes(BLOCK_ROWS + keys, shape.head_size) + tile_bytes(keys, shape.value_size)
        kernel = self.load(
            args,
            "attention_mma",
            **problem_constants(args, shape) | masking.constants(),
            **scale_constants(args.layouts),
            KeyElem=args.layouts["k"].dtype,
            ValueElem=args.layouts["v"].dtype,
            BLOCK_KEYS=keys,
            PAGED=shape.keys.storage is Storage.PAGED,
            SHARED_BYTES=shared_bytes,
        )

        def bind(tensors: Tensors, bundle: WorkspaceBundle) -> Launch:
            tensors = {**tensors, **carved(masking.chunks(), bundle)}
            problem = problem_fields(args.param, shape, tensors)
            masking.complete(problem, tensors)
            if is_by_token(tensors, "v_scale"):  # the values then load as real ones
                problem["value_scale"] = 1 / (1 - args.param.dropout_prob)
            launch = kernel.bind(
                count_tiles(shape.queries, shape.heads),
                BLOCK_THREADS,
                shared_bytes=shared_bytes,
                state=args.cuda.fault_state,
                problem=problem,
                page_table=page_table_fields(tensors, "k"),
                scales=scale_fields(tensors),
                value_unit=tensors["v"].dtype.unit,
            )
            return in_sequence(build(tensors), launch) if masking.is_listed else launch

        return bind
