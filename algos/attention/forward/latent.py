import math
from typing import Any, NamedTuple

from ....handle.base import Handle, Launch
from ....handle.layout import round_up
from ....opr.attention.forward import AttnShape, FusedAttnForward, FusedAttnParam
from ....opr.core.algorithm import Args, Availability, Tensors, register_algorithm
from ...toolkit.devices import is_hopper
from ..shared.sequence_map import fit_sequence_maps, sequence_map_fields
from .latent_pieces import SLAB_BYTES, BindMain, Division, LatentAlgorithm, count_slabs, fills_pairs, row_bytes
from .wgmma import FEWEST_BOX_KEYS

_THREADS, _TILE_ROWS, _MOST_HELD_SLABS = 512, 64, 6
_ENOUGH_STAGES, _MOST_STAGES = 3, 6
_BYTES_A_STAGE, _OTHER_BYTES = 800, 672  # beside the tiles: a stage's factors and barriers, and the queue of pieces
_FEW_ROWS = 32
"""With so few, DRAM sets the pace, and a stage should be freed as soon as it can."""


class _Room(NamedTuple):
    """The kernel's shared memory."""

    block_keys: int
    scarce_slabs: int
    held_slabs: int
    stages: int
    stage_bytes: int
    shared_bytes: int


def _plan_room(shape: AttnShape, values_are_keys: bool, limit: int) -> _Room:
    (key_slabs, value_slabs), a_slab = count_slabs(shape), _TILE_ROWS * SLAB_BYTES
    held = min(key_slabs, _MOST_HELD_SLABS)

    def room(keys: int, scarce: int) -> _Room:
        fixed = (key_slabs - held + 2 * scarce) * a_slab + _OTHER_BYTES
        stage_bytes = max(keys * row_bytes(shape, values_are_keys), key_slabs * a_slab) - scarce * a_slab
        stages = min((limit - fixed) // (stage_bytes + _BYTES_A_STAGE), _MOST_STAGES)
        in_all = round_up(fixed + stages * (stage_bytes + _BYTES_A_STAGE), 1024)
        return _Room(keys, scarce, held, stages, stage_bytes, in_all)

    rooms = [room(64, 0), *[room(64, 2)] * (values_are_keys and value_slabs >= 4), room(32, 0)]
    return next((each for each in rooms if each.stages >= _ENOUGH_STAGES), rooms[-1])


def _widens(args: Args[FusedAttnParam]) -> bool:
    return args.layouts["k"].dtype.is_quantized or args.layouts["v"].dtype.is_quantized


def _box_keys(args: Args[FusedAttnParam], block_keys: int) -> int:
    """0 where TMA cannot load the keys. A box would also bring those behind a window, which may be NaN."""
    layouts = args.layouts
    if _widens(args) or "key_slots" in layouts or args.param.window_left >= 0 or not fit_sequence_maps(layouts, "kv"):
        return 0
    keys = math.gcd(block_keys, layouts["k"].shape[1]) if "page_table" in layouts else block_keys
    return keys if keys >= FEWEST_BOX_KEYS and layouts["k"].size else 0


@register_algorithm(FusedAttnForward, device="cuda", priority=65)
class LatentFusedAttn(LatentAlgorithm):
    """Latent heads, wide heads and `key_slots`, on Hopper."""

    name = "latent"
    tile_rows = _TILE_ROWS

    def is_supported(self, handle: Handle) -> Availability:
        return is_hopper(handle)

    def prepare_main(self, args: Args[FusedAttnParam], grid: int, values_are_keys: bool) -> BindMain:
        room = _plan_room(args.problem, values_are_keys, args.cuda.gpu.shared_bytes)
        box_keys, division = _box_keys(args, room.block_keys), Division.of(args, _TILE_ROWS)
        constants = self.constants(args, values_are_keys) | {name.upper(): x for name, x in room._asdict().items()}
        constants["PARTNERS"] = 2 if box_keys and fills_pairs(args.problem, _TILE_ROWS) else 1
        kernel = self.load(args, "attention_latent", **constants, BOX_KEYS=box_keys)
        frees_early = _widens(args) or room.stages < _ENOUGH_STAGES or division.rows_a_unit <= _FEW_ROWS

        reads_once = bool(division.units <= args.problem.batch * args.problem.kv_heads)
        hints: dict[str, Any] = {"hides_softmax": not frees_early, "reads_once": reads_once}

        def bind(common: dict[str, Any], tensors: Tensors) -> Launch:
            maps: dict[str, Any] = {
                name: sequence_map_fields(tensors[name] if box_keys else None, SLAB_BYTES, box_keys) for name in "kv"
            }
            return kernel.bind(grid, _THREADS, shared_bytes=room.shared_bytes, **common, **maps, **hints)

        return bind
