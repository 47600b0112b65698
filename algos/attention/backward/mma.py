from ....handle.attribute import Attribute
from ....opr.attention.backward import FusedAttnBackward
from ....opr.attention.forward import FusedAttnParam
from ....opr.core.algorithm import Args, Availability, register_algorithm
from ..shared.listing import LISTED, Masking, listing_attribute, listing_configs
from ..shared.mma_tiles import BLOCK_ROWS, BLOCK_THREADS, count_tiles
from .bias import operands_bytes
from .passes import BindKernels, PassesAlgorithm
from .problem import Pass, pass_constants, pass_fields


@register_algorithm(FusedAttnBackward, device="cuda", priority=70)
class MmaFusedAttnBackward(PassesAlgorithm):
    """Every feature, on sm_80 and later."""

    name = "mma"

    def takes_in_place(self, args: Args[FusedAttnParam]) -> Availability:
        return True

    def configs_in_place(self, args: Args[FusedAttnParam]) -> list[str | None]:
        return listing_configs(args, has_key_lists=True)

    def get_attribute(self, args: Args[FusedAttnParam]) -> Attribute:
        return self.attribute | listing_attribute(args, args.config == LISTED)

    def prepare_pass(self, masking: Masking, sweep: Pass) -> BindKernels:
        args, shape = masking.args, masking.args.problem

        def size(columns: int, stages: int) -> int:
            return operands_bytes(shape, BLOCK_ROWS + stages * columns)

        # Wide sums leave registers for fewer columns. Two blocks to an SM are worth more than a second stage.
        most, room = 64 if sweep.summed_width(shape) <= 128 else 32, args.cuda.gpu.shared_bytes
        choices = [(most, 2, room // 2), (most, 1, room // 2), (most, 2, room), (most, 1, room), (16, 1, room)]
        columns, stages = next(
            (columns, stages) for columns, stages, limit in choices if size(columns, stages) <= limit
        )
        kernel = self.load(
            args,
            "attention_backward_mma",
            **pass_constants(args, shape, sweep) | masking.constants(),
            BLOCK_COLUMNS=columns,
            STAGES=stages,
            SHARED_BYTES=size(columns, stages),
        )
        return lambda tensors: kernel.bind(
            count_tiles(*sweep.rows(shape)),
            BLOCK_THREADS,
            shared_bytes=size(columns, stages),
            problem=pass_fields(masking, sweep, tensors),
        )
