"""What the latent kernels share: the host side of latent_pieces.cuh and latent_blocks.cuh."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ....handle.attribute import Attribute
from ....handle.base import Launch
from ....handle.cuda.nvrtc import Constant
from ....handle.dtype import float32, int32
from ....handle.layout import TensorLayout, ceil_div, round_up
from ....handle.symbols import maximum, minimum
from ....handle.workspace import WorkspaceBundle
from ....opr.attention.cache_scales import SCALES
from ....opr.attention.forward import AttnShape, FusedAttnParam
from ....opr.attention.key_slots import pool_shape
from ....opr.attention.latent import may_be_latent
from ....opr.attention.sequences import MAX_TOKENS, Storage
from ....opr.core.algorithm import Args, Availability, Binder, Tensors, Unavailable
from ....opr.core.takes import Takes
from ...toolkit.divisor import divisor_fields
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ..shared.fields import page_table_fields, scale_constants, scale_fields, sequences_fields, with_axes
from ..shared.listing import carved
from .problem import MAX_HEAD_SIZE, WIDEST_HEADS, fits_tensor_cores, problem_constants, problem_fields

CUT, WHOLE = "cut", "whole"
SLAB_CHANNELS, SLAB_BYTES, CUTS_BYTES = 64, 128, 96
_START_COST, _SHORTEST_STRETCH, _CUT_UNIT_WORDS = 2, 2, 8  # as in latent_pieces.cuh
_FEWEST_BLOCK_KEYS, _LONGEST_LINE = 16, 1 << 29

BindMain = Callable[[dict[str, Any], Tensors], Launch]
"""Takes the fields that both kernels have."""


def count_slabs(shape: AttnShape) -> tuple[int, int]:
    """Of K and of V."""
    return ceil_div(shape.head_size, SLAB_CHANNELS), round_up(ceil_div(shape.value_size, SLAB_CHANNELS), 2)


def row_bytes(shape: AttnShape, values_are_keys: bool) -> int:
    """Of one key in shared memory."""
    of_keys, of_values = count_slabs(shape)
    return SLAB_BYTES * (of_keys + of_values * (not values_are_keys))


def fills_pairs(shape: AttnShape, tile_rows: int) -> bool:
    """Whether a team's size is even for any number of queries."""
    return bool(shape.group_size % (2 * tile_rows) == 0)


@dataclass(frozen=True)
class Division:
    rows_a_query: int
    team: int
    units: int
    """At most."""
    rows_a_unit: int

    @classmethod
    def of(cls, args: Args[FusedAttnParam], tile_rows: int) -> "Division":
        """A team is as large as the fewest rows that share keys can fill."""
        shape: AttnShape = args.problem
        queries, by_query = shape.queries, "key_slots" in args.layouts
        is_packed = queries.storage is Storage.PACKED
        tiles = ceil_div(shape.group_size * (1 if by_query or is_packed else queries.rows), tile_rows)
        sizes = (4, 2) if fills_pairs(shape, tile_rows) else (4, 3, 2, 1)
        team = next(size for size in sizes if 7 * round_up(tiles, size) <= 8 * tiles)
        rows_a_query = round_up(shape.group_size, team * tile_rows) if by_query else shape.group_size
        units = ceil_div(queries.rows * rows_a_query, team * tile_rows)
        most_rows = shape.group_size * (1 if by_query else queries.rows)
        units = units + shape.batch if is_packed else units * shape.batch
        return cls(rows_a_query, team, units * shape.kv_heads, minimum(most_rows, team * tile_rows))

    def longest_line(self, shape: AttnShape, block_keys: int) -> int:
        return self.units * (_START_COST + 1 + shape.keys.bound // block_keys)


class LatentAlgorithm(KernelAlgorithm[FusedAttnParam]):
    """For heads wider than the other kernels take, and for `key_slots`. A block has `tile_rows` queries and heads."""

    takes = Takes(
        inputs=(
            *("seqlens_q", "cu_seqlens_q", "seqlens_k", "cu_seqlens_k", "page_table", "bias", "alibi_slopes", "sinks"),
            *(*SCALES, "draft_mask", "shared_prefix", "key_slots", "rng_state"),
        ),
        outputs=("max_logits",),
        params=(
            *("scale", "causal", "alignment=TOP_LEFT", "window_left", "window_right", "softcap"),
            *("seed", "max_seqlen_q", "max_seqlen_k", "need_dbias", "bias_type=PRE_SCALE_BIAS"),
        ),
    )
    steps_aside = True
    tile_rows: int

    @abstractmethod
    def prepare_main(self, args: Args[FusedAttnParam], grid: int, values_are_keys: bool) -> BindMain: ...

    def is_available(self, args: Args[FusedAttnParam]) -> Availability:
        shape: AttnShape = args.problem
        if max(shape.head_size, shape.value_size) <= MAX_HEAD_SIZE and "key_slots" not in args.layouts:
            return Unavailable(f"it is for heads of over {MAX_HEAD_SIZE} channels, and for key_slots")
        if not (fits := fits_tensor_cores(args, widest=WIDEST_HEADS)):
            return fits
        division = Division.of(args, self.tile_rows)
        most_rows = shape.queries.rows * division.rows_a_query
        if maximum(division.longest_line(shape, _FEWEST_BLOCK_KEYS), most_rows) > _LONGEST_LINE:
            return Unavailable(f"its tiles could have over {_LONGEST_LINE} rows, or blocks of keys in all")
        return True

    def configs(self, args: Args[FusedAttnParam]) -> tuple[str, ...]:
        return CUT, WHOLE

    def get_attribute(self, args: Args[FusedAttnParam]) -> Attribute:
        return self.attribute | Attribute.ACCURACY_DEPEND_ON_BATCH if args.config == CUT else self.attribute

    def get_workspace_bundle(self, args: Args[FusedAttnParam]) -> WorkspaceBundle:
        return WorkspaceBundle(None, [layout.nbytes for layout in self._chunks(args).values()])

    def constants(self, args: Args[FusedAttnParam], values_are_keys: bool) -> dict[str, Constant]:
        return {
            **problem_constants(args, args.problem),
            **scale_constants(args.layouts),
            "KeyElem": args.layouts["k"].dtype,
            "ValueElem": args.layouts["v"].dtype,
            "TILE_ROWS": self.tile_rows,
            "PARTNERS": 1,
            "VALUES_ARE_KEYS": values_are_keys,
            "HAS_KEY_SLOTS": "key_slots" in args.layouts,
            "PAGED": args.problem.keys.storage is Storage.PAGED,
        }

    def prepare(self, args: Args[FusedAttnParam], config: str) -> Binder:
        shape: AttnShape = args.problem
        division, chunks, (key_slabs, value_slabs) = (
            Division.of(args, self.tile_rows),
            self._chunks(args),
            count_slabs(shape),
        )
        teams = self._count_teams(args, division)
        # Only the addresses will tell. The values need one slab of K that is not theirs, for the weights.
        may_share = may_be_latent(args.layouts, "k", "v") and value_slabs < key_slabs
        mains = {each: self.prepare_main(args, teams * division.team, each) for each in {False, may_share}}
        param = replace(args.param, causal=False) if "key_slots" in args.layouts else args.param

        def bind(tensors: Tensors, bundle: WorkspaceBundle) -> Launch:
            common: dict[str, Any] = {
                "problem": problem_fields(param, shape, tensors),
                "division": {
                    "rows_a_query": divisor_fields(division.rows_a_query),
                    "team": divisor_fields(division.team),
                    "teams": divisor_fields(teams),
                    "kv_heads": divisor_fields(maximum(shape.kv_heads, 1)),
                    "users": slot_user_fields(shape, tensors),
                },
                "records": {**carved(chunks, bundle), "rows": division.rows_a_unit} if chunks else None,
                "max_logits": with_axes(tensors.get("max_logits"), 3),
                "sources": _source_fields(tensors),
                "stream_state": args.cuda.stream_state,
                "starts_early": True,
            }
            return mains[may_share and bool(tensors["v"].ptr == tensors["k"].ptr)](common, tensors)

        return bind

    def _count_teams(self, args: Args[FusedAttnParam], division: Division) -> int:
        needed = ceil_div(division.longest_line(args.problem, _FEWEST_BLOCK_KEYS), _SHORTEST_STRETCH)
        return maximum(minimum(args.cuda.gpu.sm_count // division.team, needed), 1)

    def _chunks(self, args: Args[FusedAttnParam]) -> dict[str, TensorLayout]:
        if args.config == WHOLE:
            return {}
        division = Division.of(args, self.tile_rows)
        teams = self._count_teams(args, division)
        return {
            "cuts": TensorLayout((teams, _CUT_UNIT_WORDS), int32),
            "softmaxes": TensorLayout((2 * teams * division.rows_a_unit, 2), float32),
            "contexts": TensorLayout((2 * teams * division.rows_a_unit, args.problem.value_size), float32),
        }


def slot_user_fields(shape: AttnShape, tensors: Tensors) -> dict[str, object] | None:
    if not (shape.keys.of_cache and "key_slots" in tensors):
        return None
    lengths = replace(shape.keys, seqlens="seqlens_k", rows=MAX_TOKENS, bound=MAX_TOKENS)
    return {"lengths": sequences_fields(lengths, tensors), "given_lengths": tensors["cache_seqlens"]}


def _source_fields(tensors: Tensors) -> dict[str, object]:
    has_slots, pool = "key_slots" in tensors, pool_shape(tensors["k"].layout)
    return {
        "page_table": None if has_slots else page_table_fields(tensors, "k"),
        "key_slots": with_axes(tensors.get("key_slots"), 3),
        "page_size": divisor_fields(maximum(pool[1], 1)),
        "slot_count": math.prod(pool) * has_slots,
        "scales": scale_fields(tensors),
    }
