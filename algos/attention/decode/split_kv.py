from ....handle.attribute import Attribute
from ....handle.layout import ceil_div
from ....handle.symbols import maximum, minimum
from ....handle.workspace import WorkspaceBundle
from ....opr.attention.cache_window import CacheWindow
from ....opr.attention.decode import DecodeAttn, DecodeAttnParam
from ....opr.core.algorithm import Args, Availability, Binder, Unavailable, register_algorithm
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ..shared.fields import LARGEST_SOFTCAP, score_constants
from ..shared.kv_cache_fields import CACHE_TAKES, cache_constants, new_token_fields, window_fields
from .split_kv_geometry import TILE_TOKENS, Geometry, choose_geometry, head_bytes, record_bytes

BALANCED, BATCH_INVARIANT = "balanced", "batch-invariant"

_MAX_HEAD_SIZE = 256
_MAX_ROWS = 1 << 16
# Padding can double the line of tiles, and pieces.cuh adds two places on it in an int.
_MAX_TILES = 1 << 29
_MIN_FIXED_TILES = 16
_MAX_FIXED_PIECES = 32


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
        if window.queries * window.group_size > _MAX_ROWS:
            return Unavailable(f"q is {args.layouts['q']}; at most {_MAX_ROWS} queries and heads may share a KV head")
        if window.cache.batch * _most_tiles(window, choose_geometry(window, args.layouts, args.cuda.gpu)) > _MAX_TILES:
            return Unavailable(f"the batch's sequences could hold over {_MAX_TILES * TILE_TOKENS} tokens together")
        return True

    def configs(self, args: Args[DecodeAttnParam]) -> tuple[str, ...]:
        return BALANCED, BATCH_INVARIANT

    def get_attribute(self, args: Args[DecodeAttnParam]) -> Attribute:
        return self.attribute | Attribute.ACCURACY_DEPEND_ON_BATCH if args.config == BALANCED else self.attribute

    def get_workspace_bundle(self, args: Args[DecodeAttnParam]) -> WorkspaceBundle:
        """A record for each row of each piece; pieces.cuh numbers them."""
        window, gpu = args.problem, args.cuda.gpu
        geometry, batch = choose_geometry(window, args.layouts, gpu), window.cache.batch
        teams = geometry.teams(window, gpu)
        pieces = minimum(batch, 2 * teams) * _fixed_pieces(window, geometry, args.config) or batch + teams
        return WorkspaceBundle(None, [pieces * window.heads * window.queries * record_bytes(window.cache.value_size)])

    def prepare(self, args: Args[DecodeAttnParam], config: str) -> Binder:
        param, layouts, window = args.param, args.layouts, args.problem
        geometry = choose_geometry(window, layouts, args.cuda.gpu)
        teams, shared_bytes = geometry.teams(window, args.cuda.gpu), geometry.shared_bytes(layouts)
        kernel = self.load(
            args,
            "decode_split_kv",
            **cache_constants(layouts, window.cache),
            **score_constants(layouts),
            WARPS=geometry.warps,
            STAGES=geometry.stages,
            ROW_TILES=geometry.row_tiles,
            BLOCK_HEADS=geometry.block_heads,
            SHARED_BYTES=shared_bytes,
            MIN_PIECE_TILES=geometry.min_piece_tiles,
            MIN_FIXED_TILES=_MIN_FIXED_TILES,
            MAX_FIXED_PIECES=_MAX_FIXED_PIECES,
        )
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
            division={
                "teams": teams,
                "fixed_pieces": _fixed_pieces(window, geometry, config),
                "records_by_team": window.cache.batch > 2 * teams,
                # With fewer sequences most teams have one piece, and padding would only make their tiles uneven.
                "pads_every_sequence": 2 * window.cache.batch > teams,
            },
            **{name: tensors.get(name) for name in ("sinks", *DecodeAttn.outputs)},
            records=bundle.get(0),
        )
