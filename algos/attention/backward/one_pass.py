"""The host side of one_pass.cuh, which `wgmma` runs for five products."""

from pathlib import Path

from ....handle.cuda.kernel import Kernel
from ....handle.dtype import float32, int32
from ....handle.layout import TensorLayout, ceil_div, round_up
from ....handle.symbols import maximum, minimum
from ....opr.attention.forward import AttnShape, FusedAttnParam
from ....opr.attention.sequences import Storage
from ....opr.core.algorithm import Args
from ...toolkit.divisor import divisor_fields
from ..forward.tiles import is_banded, most_tiles
from ..shared.schedule import Schedule, l2_room
from ..shared.sequence_map import sequence_map_fields
from .key_parts import key_parts_fields
from .passes import BindKernels
from .problem import Pass, applies_rules, gradient_fields, pass_constants, terms_bytes
from .wgmma_tiling import ROWS as TILE_KEYS
from .wgmma_tiling import THREADS

_STEP_QUERIES = _SLAB_CHANNELS = 64
_SLAB_BYTES = 128
_BOX_ROWS = {"k": TILE_KEYS, "v": TILE_KEYS, "q": _STEP_QUERIES, "diff": _STEP_QUERIES, "dq": 16, "dk": 16, "dv": 16}
_MAX_HEAD_SIZE = 128
# Tiny sequences or heads fill little of their blocks of sums.
_MOST_PADDING, _SMALL_WORKSPACE_BYTES = 6, 32 << 20
# Measured: the queries that a tile meets in the 3 µs that it takes to pass a sum on, by width, and the share of the
# time that five products save.
_QUERIES_A_WAIT, _SAVED_SHARE = {64: 150, 128: 95}, 0.12
_FEWEST_QUERIES_AN_SM, _SHARE_TO_WAIT = 900, 0.04


def takes_one_pass(args: Args[FusedAttnParam]) -> bool:
    shape, layouts = args.problem, args.layouts
    if applies_rules(args, shape) or args.param.has_dropout or _width(shape) > _MAX_HEAD_SIZE:
        return False
    return all(name in layouts and layouts[name].size for name in Pass.ALL.value)


def _width(shape: AttnShape) -> int:
    return round_up(max(shape.head_size, shape.value_size), _SLAB_CHANNELS)


def _blocks_a_head(shape: AttnShape) -> int:
    queries = shape.queries
    if queries.storage is Storage.PACKED:
        return queries.rows // _STEP_QUERIES + queries.batch
    return queries.batch * ceil_div(queries.rows, _STEP_QUERIES)


def dq_sum_chunks(shape: AttnShape) -> dict[str, TensorLayout]:
    sums = _width(shape) // _SLAB_CHANNELS * shape.heads * _blocks_a_head(shape)
    return {
        "progress": TensorLayout((sums,), int32),
        "dq_sums": TensorLayout((sums, _STEP_QUERIES, _SLAB_CHANNELS), float32),
    }


def _schedule(args: Args[FusedAttnParam], parts: int) -> Schedule:
    """Counting each part as a head. The more a section has, the fewer tiles of one head run at once and wait for each
    other's shares. But their queries, the output's gradient and the sums of dq should stay in L2."""
    shape, gpu = args.problem, args.cuda.gpu
    heads = maximum(shape.batch * shape.kv_heads, 1) * parts
    head_bytes = 8 * _width(shape) * maximum(shape.queries.even_length, 1) * shape.group_size
    in_l2 = maximum(l2_room(gpu) * parts // head_bytes, 1)
    if not is_banded(args.param):
        return Schedule(ceil_div(heads, maximum(heads // in_l2, 1)))
    # A last section of too few tiles would end on a long one. The others may be small if the launch is long enough to
    # make up for the waits of its first tiles.
    tiles = maximum(most_tiles(shape.keys, shape.kv_heads * parts, TILE_KEYS), 1)
    waiting = _tiles_in_line(args, in_l2) * _QUERIES_A_WAIT[_width(shape)]
    if shape.keys.storage is not Storage.PACKED and waiting <= _SHARE_TO_WAIT * _queries_an_sm(args):
        return Schedule(in_l2, last_heads=maximum(in_l2, ceil_div(4 * gpu.sm_count * heads, 3 * tiles)))
    return Schedule(ceil_div(heads, maximum(minimum(heads // in_l2, tiles // (3 * gpu.sm_count)), 1)))


def _tiles_in_line(args: Args[FusedAttnParam], heads_a_section: int) -> int:
    """Of one head, among the first that the SMs take. They start alike, so each waits for the one before."""
    tiles_a_head = ceil_div(args.problem.keys.even_length, TILE_KEYS)
    return minimum(tiles_a_head, ceil_div(args.cuda.gpu.sm_count, heads_a_section))


def _queries_an_sm(args: Args[FusedAttnParam]) -> int:
    """That its tiles would meet without a mask."""
    shape: AttnShape = args.problem
    return most_tiles(shape.keys, shape.heads, TILE_KEYS) * shape.queries.even_length // args.cuda.gpu.sm_count


def is_worth_one_pass(args: Args[FusedAttnParam], parts: int) -> bool:
    shape, queries = args.problem, _queries_an_sm(args)
    if dq_sum_chunks(shape)["dq_sums"].nbytes > _MOST_PADDING * args.layouts["dq"].nbytes + _SMALL_WORKSPACE_BYTES:
        return False
    # Seven products' passes run side by side, and pass no sums on.
    if shape.keys.even_length > TILE_KEYS and queries < _FEWEST_QUERIES_AN_SM:
        return False
    if is_banded(args.param):
        return True
    in_line = _tiles_in_line(args, _schedule(args, parts).heads_a_section)
    return bool((in_line - 2) * _QUERIES_A_WAIT[_width(shape)] <= _SAVED_SHARE * queries)


def load_one_pass(args: Args[FusedAttnParam]) -> tuple[Kernel, int]:
    """The kernel, and its shared memory."""
    width = _width(args.problem)
    stages, key_stages, dscore_stages = (3, 1, 2) if width > 64 else (4, 2, 3)
    for_rows = 4 * width * (key_stages * TILE_KEYS + stages * _STEP_QUERIES)
    for_dq = 2 * dscore_stages * TILE_KEYS * _STEP_QUERIES + 2 * 4 * _STEP_QUERIES * _SLAB_CHANNELS
    shared_bytes = for_rows + for_dq + round_up(stages * terms_bytes(_STEP_QUERIES, has_extras=True) + 512, 1024)
    kernel = args.cuda.load_kernel(
        Path(__file__).with_suffix(".cuh"),
        "attention_backward_one_pass",
        **pass_constants(args, args.problem, Pass.ALL, starts_from_terms=width > 64),
        WIDTH=width,
        STAGES=stages,
        KEY_STAGES=key_stages,
        DSCORE_STAGES=dscore_stages,
        SHARED_BYTES=shared_bytes,
    )
    return kernel, shared_bytes


def prepare_one_pass(args: Args[FusedAttnParam], parts: int, keeps_order: bool) -> BindKernels:
    shape, gpu, (kernel, shared_bytes) = args.problem, args.cuda.gpu, load_one_pass(args)
    schedule = _schedule(args, parts)._asdict()
    return lambda tensors: kernel.bind(
        minimum(most_tiles(shape.keys, shape.kv_heads * parts, TILE_KEYS), gpu.sm_count),
        THREADS,
        shared_bytes=shared_bytes,
        stream_state=args.cuda.stream_state,
        starts_early=True,
        **{name: sequence_map_fields(tensors[name], _SLAB_BYTES, rows) for name, rows in _BOX_ROWS.items()},
        problem=gradient_fields(args.param, shape, tensors),
        parts=key_parts_fields(tensors),
        dq_sums=tensors["dq_sums"],
        progress=tensors["progress"],
        blocks_a_head=_blocks_a_head(shape),
        group_size=divisor_fields(shape.group_size),
        keeps_order=keeps_order,
        schedule=schedule,
    )
