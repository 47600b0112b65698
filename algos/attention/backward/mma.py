from ....opr.attention.backward import FusedAttnBackward
from ....opr.attention.forward import AttnShape, FusedAttnParam
from ....opr.core.algorithm import Args, Availability, register_algorithm
from ..shared.mma_tiles import BLOCK_ROWS, BLOCK_THREADS, count_tiles
from .bias import operands_bytes
from .passes import BindKernels, PassesAlgorithm
from .problem import Pass, gradient_fields, pass_constants


@register_algorithm(FusedAttnBackward, device="cuda", priority=70)
class MmaFusedAttnBackward(PassesAlgorithm):
    """Every feature, on sm_80 and later."""

    name = "mma"

    def takes_in_place(self, args: Args[FusedAttnParam]) -> Availability:
        return True

    def prepare_pass(self, args: Args[FusedAttnParam], shape: AttnShape, sweep: Pass) -> BindKernels:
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
            **pass_constants(args, shape, sweep),
            BLOCK_COLUMNS=columns,
            STAGES=stages,
            SHARED_BYTES=size(columns, stages),
        )
        return lambda tensors: kernel.bind(
            count_tiles(*sweep.rows(shape)),
            BLOCK_THREADS,
            shared_bytes=size(columns, stages),
            problem=gradient_fields(args.param, shape, tensors),
        )
