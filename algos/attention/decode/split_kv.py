from functools import reduce

from ....handle.attribute import Attribute
from ....handle.cuda.kernel import Kernel
from ....handle.layout import ceil_div
from ....handle.symbols import maximum, minimum
from ....handle.workspace import WorkspaceBundle
from ....opr.attention.cache_window import CacheWindow
from ....opr.attention.decode import DecodeAttn, DecodeAttnParam
from ....opr.core.algorithm import Args, Availability, Binder, Unavailable, register_algorithm
from ...toolkit.divisor import divisor_fields
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ..shared.fields import LARGEST_SOFTCAP, scale_fields, score_constants
from ..shared.kv_cache_fields import (
    CACHE_TAKES,
    NEW_TOKENS,
    cache_constants,
    draft_fields,
    new_token_fields,
    position_fields,
    window_fields,
)
from .as_prefill import has_prefill_bits
from .split_kv_geometry import TILE_TOKENS, Geometry, fine_geometry, head_bytes, is_short, record_bytes, usual_geometry

BALANCED, BATCH_INVARIANT = "balanced", "batch-invariant"

_MAX_HEAD_SIZE = 256
_MAX_ROWS = 1 << 16
# Padding can double the line of tiles, and pieces.cuh adds two places on it in an int.
_MAX_TILES = 1 << 29
_MIN_FIXED_TILES = 16
_MAX_FIXED_PIECES = 32


def _geometries(args: Args[DecodeAttnParam]) -> list[Geometry]:
    """They round differently, so the batch may choose only in a configuration whose bits depend on it."""
    kinds = (usual_geometry, fine_geometry) if args.config == BALANCED else (usual_geometry,)
    return [kind(args.problem, args.layouts, args.cuda.gpu) for kind in kinds]


def _most_tiles(window: CacheWindow, geometry: Geometry) -> int:
    return maximum(ceil_div(window.cache.capacity, TILE_TOKENS), geometry.min_piece_tiles)


def _fixed_pieces(window: CacheWindow, geometry: Geometry, config: str) -> int:
    most = minimum(ceil_div(_most_tiles(window, geometry), _MIN_FIXED_TILES), _MAX_FIXED_PIECES)
    return most if config == BATCH_INVARIANT else 0


@register_algorithm(DecodeAttn, device="cuda", priority=80)
class SplitKvDecodeAttn(KernelAlgorithm[DecodeAttnParam]):
    """Every feature in one launch, on sm_80 and later."""

    name = "split_kv"
    takes = CACHE_TAKES

    def is_available(self, args: Args[DecodeAttnParam]) -> Availability:
        for name in ("k_cache", "v_cache"):
            layout = args.layouts[name]
            if layout.shape[3] % 8 or layout.shape[3] > _MAX_HEAD_SIZE:
                reason = f"{name}'s head size is {layout.shape[3]}; it takes multiples of 8 up to {_MAX_HEAD_SIZE}"
                return Unavailable(reason)
            alignment = 8 if head_bytes(layout) % 16 else 16
            if not layout.has_aligned_rows(alignment):
                return Unavailable(f"{name} is {layout}; each head must be dense and aligned to {alignment} bytes")
        window = args.problem
        if window.rows_a_head > _MAX_ROWS:
            return Unavailable(f"q is {args.layouts['q']}; at most {_MAX_ROWS} queries and heads may share a KV head")
        if window.cache.batch * _most_tiles(window, usual_geometry(window, args.layouts, args.cuda.gpu)) > _MAX_TILES:
            return Unavailable(f"the batch's sequences could hold over {_MAX_TILES * TILE_TOKENS} tokens together")
        return True

    def configs(self, args: Args[DecodeAttnParam]) -> tuple[str, ...]:
        return BALANCED, BATCH_INVARIANT

    def get_attribute(self, args: Args[DecodeAttnParam]) -> Attribute:
        """BATCH_INVARIANT always gives the same bits in any batch of decoded tokens, but never those of prefill."""
        depends = args.config == BALANCED or has_prefill_bits(args)
        return self.attribute | Attribute.ACCURACY_DEPEND_ON_BATCH if depends else self.attribute

    def get_workspace_bundle(self, args: Args[DecodeAttnParam]) -> WorkspaceBundle:
        """A record for each row of each piece; pieces.cuh numbers them."""
        window, batch = args.problem, args.problem.cache.batch
        geometries = _geometries(args)
        teams = reduce(maximum, [each.teams(window, args.cuda.gpu) for each in geometries])
        pieces = minimum(batch, 2 * teams) * _fixed_pieces(window, geometries[0], args.config) or batch + teams
        return WorkspaceBundle(None, [pieces * window.heads * window.queries * record_bytes(window.cache.value_size)])

    def prepare(self, args: Args[DecodeAttnParam], config: str) -> Binder:
        param, layouts, window, geometries = args.param, args.layouts, args.problem, _geometries(args)
        # Both are compiled now, so that a later batch or length compiles nothing.
        kernels = {each: self._compile(args, each) for each in geometries}
        geometry = geometries[-1 if len(kernels) > 1 and is_short(window, layouts, args.cuda.gpu) else 0]
        teams, batch = geometry.teams(window, args.cuda.gpu), window.cache.batch
        division = {
            "teams_a_sequence": maximum(teams // batch, 1),
            "rounds": ceil_div(batch, teams),
            # With fewer sequences most teams have one piece, and padding would only make their tiles uneven.
            "padding": geometry.min_piece_tiles * (2 * batch > teams),
            "fixed_pieces": _fixed_pieces(window, geometry, config),
            "records_by_team": batch > 2 * teams,
        }
        kernel, shared_bytes = kernels[geometry], geometry.shared_bytes(layouts)
        scale = param.scale_for(window.cache.head_size) * layouts["k_cache"].dtype.unit
        return lambda tensors, bundle: kernel.bind(
            (*geometry.team(window), teams),
            32 * geometry.warps,
            shared_bytes=shared_bytes,
            stream_state=args.cuda.stream_state,
            starts_early=True,
            window=window_fields(window, tensors),
            fresh=new_token_fields(param, tensors),
            scaling={"scale": scale, "softcap": min(param.softcap, LARGEST_SOFTCAP)},
            division=division,
            page_size=divisor_fields(layouts["k_cache"].shape[1]) if "page_table" in layouts else None,
            **{name: tensors.get(name) for name in ("sinks", *DecodeAttn.outputs)},
            records=bundle.get(0),
            scales=scale_fields(tensors),
            positions=position_fields(tensors),
            draft=draft_fields(tensors),
        )

    def _compile(self, args: Args[DecodeAttnParam], geometry: Geometry) -> Kernel:
        layouts = args.layouts
        return self.load(
            args,
            "decode_split_kv",
            **cache_constants(layouts, args.problem.cache),
            **score_constants(layouts),
            COPIES_QUERIES=not layouts.keys() & NEW_TOKENS and layouts["q"].has_aligned_rows(16),
            WARPS=geometry.warps,
            STAGES=geometry.stages,
            ROW_TILES=geometry.row_tiles,
            BLOCK_HEADS=geometry.block_heads,
            BLOCKS_AN_SM=geometry.blocks_an_sm,
            SHARED_BYTES=geometry.shared_bytes(layouts),
            PIECES_AT_ONCE=geometry.pieces_at_once,
            MIN_PIECE_TILES=geometry.min_piece_tiles,
            MIN_FIXED_TILES=_MIN_FIXED_TILES,
            MAX_FIXED_PIECES=_MAX_FIXED_PIECES,
        )
