from collections.abc import Sequence

from ....handle.attribute import Attribute
from ....handle.dtype import FLOATS, HALF_FLOATS
from ....opr.attention.backward import FusedAttnBackward
from ....opr.attention.forward import FusedAttnParam
from ....opr.core.algorithm import Args, Availability, register_algorithm
from ..forward.problem import WIDEST_HEADS, fits_tensor_cores
from ..shared.listing import LISTED, Masking, listing_attribute, listing_configs
from ..shared.mma_tiles import lacks_room
from .mma_operands import fit_operands, operands_bytes, tiling_for
from .passes import BindKernels, PassesAlgorithm
from .problem import Pass, main_passes, pass_constants, pass_fields


@register_algorithm(FusedAttnBackward, device="cuda", priority=70)
class MmaFusedAttnBackward(PassesAlgorithm):
    """Every feature, on sm_80 and later."""

    name = "mma"

    def takes_heads(self, args: Args[FusedAttnParam], names: Sequence[str]) -> Availability:
        return fits_tensor_cores(args, names, WIDEST_HEADS, FLOATS) and (bool(fit_operands(args)) or lacks_room(args))

    def takes_in_place(self, args: Args[FusedAttnParam]) -> Availability:
        return True

    def configs_in_place(self, args: Args[FusedAttnParam]) -> list[str | None]:
        return listing_configs(args, has_key_lists=True)

    def get_attribute(self, args: Args[FusedAttnParam]) -> Attribute:
        return self.attribute | listing_attribute(args, args.config == LISTED)

    def passes(self, args: Args[FusedAttnParam]) -> list[Pass]:
        return main_passes(args, args.problem, tiling_for(args).slices)

    def prepare_pass(self, masking: Masking, sweep: Pass) -> BindKernels:
        args, shape = masking.args, masking.args.problem
        # Wide sums and float32 leave registers for fewer columns.
        most = 64 if args.layouts["q"].dtype in HALF_FLOATS and sweep.summed_width(shape) <= 128 else 32
        tiling = tiling_for(args, [(columns, stages) for columns in (most, most // 2, 16) for stages in (2, 1)])
        constants = pass_constants(args, shape, sweep) | masking.constants() | tiling.constants
        shared_bytes = operands_bytes(shape, tiling)
        kernel = self.load(args, "attention_backward_mma", **constants, STAGES=tiling.stages, SHARED_BYTES=shared_bytes)
        return lambda tensors: kernel.bind(
            tiling.count_tiles(*sweep.rows(shape)),
            tiling.threads,
            shared_bytes=shared_bytes,
            problem=pass_fields(masking, sweep, tensors),
        )
