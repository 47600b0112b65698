from dataclasses import replace

from ....opr.attention.forward import FusedAttnParam
from ....opr.attention.weights import AttnWeights, as_attention
from ....opr.core.algorithm import Args, Availability, Binder, register_algorithm
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ..forward.problem import fits_tensor_cores, problem_constants, problem_fields
from ..shared.mma_tiles import BLOCK_ROWS, BLOCK_THREADS, count_tiles, tile_bytes


@register_algorithm(AttnWeights, device="cuda", priority=70)
class MmaAttnWeights(KernelAlgorithm[FusedAttnParam]):
    name = "mma"

    def is_available(self, args: Args[FusedAttnParam]) -> Availability:
        return fits_tensor_cores(replace(args, layouts=as_attention(args.layouts)), "qk")

    def prepare(self, args: Args[FusedAttnParam], config: None) -> Binder:
        shape, weights = args.problem, args.layouts["weights"]
        keys = 64 if shape.head_size <= 128 else 32
        shared_bytes = tile_bytes(BLOCK_ROWS + 2 * keys, shape.head_size) + tile_bytes(BLOCK_ROWS, keys)
        kernel = self.load(
            args, "attention_weights_mma", **problem_constants(args, shape), BLOCK_KEYS=keys, SHARED_BYTES=shared_bytes
        )
        return lambda tensors, _: kernel.bind(
            count_tiles(shape.queries, shape.heads),
            BLOCK_THREADS,
            shared_bytes=shared_bytes,
            state=args.cuda.fault_state,
            problem=problem_fields(args.param, shape, as_attention(tensors)),
            weights=tensors["weights"],
            has_whole_words=weights.has_aligned_rows(16) and weights.shape[3] % 8 == 0,
        )
