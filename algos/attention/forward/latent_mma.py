from ....handle.layout import round_up
from ....opr.attention.forward import FusedAttnForward, FusedAttnParam
from ....opr.core.algorithm import Args, register_algorithm
from .latent_pieces import CUTS_BYTES, BindMain, LatentAlgorithm, row_bytes

_FEWEST_STAGES, _MOST_STAGES = 2, 4
_FACTOR_BYTES, _PART_BYTES = 8, 4 * 4  # of a key, and of a score


@register_algorithm(FusedAttnForward, device="cuda", priority=60)
class LatentMmaFusedAttn(LatentAlgorithm):
    """Latent heads, wide heads and `key_slots`, on sm_80 and later."""

    name = "latent_mma"
    tile_rows = 32

    def prepare_main(self, args: Args[FusedAttnParam], grid: int, values_are_keys: bool) -> BindMain:
        for keys in (32, 16):
            fixed = keys * self.tile_rows * _PART_BYTES + CUTS_BYTES
            stage_bytes = keys * (row_bytes(args.problem, values_are_keys) + _FACTOR_BYTES)
            stages = min((args.cuda.gpu.shared_bytes - fixed) // stage_bytes, _MOST_STAGES)
            if stages >= _FEWEST_STAGES:
                break
        shared_bytes = round_up(fixed + stages * stage_bytes, 1024)
        constants = self.constants(args, values_are_keys) | {"BLOCK_KEYS": keys, "STAGES": stages}
        kernel = self.load(args, "attention_latent_mma", **constants, SHARED_BYTES=shared_bytes)
        return lambda common, _: kernel.bind(grid, 8 * self.tile_rows, shared_bytes=shared_bytes, **common)
