import itertools
from typing import cast

import numpy as np

from ....handle.layout import ceil_div
from ....handle.tensor import Array
from ....opr.attention.block_mask import (
    BLOCK_WITHOUT_BITS,
    FULL_BLOCK,
    SIDE,
    WORDS_A_SLOT,
    CreateBlockMask,
    CreateBlockMaskParam,
    Lists,
    MaskGeometry,
)
from ....opr.attention.functions import Function
from ....opr.attention.scores import TABLES, tables_of
from ....opr.core.algorithm import Args, Tensors, register_algorithm
from ....opr.core.takes import Takes
from ...toolkit.naive import NAIVE_PRIORITY, NaiveAlgorithm

_HIDDEN = -3


def _as_words(block: Array) -> Array:
    """Word w of a row has the columns 8g + 2w + c, as its bits 2g + c."""
    by_word = block.reshape(SIDE, 16, 4, 2).swapaxes(1, 2).ravel()
    return np.packbits(by_word, bitorder="little").view(np.int32)


def _write_lists(buffer: Array, lists: Lists, first_tile: int, slots: Array, longest_first: bool) -> None:
    """`slots` has a row for each tile of one sequence and head."""
    counts = (slots != _HIDDEN).sum(1)
    for tile, row in enumerate(slots, first_tile):
        shown = np.flatnonzero(row != _HIDDEN)
        buffer[lists.entries + 2 * tile * lists.capacity :][: 2 * len(shown)] = np.stack([shown, row[shown]], 1).ravel()
    buffer[lists.counts + first_tile :][: len(slots)] = counts
    buffer[lists.order + first_tile :][: len(slots)] = np.argsort(-counts if longest_first else counts, kind="stable")


@register_algorithm(CreateBlockMask, device="cpu", priority=NAIVE_PRIORITY)
class NaiveCreateBlockMask(NaiveAlgorithm[CreateBlockMaskParam]):
    takes = Takes(inputs=TABLES, params=("mask_mod", "batch", "heads", "queries", "keys"))

    def compute(self, args: Args[CreateBlockMaskParam], tensors: Tensors) -> None:
        geometry: MaskGeometry = args.problem
        param, buffer, (sides, _) = args.param, tensors["block_mask"].numpy(), geometry.lay_out()
        function, drawn = cast(Function, param.mask_mod), itertools.count()
        program = function.typed(tables_of(param, function, args.layouts))
        tables = {name: each.numpy() for name, each in tables_of(param, function, tensors).items()}
        buffer[...] = 0
        for head, batch in np.ndindex(geometry.heads, geometry.sequences):
            slots = np.full((ceil_div(param.queries, SIDE), ceil_div(param.keys, SIDE)), _HIDDEN)
            firsts = [head * each.tiles_a_head + batch * each.tiles_a_sequence for each in sides]
            for tile in range(len(slots)):
                queries = np.arange(tile * SIDE, min(tile * SIDE + SIDE, param.queries))[:, None]
                shown = program.evaluate(function.numbers, tables, batch, head, queries, np.arange(param.keys))
                for index in np.unique(np.flatnonzero(shown.any(0)) // SIDE):
                    block, slot = shown[:, index * SIDE :][:, :SIDE], FULL_BLOCK
                    if not block.all():
                        slot = next(drawn) if geometry.may_lack_bits else (firsts[0] + tile) * sides[0].capacity + index
                    slots[tile, index] = BLOCK_WITHOUT_BITS if slot >= geometry.slots else slot
                    if 0 <= slot < geometry.slots:
                        block = np.pad(block, [(0, SIDE - count) for count in block.shape])
                        for lists, rows in zip(sides, (block, block.T), strict=True):
                            buffer[lists.bits + slot * WORDS_A_SLOT :][:WORDS_A_SLOT] = _as_words(rows)
            _write_lists(buffer, sides[0], firsts[0], slots, longest_first=False)
            _write_lists(buffer, sides[1], firsts[1], slots.T, longest_first=True)
