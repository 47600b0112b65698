from enum import StrEnum

from ....handle.attribute import Attribute
from ....handle.base import Handle, Launch
from ....handle.cuda.kernel import Kernel
from ....handle.layout import TensorLayout
from ....handle.symbols import minimum
from ....opr.attention.backward import FusedAttnBackward
from ....opr.attention.forward import FusedAttnParam
from ....opr.core.algorithm import Args, Availability, Binder, Tensors, register_algorithm
from ...toolkit.devices import is_hopper
from ..forward.tiles import most_tiles
from ..forward.wgmma_tiling import Extras, slab_bytes
from ..shared import listing
from ..shared.listing import Masking
from ..shared.sequence_map import fit_sequence_maps, sequence_map_fields
from ..shared.staged_bias import (
    aligned_bias_chunks,
    is_worth_aligning,
    may_stage_bias,
    prepare_aligning,
    staged_bias_fields,
)
from .key_parts import count_key_parts, dealing_fields, key_parts_fields, key_parts_layout
from .one_pass import dq_sum_chunks, is_worth_one_pass, load_one_pass, prepare_one_pass, takes_one_pass
from .passes import BindKernels, PassesAlgorithm
from .problem import Pass, applies_rules, main_passes, pass_constants, pass_fields
from .schedule import schedule_for
from .wgmma_tiling import ROWS, THREADS, WIDEST_BESIDE_A_BIAS, Tiling, tiling_for

_QUERY_SIDE, _KEY_SIDE = ("q", "diff"), ("k", "v")


class Scheme(StrEnum):
    """How the gradients are summed. All but BATCH_INVARIANT may cut a tile of keys into parts."""

    FIVE_PRODUCTS = "five-products"
    SEVEN_PRODUCTS = "seven-products"
    BATCH_INVARIANT = "batch-invariant"
    UNORDERED = "unordered"
    LISTED = listing.LISTED
    """Seven products, on a block mask that is made from a dense one."""


_IN_ONE_PASS = (Scheme.FIVE_PRODUCTS, Scheme.UNORDERED)


def _key_parts(args: Args[FusedAttnParam]) -> int:
    if args.config is Scheme.BATCH_INVARIANT or not args.layouts.keys() & {"dk", "dv"}:
        return 1
    # Two passes along the keys share the GPU.
    sm_count = args.cuda.gpu.sm_count // (2 if {Pass.KEYS, Pass.VALUES} <= {*main_passes(args, args.problem)} else 1)
    return count_key_parts(args.param, args.problem, ROWS, sm_count)


def _aligns_bias(args: Args[FusedAttnParam]) -> bool:
    return max(args.problem.head_size, args.problem.value_size) <= WIDEST_BESIDE_A_BIAS and is_worth_aligning(args)


def _extras(args: Args[FusedAttnParam]) -> Extras:
    bias = args.layouts.get("bias")
    has_odd_bias = bias is not None and (bias.dtype.itemsize != 2 or args.param.has_functions or args.param.softcap > 0)
    if args.param.has_dropout or args.param.mask_mod or has_odd_bias or "key_windows" in args.layouts:
        return Extras.MANY
    return Extras.FEW if applies_rules(args, args.problem) else Extras.NONE


@register_algorithm(FusedAttnBackward, device="cuda", priority=80)
class WgmmaFusedAttnBackward(PassesAlgorithm):
    """The Hopper kernels."""

    name = "wgmma"

    def is_supported(self, handle: Handle) -> Availability:
        return is_hopper(handle)

    def takes_in_place(self, args: Args[FusedAttnParam]) -> Availability:
        names = (*_QUERY_SIDE, *_KEY_SIDE, "dq", "dk", "dv")
        return fit_sequence_maps(args.layouts, [name for name in names if name in args.layouts])

    def configs_in_place(self, args: Args[FusedAttnParam]) -> list[Scheme]:
        if not takes_one_pass(args):
            ways = listing.listed_or_not(args, has_key_lists=True)
            schemes = [Scheme.LISTED if way and len(ways) > 1 else Scheme.SEVEN_PRODUCTS for way in ways]
            return [*schemes, Scheme.BATCH_INVARIANT]
        if is_worth_one_pass(args, _key_parts(args)):
            return [Scheme.FIVE_PRODUCTS, Scheme.SEVEN_PRODUCTS, Scheme.BATCH_INVARIANT, Scheme.UNORDERED]
        return [Scheme.SEVEN_PRODUCTS, Scheme.FIVE_PRODUCTS, Scheme.BATCH_INVARIANT, Scheme.UNORDERED]

    def get_attribute(self, args: Args[FusedAttnParam]) -> Attribute:
        if args.config in (None, Scheme.BATCH_INVARIANT):
            return self.attribute
        repeats = Attribute.DEFAULT if args.config is Scheme.UNORDERED else self.attribute
        return repeats | Attribute.ACCURACY_DEPEND_ON_BATCH

    def passes(self, args: Args[FusedAttnParam]) -> list[Pass]:
        return [Pass.QUERIES, Pass.ALL] if args.config in _IN_ONE_PASS else super().passes(args)

    def chunks(self, args: Args[FusedAttnParam]) -> dict[str, TensorLayout]:
        chunks = super().chunks(args)
        if (parts := _key_parts(args)) > 1:
            chunks["key_parts"] = key_parts_layout(args.layouts["k"], args.problem, parts)
        chunks |= aligned_bias_chunks(args.layouts) if _aligns_bias(args) else {}
        return chunks | dq_sum_chunks(args.problem) if args.config in _IN_ONE_PASS else chunks

    def prepare_in_place(self, args: Args[FusedAttnParam], config: Scheme) -> Binder:
        # A later length may prefer the other scheme, and should compile nothing.
        if takes_one_pass(args) and config is not Scheme.BATCH_INVARIANT:
            load_one_pass(args)
            self._load(Masking(args), Pass.KEYS_AND_VALUES)
        return super().prepare_in_place(args, config)

    def prepare_copies(self, args: Args[FusedAttnParam]) -> list[BindKernels]:
        # It is compiled in any case, as a later length may need it.
        return [prepare_aligning(args)] * _aligns_bias(args) if may_stage_bias(args.layouts) else []

    def prepare_pass(self, masking: Masking, sweep: Pass) -> BindKernels:
        args = masking.args
        if sweep is Pass.ALL:
            return prepare_one_pass(args, _key_parts(args), keeps_order=args.config is not Scheme.UNORDERED)
        bind = self._prepare_sweep(masking, sweep, _key_parts(args) if sweep.has_key_rows else 1)
        if args.config in _IN_ONE_PASS:  # without a dq, the pass only measures large rows
            return lambda tensors: bind({name: x for name, x in tensors.items() if name != "dq"})
        return bind

    def _load(self, masking: Masking, sweep: Pass) -> tuple[Kernel, Tiling]:
        args, shape = masking.args, masking.args.problem
        is_plain = not (applies_rules(args, shape) or args.param.has_dropout)
        # Narrow heads are bound by their arithmetic, not by shared memory.
        starts_from_terms = is_plain and sweep.has_key_rows and shape.head_size > 64
        tiling = tiling_for(shape, sweep, _extras(args), masking.is_listed, may_stage_bias(args.layouts), args.cuda.gpu)
        constants = pass_constants(args, shape, sweep, starts_from_terms) | masking.constants()
        kernel = self.load(
            args,
            "attention_backward_wgmma",
            **constants | {"STAGES_BIAS": tiling.stages_bias},
            BLOCK_COLUMNS=tiling.columns,
            STAGES=tiling.stages,
            ROW_STAGES=tiling.row_stages,
            DRAIN=tiling.drain,
            SLAB_BYTES=slab_bytes(shape),
            SHARED_BYTES=tiling.shared_bytes(shape, sweep),
        )
        return kernel, tiling

    def _prepare_sweep(self, masking: Masking, sweep: Pass, parts: int) -> BindKernels:
        args, shape = masking.args, masking.args.problem
        gpu, slab, (kernel, tiling) = args.cuda.gpu, slab_bytes(shape), self._load(masking, sweep)
        rows, columns = (_KEY_SIDE, _QUERY_SIDE) if sweep.has_key_rows else (_QUERY_SIDE, _KEY_SIDE)
        grid = minimum(parts * most_tiles(*sweep.rows(shape), ROWS), gpu.sm_count)
        schedule = schedule_for(masking, sweep, ROWS, parts, gpu.sm_count)

        def bind(tensors: Tensors) -> Launch:
            def side(names: tuple[str, str], box_rows: int) -> dict[str, object]:
                first, second = (sequence_map_fields(tensors[name], slab, box_rows) for name in names)
                return {"for_scores": first, "for_dweights": second}

            results = {name: sequence_map_fields(tensors[name], slab, ROWS) for name in sweep.value if name in tensors}
            box = (tiling.columns, ROWS) if sweep.has_key_rows else (ROWS, tiling.columns)
            bias = staged_bias_fields(tensors, *box) if tiling.stages_bias else None
            problem = pass_fields(masking, sweep, tensors)
            problem["forward"]["rules"]["stages_bias"] = bias is not None
            return kernel.bind(
                grid,
                THREADS,
                shared_bytes=tiling.shared_bytes(shape, sweep),
                stream_state=args.cuda.stream_state,
                starts_early=True,
                rows=side(rows, ROWS),
                columns=side(columns, tiling.columns),
                from_scores=results.get("dq") or results.get("dk"),
                dv=results.get("dv"),
                problem=problem,
                bias=bias,
                parts=key_parts_fields(tensors),
                **dealing_fields(shape, parts),
                schedule=schedule._asdict(),
            )

        return bind
