from ...handle.attribute import Attribute
from ...handle.base import Handle, Launch
from ...opr.algorithm import Args, Availability, Tensors, register_algorithm
from ...opr.fused_attn import AttnShape, FusedAttnParam, attn_shape
from ...opr.fused_attn_backward import FusedAttnBackward
from ...opr.scores import has_float_bias
from ..common.devices import is_hopper
from ..common.sequence_map import fit_sequence_maps, sequence_map_fields
from ..fused_attn.wgmma_tiling import most_tiles, slab_bytes
from .passes import BindKernels, PassesAlgorithm
from .problem import DQ_SUM_CHANNELS, ONE_PASS, Pass, applies_rules, gradient_fields, pass_constants
from .staging import needs_staging
from .wgmma_tiling import ROWS, THREADS, prefers_one_pass, schedule_fields, tiling_for

_QUERY_SIDE, _KEY_SIDE = ("q", "diff"), ("k", "v")
SEPARATE_PASSES = "separate-passes"


def _has_plain_scores(args: Args[FusedAttnParam], shape: AttnShape) -> bool:
    return not (applies_rules(args, shape) or args.param.has_dropout)


def _fits_one_pass(args: Args[FusedAttnParam], shape: AttnShape) -> bool:
    is_plain = _has_plain_scores(args, shape) and not needs_staging(args)
    has_two_slabs = slab_bytes(shape) == 128 and 64 < shape.head_size <= DQ_SUM_CHANNELS >= shape.value_size
    return is_plain and has_two_slabs and {"dq", "dk", "dv"} <= args.layouts.keys()


@register_algorithm(FusedAttnBackward, device="cuda", priority=80)
class WgmmaFusedAttnBackward(PassesAlgorithm):
    """The Hopper kernel."""

    name = "wgmma"

    def is_supported(self, handle: Handle) -> Availability:
        return is_hopper(handle)

    def takes_in_place(self, args: Args[FusedAttnParam]) -> Availability:
        names = (*_QUERY_SIDE, *_KEY_SIDE, "dq", "dk", "dv")
        return fit_sequence_maps(args.layouts, [name for name in names if name in args.layouts])

    def configs(self, args: Args[FusedAttnParam]) -> tuple[str, ...]:
        shape = attn_shape(args.param, args.layouts)
        if not _fits_one_pass(args, shape):
            return (SEPARATE_PASSES,)
        return (ONE_PASS, SEPARATE_PASSES) if prefers_one_pass(args.param, shape) else (SEPARATE_PASSES, ONE_PASS)

    def get_attribute(self, args: Args[FusedAttnParam]) -> Attribute:
        return Attribute.DEFAULT if args.config == ONE_PASS else self.attribute

    def prepare_pass(self, args: Args[FusedAttnParam], shape: AttnShape, sweep: Pass) -> BindKernels:
        gpu, slab, renormalizes = args.cuda.gpu, slab_bytes(shape), has_float_bias(args.layouts)
        is_plain = _has_plain_scores(args, shape)
        tiling = tiling_for(shape, sweep, not is_plain, renormalizes, gpu)
        shared_bytes = tiling.shared_bytes(shape, sweep, renormalizes)
        kernel = self.load(
            args,
            "attention_backward_wgmma",
            **pass_constants(args, shape, sweep) | {"STARTS_FROM_TERMS": is_plain and sweep.has_key_rows},
            BLOCK_COLUMNS=tiling.columns,
            STAGES=tiling.stages,
            ROW_STAGES=tiling.row_stages,
            DRAIN=tiling.drain,
            SLAB_BYTES=slab,
            SHARED_BYTES=shared_bytes,
        )
        rows, columns = (_KEY_SIDE, _QUERY_SIDE) if sweep.has_key_rows else (_QUERY_SIDE, _KEY_SIDE)
        grid = min(most_tiles(*sweep.rows(shape), ROWS), gpu.sm_count)
        schedule = schedule_fields(args.param, shape, sweep, gpu)

        def bind(tensors: Tensors) -> Launch:
            def side(names: tuple[str, str], box_rows: int) -> dict[str, object]:
                first, second = (sequence_map_fields(tensors[name], slab, box_rows) for name in names)
                return {"for_scores": first, "for_dweights": second}

            results = {name: sequence_map_fields(tensors[name], slab, ROWS) for name in sweep.value[:2]}
            return kernel.bind(
                grid,
                THREADS,
                shared_bytes=shared_bytes,
                stream_state=args.cuda.stream_state,
                starts_early=True,
                rows=side(rows, ROWS),
                columns=side(columns, tiling.columns),
                from_scores=results.get("dq") or results.get("dk"),
                dv=results.get("dv"),
                problem=gradient_fields(args.param, shape, tensors),
                schedule=schedule,
            )

        return bind
