from ....handle.base import Handle, Launch
from ....handle.symbols import minimum
from ....opr.attention.backward import FusedAttnBackward
from ....opr.attention.forward import AttnShape, FusedAttnParam
from ....opr.core.algorithm import Args, Availability, Tensors, register_algorithm
from ...toolkit.devices import is_hopper
from ..forward.wgmma_tiling import most_tiles, slab_bytes
from ..shared.sequence_map import fit_sequence_maps, sequence_map_fields
from .passes import BindKernels, PassesAlgorithm
from .problem import Pass, applies_rules, gradient_fields, pass_constants
from .wgmma_tiling import ROWS, THREADS, has_long_tiles, schedule_fields, tiling_for

_QUERY_SIDE, _KEY_SIDE = ("q", "diff"), ("k", "v")


@register_algorithm(FusedAttnBackward, device="cuda", priority=80)
class WgmmaFusedAttnBackward(PassesAlgorithm):
    """The Hopper kernel."""

    name = "wgmma"

    def is_supported(self, handle: Handle) -> Availability:
        return is_hopper(handle)

    def takes_in_place(self, args: Args[FusedAttnParam]) -> Availability:
        names = (*_QUERY_SIDE, *_KEY_SIDE, "dq", "dk", "dv")
        return fit_sequence_maps(args.layouts, [name for name in names if name in args.layouts])

    def prepare_pass(self, args: Args[FusedAttnParam], shape: AttnShape, sweep: Pass) -> BindKernels:
        gpu, slab = args.cuda.gpu, slab_bytes(shape)
        is_plain = not (applies_rules(args, shape) or args.param.has_dropout)
        # Narrow heads are bound by their arithmetic, not by shared memory.
        starts_from_terms = is_plain and sweep.has_key_rows and shape.head_size > 64
        for_short, for_long = (tiling_for(shape, sweep, not is_plain, gpu, is_long) for is_long in (False, True))
        constants = pass_constants(args, shape, sweep, starts_from_terms)
        # Both are compiled now, so that a later length that prefers the other one compiles nothing.
        kernels = {
            each: self.load(
                args,
                "attention_backward_wgmma",
                **constants,
                BLOCK_COLUMNS=each.columns,
                STAGES=each.stages,
                ROW_STAGES=each.row_stages,
                DRAIN=each.drain,
                CONSUMER_REGISTERS=each.registers,
                SLAB_BYTES=slab,
                SHARED_BYTES=each.shared_bytes(shape, sweep),
            )
            for each in {for_short, for_long}
        }
        tiling = for_long if has_long_tiles(args.param, shape) else for_short
        kernel, shared_bytes = kernels[tiling], tiling.shared_bytes(shape, sweep)
        rows, columns = (_KEY_SIDE, _QUERY_SIDE) if sweep.has_key_rows else (_QUERY_SIDE, _KEY_SIDE)
        grid = minimum(most_tiles(*sweep.rows(shape), ROWS), gpu.sm_count)
        schedule = schedule_fields(args.param, shape, sweep, gpu)

        def bind(tensors: Tensors) -> Launch:
            def side(names: tuple[str, str], box_rows: int) -> dict[str, object]:
                first, second = (sequence_map_fields(tensors[name], slab, box_rows) for name in names)
                return {"for_scores": first, "for_dweights": second}

            results = {name: sequence_map_fields(tensors[name], slab, ROWS) for name in sweep.value if name in tensors}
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
