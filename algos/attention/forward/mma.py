from dataclasses import replace
from functools import partial

from ....handle.attribute import Attribute
from ....handle.base import Launch
from ....handle.dtype import FLOATS
from ....handle.workspace import WorkspaceBundle
from ....opr.attention.cache_scales import is_by_token
from ....opr.attention.forward import SERVING_INPUTS, AttnShape, FusedAttnForward, FusedAttnParam
from ....opr.attention.sequences import Storage
from ....opr.core.algorithm import Args, Availability, Binder, Tensors, in_sequence, register_algorithm
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ..shared.fields import FUNCTION_TAKES, page_table_fields, scale_constants, scale_fields
from ..shared.listing import LISTED, Masking, carved, listing_attribute, listing_configs, masking_for
from ..shared.mma_tiles import Tiling, fit_tiling, lacks_room
from .problem import MAX_HEAD_SIZE, WIDEST_HEADS, fits_tensor_cores, problem_constants, problem_fields


def _shared_bytes(shape: AttnShape, tiling: Tiling) -> int:
    tiles = tiling.tile_bytes(tiling.rows + tiling.columns, shape.head_size)
    return (
        tiles + tiling.tile_bytes(tiling.columns, shape.value_size) + tiling.sliced_product_bytes + 4 * tiling.columns
    )


def _tiling(args: Args[FusedAttnParam]) -> Tiling | None:
    shape, itemsize = args.problem, args.layouts["q"].dtype.itemsize
    widest = max(shape.head_size, shape.value_size)
    # Wide heads and float32 leave registers for fewer keys.
    steps = [(64, 1)] if itemsize == 2 and widest <= 128 else [(32, 1), (16, 1)]
    size = partial(_shared_bytes, shape)
    return fit_tiling(itemsize, widest, shape.value_size, steps, size, args.cuda.gpu.shared_bytes)


@register_algorithm(FusedAttnForward, device="cuda", priority=70)
class MmaFusedAttn(KernelAlgorithm[FusedAttnParam]):
    """Every feature, on sm_80 and later."""

    name = "mma"
    takes = replace(FUNCTION_TAKES, inputs=(*FUNCTION_TAKES.inputs, *SERVING_INPUTS))
    steps_aside = True

    def is_available(self, args: Args[FusedAttnParam]) -> Availability:
        return fits_tensor_cores(args, widest=WIDEST_HEADS, dtypes=FLOATS) and (bool(_tiling(args)) or lacks_room(args))

    def goes_after(self, args: Args[FusedAttnParam]) -> str | None:
        return "latent_mma" if max(args.problem.head_size, args.problem.value_size) > MAX_HEAD_SIZE else None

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
        tiling = _tiling(args)
        assert tiling
        shared_bytes = _shared_bytes(shape, tiling)
        kernel = self.load(
            args,
            "attention_mma",
            **problem_constants(args, shape) | masking.constants() | tiling.constants,
            **scale_constants(args.layouts),
            KeyElem=args.layouts["k"].dtype,
            ValueElem=args.layouts["v"].dtype,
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
                tiling.count_tiles(shape.queries, shape.heads),
                tiling.threads,
                shared_bytes=shared_bytes,
                state=args.cuda.fault_state,
                problem=problem,
                page_table=page_table_fields(tensors, "k"),
                scales=scale_fields(tensors),
                value_unit=tensors["v"].dtype.unit,
            )
            return in_sequence(build(tensors), launch) if masking.is_listed else launch

        return bind
