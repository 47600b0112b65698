from dataclasses import replace

from ....opr.attention.forward import FusedAttnParam
from ....opr.attention.weights import AttnWeights, as_attention
from ....opr.core.algorithm import Args, Availability, Binder, register_algorithm
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ..forward.problem import fits_tensor_cores, problem_constants, problem_fields
from ..shared.mma_tiles import Tiling


@register_algorithm(AttnWeights, device="cuda", priority=70)
class MmaAttnWeights(KernelAlgorithm[FusedAttnParam]):
    name = "mma"

    def is_available(self, args: Args[FusedAttnParam]) -> Availability:
        return fits_tensor_cores(replace(args, layouts=as_attention(args.layouts)), "qk")

    def prepare(self, args: Args[FusedAttnParam], config: None) -> Binder:
        shape, weights = args.problem, args.layouts["weights"]
        tiling = Tiling(args.layouts["q"].dtype.itemsize, columns=64 if shape.head_size <= 128 else 32)
        shared_bytes = tiling.tile_bytes(tiling.rows + 2 * tiling.columns, shape.head_size)
        shared_bytes += tiling.itemsize * tiling.rows * (tiling.columns + 8)
        constants = problem_constants(args, shape) | tiling.constants
        kernel = self.load(args, "attention_weights_mma", **constants, SHARED_BYTES=shared_bytes)
        return lambda tensors, _: kernel.bind(
            tiling.count_tiles(shape.queries, shape.heads),
            tiling.threads,
            shared_bytes=shared_bytes,
            state=args.cuda.fault_state,
            problem=problem_fields(args.param, shape, as_attention(tensors)),
            weights=tensors["weights"],
            has_whole_words=weights.has_aligned_rows(16) and weights.shape[3] % 8 == 0,
        )
