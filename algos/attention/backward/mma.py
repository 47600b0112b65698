from collections.abc import Sequence

from ....handle.attribute import Attribute
from ....handle.base import Launch
from ....handle.dtype import FLOATS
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
from ..shared.listing import LISTED, Masking, listed_or_not, masking_for
from ..shared.mma_tiles import Variant, lacks_room
from .key_parts import count_key_parts, dealing_fields, key_parts_fields, key_parts_layout
from .mma_operands import fit_operands, operands_bytes
from .mma_tiling import passes_of, places_of, tiling_of
from .passes import BindKernels, PassesAlgorithm
from .problem import Pass, pass_constants, pass_fields
from .schedule import schedule_for


def _best_parts(args: Args[FusedAttnParam]) -> int:
    if not (sweep := passes_of(args)[-1]).has_key_rows:
        return 1
    tiling = tiling_of(args, sweep)
    return count_key_parts(args.param, args.problem, tiling.rows, places_of(args, sweep, tiling))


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
        return self.attribute | Variant.attribute(args.config, args)

    def masking(self, args: Args[FusedAttnParam]) -> Masking:
        return masking_for(args, args.config.is_listed, has_key_lists=True)

    def passes(self, args: Args[FusedAttnParam]) -> list[Pass]:
        return passes_of(args)

    def chunks(self, args: Args[FusedAttnParam]) -> dict[str, TensorLayout]:
        chunks = super().chunks(args)
        if args.config.is_split:
            chunks["key_parts"] = key_parts_layout(args.layouts["k"], args.problem, maximum(_best_parts(args), 2))
        return chunks

    def prepare_pass(self, masking: Masking, sweep: Pass) -> BindKernels:
        args, shape, tiling = masking.args, masking.args.problem, tiling_of(masking.args, sweep)
        constants = pass_constants(args, shape, sweep) | masking.constants() | tiling.constants
        shared_bytes, places = operands_bytes(shape, sweep, tiling), places_of(args, sweep, tiling)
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
