"""The host side of blocks.cuh, which attention's algorithms run too."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ....handle.base import Launch
from ....handle.cuda.handle import CudaHandle
from ....handle.layout import ceil_div
from ....handle.symbols import maximum, minimum
from ....handle.tensor import Tensor
from ....opr.attention.block_mask import SIDE, CreateBlockMask, CreateBlockMaskParam, MaskGeometry
from ....opr.attention.forward import FusedAttnParam
from ....opr.core.algorithm import Args, Binder, Tensors, in_sequence, register_algorithm
from ....opr.core.rules import Layouts
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ..shared.fields import has_mask_bias, score_constants, score_fields, sequences_fields, window_fields
from ..shared.function_source import mask_mod_constants
from .naive import NaiveCreateBlockMask

_BLOCKS_AN_SM = 32
_MOST_GRID_ROWS = 65535


def lists_fields(geometry: MaskGeometry, buffer: Tensor) -> list[dict[str, object]]:
    """Of the queries' lists, and of the keys' if it has those."""
    return [
        {name: buffer.ptr + 4 * getattr(lists, name) for name in ("bits", "entries", "counts", "order")}
        | {
            "capacity": lists.capacity,
            "tiles_a_head": lists.tiles_a_head if geometry.heads > 1 else 0,
            "tiles_a_sequence": lists.tiles_a_sequence,
            "slots": geometry.slots,
        }
        for lists in geometry.lay_out()[0]
    ]


def prepare_building(
    handle: CudaHandle, param: FusedAttnParam, layouts: Layouts, geometry: MaskGeometry
) -> Callable[[Tensors, Tensor], Launch]:
    """The result takes attention's arguments and the buffer."""
    constants = score_constants({name: layouts[name] for name in ("draft_mask",) if name in layouts})
    constants |= {"LISTS_BIAS": has_mask_bias(layouts), **mask_mod_constants(param, layouts)}
    reset, classify, make_lists, order = (
        handle.load_kernel(Path(__file__).with_suffix(".cuh"), f"block_mask_{step}", **constants)
        for step in ("reset", "classify", "list", "order")
    )
    heads, tiles = geometry.heads, [geometry.tiles(rows) for rows, _ in geometry.sides]
    to_fill = ceil_div(_BLOCKS_AN_SM * handle.gpu.sm_count, maximum(heads * tiles[0], 1))
    key_shares = maximum(minimum(to_fill, ceil_div(geometry.keys.padded_length, SIDE), _MOST_GRID_ROWS), 1)

    def bind(tensors: Tensors, buffer: Tensor) -> Launch:
        lists = lists_fields(geometry, buffer)
        fields: dict[str, Any] = {
            "rules": score_fields(param, tensors, 1.0)
            | window_fields(param, geometry.queries, tensors)
            | {"lists": lists[0], "score_inputs": None},
            "of_keys": lists[1] if geometry.has_key_lists else None,
            "queries": sequences_fields(geometry.queries, tensors),
            "keys": sequences_fields(geometry.keys, tensors),
            "heads": heads,
            "query_tiles": tiles[0],
            "key_tiles": tiles[-1],
            "slots_drawn": buffer if geometry.may_lack_bits else None,
        }
        return in_sequence(
            reset.bind(int(geometry.may_lack_bits), 1, starts_early=True, **fields),
            classify.bind((heads * tiles[0], key_shares), SIDE, starts_early=not param.table_names, **fields),
            make_lists.bind((ceil_div(heads * maximum(0, *tiles), 4), len(tiles)), 128, starts_early=True, **fields),
            order.bind((heads * geometry.sequences, len(tiles)), 256, starts_early=True, **fields),
        )

    return bind


@register_algorithm(CreateBlockMask, device="cuda", priority=50)
class BlocksCreateBlockMask(KernelAlgorithm[CreateBlockMaskParam]):
    name = "blocks"
    takes = NaiveCreateBlockMask.takes

    def prepare(self, args: Args[CreateBlockMaskParam], config: None) -> Binder:
        build = prepare_building(args.cuda, FusedAttnParam(mask_mod=args.param.mask_mod), args.layouts, args.problem)
        return lambda tensors, _: build(tensors, tensors["block_mask"])
