from collections.abc import Sequence
from functools import partial

from ....handle.attribute import Attribute
from ....handle.base import Launch
from ....handle.dtype import FLOATS, HALF_FLOATS
from ....handle.layout import TensorLayout, ceil_div
from ....handle.symbols import maximum
from ....opr.attention.backward import FusedAttnBackward
from ....opr.attention.forward import FusedAttnParam
from ....opr.attention.sequences import Storage
from ....opr.core.algorithm import Args, Availability, Tensors, register_algorithm
from ...toolkit.divisor import divisor_fields
from ..forward.problem import WIDEST_HEADS, fits_tensor_cores
from ..forward.tiles import most_tiles
from ..shared.dense_order import dense_order
from ..shared.listing import LISTED, Masking, listed_or_not, listing_attribute, masking_for
from ..shared.mma_tiles import (
    AMPLE_SHARED_BYTES,
    Tiling,
    Variant,
    count_resident,
    count_slices,
    first_to_fill,
    lacks_room,
)
from .key_parts import count_key_parts, dealing_fields, key_parts_fields, key_parts_layout
from .mma_operands import fit_operands, operands_bytes, tiling_for
from .passes import BindKernels, PassesAlgorithm
from .problem import Pass, applies_rules, main_passes, pass_constants, pass_fields
from .schedule import schedule_for

FORCED = {}


def _tall_tilings(args: Args[FusedAttnParam], sweep: Pass) -> list[Tiling]:
    """For 16-bit heads that are not sliced, the best first. Each has the most columns that leave it registers."""
    summed = sweep.summed_width(args.problem)
    has_extras = args.param.has_dropout or applies_rules(args, args.problem)
    two_strips = Tiling(2, 64 if summed <= 64 and not sweep.has_key_rows else 32, rows=128, stages=2, warp_strips=2)
    one_strip = Tiling(2, 32 if has_extras and summed > 128 else 64, rows=128, stages=2)
    if summed <= 128 and not has_extras:
        return [two_strips, two_strips._replace(columns=32), one_strip]
    return [one_strip, one_strip._replace(rows=64)]


def _tiling(args: Args[FusedAttnParam], sweep: Pass) -> Tiling:
    if forced := FORCED.get(sweep.has_key_rows):
        return forced
    # A second block on the SM hides a load as well as a second stage does.
    steps = [(32, 2), (16, 2), (16, 1)] if count_slices(args) > 1 else [(32, 2), (32, 1), (16, 2), (16, 1)]
    usual = tiling_for(args, sweep, steps)
    if args.layouts["q"].dtype not in HALF_FLOATS or usual.slices > 1:
        return usual
    tall, size, gpu = _tall_tilings(args, sweep), partial(operands_bytes, args.problem, sweep), args.cuda.gpu
    if gpu.shared_bytes < AMPLE_SHARED_BYTES:  # those GPUs' tensor cores are so slow that four warps keep them busy
        return next((each for each in tall if size(each) <= gpu.shared_bytes), usual)
    return first_to_fill(tall, size, gpu) or usual


def _places(args: Args[FusedAttnParam], sweep: Pass, tiling: Tiling) -> int:
    """The tiles that run at once."""
    gpu = args.cuda.gpu
    return gpu.sm_count * count_resident(tiling, partial(operands_bytes, args.problem, sweep), gpu)


def _passes(args: Args[FusedAttnParam]) -> list[Pass]:
    return main_passes(args, args.problem, 2 if FORCED.get(True) and FORCED[True].roles == 2 else count_slices(args))


def _best_parts(args: Args[FusedAttnParam]) -> int:
    if not (sweep := _passes(args)[-1]).has_key_rows:
        return 1
    tiling = _tiling(args, sweep)
    return count_key_parts(args.param, args.problem, tiling.rows, _places(args, sweep, tiling))


@register_algorithm(FusedAttnBackward, device="cuda", priority=70)
class MmaFusedAttnBackward(PassesAlgorithm):
    """Every feature, on sm_80 and later."""

    name = "mma"

    def takes_heads(self, args: Args[FusedAttnParam], names: Sequence[str]) -> Availability:
        fits = fits_tensor_cores(args, names, WIDEST_HEADS, FLOATS)
        return fits and (bool(fit_operands(args, Pass.BIAS)) or lacks_room(args))  # no pass needs more

    def takes_in_place(self, args: Args[FusedAttnParam]) -> Availability:
        return True

    def configs_in_place(self, args: Args[FusedAttnParam]) -> list[Variant]:
        splits_first = bool(_best_parts(args) > 1)
        splits = (splits_first, not splits_first) if args.layouts.keys() & {"dk", "dv"} else (False,)
        return [Variant(way == LISTED, each) for way in listed_or_not(args, has_key_lists=True) for each in splits]

    def get_attribute(self, args: Args[FusedAttnParam]) -> Attribute:
        if args.config is None:  # its parts have their own
            return self.attribute
        if args.config.is_split:
            return self.attribute | Attribute.ACCURACY_DEPEND_ON_BATCH
        return self.attribute | listing_attribute(args, args.config.is_listed)

    def masking(self, args: Args[FusedAttnParam]) -> Masking:
        return masking_for(args, args.config.is_listed, has_key_lists=True)

    def passes(self, args: Args[FusedAttnParam]) -> list[Pass]:
        return _passes(args)

    def chunks(self, args: Args[FusedAttnParam]) -> dict[str, TensorLayout]:
        chunks = super().chunks(args)
        if args.config.is_split:
            chunks["key_parts"] = key_parts_layout(args.layouts["k"], args.problem, maximum(_best_parts(args), 2))
        return chunks

    def prepare_pass(self, masking: Masking, sweep: Pass) -> BindKernels:
        args, shape, tiling = masking.args, masking.args.problem, _tiling(masking.args, sweep)
        constants = pass_constants(args, shape, sweep) | masking.constants() | tiling.constants
        shared_bytes, places = operands_bytes(shape, sweep, tiling), _places(args, sweep, tiling)
        kernel = self.load(args, "attention_backward_mma", **constants, SHARED_BYTES=shared_bytes)

        def bind(tensors: Tensors) -> Launch:
            parts = tensors["key_parts"].shape[0] if sweep.has_key_rows and "key_parts" in tensors else 1
            (rows, heads), schedule = sweep.rows(shape), schedule_for(masking, sweep, tiling.rows, parts, places)
            if rows.storage is Storage.PACKED:
                grid, order = most_tiles(rows, heads * parts, tiling.rows), None
            else:
                grid, order = dense_order(rows.batch, heads * parts, ceil_div(rows.rows, tiling.rows), schedule)
            dealing = dealing_fields(shape, parts)
            return kernel.bind(
                grid,
                tiling.threads,
                shared_bytes=shared_bytes,
                problem=pass_fields(masking, sweep, tensors),
                parts=key_parts_fields(tensors),
                group_size=divisor_fields(shape.group_size),
                part_count=divisor_fields(parts),
                heads_a_part=dealing["heads_a_part"],
                runs=divisor_fields(dealing["runs"]),
                order=order,
                schedule=schedule._asdict(),
            )

        return bind
