"""The host side of tiles.cuh: how heads are packed into tiles of so many `rows`, their order, and their keys' splits.
`places` counts the tiles that the GPU runs at once."""

from ....handle.cuda.handle import Gpu
from ....handle.layout import ceil_div, round_up
from ....handle.symbols import maximum, minimum
from ....opr.attention.block_mask import SIDE
from ....opr.attention.forward import AttnShape, FusedAttnParam
from ....opr.attention.sequences import Sequences, Storage
from ..shared.key_splits import KeySplits, Work, count_shares
from ..shared.listing import Listing, Masking
from ..shared.packing import STRIP_ROWS, Packing, choose_packing
from ..shared.schedule import Schedule, l2_room


def is_banded(param: FusedAttnParam) -> bool:
    return param.window_left >= 0 or param.keys_after >= 0


def packing_for(masking: Masking) -> Packing:
    args = masking.args
    if isinstance(masking, Listing) and (masking.geometry.heads > 1 or args.problem.queries.padded_length > SIDE):
        return Packing(1)  # a tile has one list
    return choose_packing(args.problem, allows_rows_of_heads=not args.param.has_dropout)


def work_of(param: FusedAttnParam, shape: AttnShape, packing: Packing, tile_rows: int) -> Work:
    queries, keys = shape.queries.padded_length, shape.keys.padded_length
    tiles, rows = packing.most_tiles(shape, tile_rows), minimum(STRIP_ROWS * packing.count_strips(queries), tile_rows)
    tokens_a_tile = max(tile_rows // STRIP_ROWS // packing.abreast, 1) * packing.tokens_a_strip
    if param.window_left >= 0 and param.keys_after >= 0:
        return Work(tiles, minimum(keys, param.window_left + param.keys_after + tokens_a_tile), 1, rows)
    if not param.causal:
        return Work(tiles, keys, 1, rows)
    before_last = (ceil_div(queries, tokens_a_tile) - 1) * tokens_a_tile
    longest = maximum(keys, queries, 1)
    return Work(tiles, longest, 1 - before_last / (2 * longest), rows)


def key_splits(param: FusedAttnParam, shape: AttnShape, packing: Packing, rows: int, places: int) -> KeySplits:
    work = work_of(param, shape, packing, rows)
    shares, rows_a_record = count_shares(work, places), maximum(work.rows, STRIP_ROWS)
    return KeySplits(shares, work.tiles, rows_a_record, shape.value_size, shape.queries.storage is Storage.PACKED)


def most_tiles(sequences: Sequences, heads: int, rows: int) -> int:
    per_head = sequences.batch * ceil_div(sequences.padded_length, rows)
    if sequences.storage is Storage.PACKED:
        per_head = minimum(per_head, sequences.rows // rows + sequences.batch)
    return per_head * heads


def heads_in_l2(shape: AttnShape, streamed: Sequences, tile_rows: int, gpu: Gpu) -> int:
    """How many heads of K and V, or of Q and the output's gradient, stay in L2 from one of their tiles to the next.
    The tiles' own rows and results pass through it meanwhile, and take about five times their room."""
    typical_length = streamed.bound
    if streamed.storage is Storage.PACKED:
        typical_length = minimum(typical_length, 2 * streamed.rows // maximum(shape.batch, 1))
    head_bytes = 2 * (typical_length + 5 * tile_rows) * (shape.head_size + shape.value_size)
    return maximum(l2_room(gpu) // head_bytes, 1)


def schedule_for(masking: Masking, packing: Packing, tile_rows: int, splits_keys: bool, places: int) -> Schedule:
    """Under a mask, tiles run longest first within sections of heads whose K and V stay in L2."""
    if splits_keys:
        return Schedule(1)
    shape, gpu = masking.args.problem, masking.args.cuda.gpu
    tiles = packing.most_tiles(shape, tile_rows)
    if not (is_banded(masking.args.param) or masking.is_listed):
        # In a fixed stride, the tiles that are not full could all fall to the same SMs.
        rows = STRIP_ROWS * packing.count_strips(shape.queries.padded_length)
        full_tiles, leftover = divmod(round_up(rows, 64), tile_rows)
        is_uneven = shape.queries.is_ragged or shape.keys.is_ragged or bool(full_tiles and leftover)
        return Schedule(1, dynamic=is_uneven and tiles > places)
    packs = heads_in_l2(shape, shape.keys, tile_rows, gpu) * (shape.group_size // packing.heads)
    # A last section of too few tiles would end on a long one.
    enough = ceil_div(2 * places * shape.batch * (shape.heads // packing.heads), maximum(tiles, 1))
    last = 0 if shape.queries.storage is Storage.PACKED else maximum(packs, enough)
    return Schedule(packs, last, dynamic=tiles > places)
