"""The host side of bias.cuh."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ....handle.base import Launch
from ....handle.dtype import float32
from ....handle.layout import TensorLayout, ceil_div
from ....opr.attention.forward import AttnShape, FusedAttnParam
from ....opr.core.algorithm import Args, Tensors, in_sequence
from ...toolkit.strided import THREADS, grid_for
from ..shared.fields import with_axes
from ..shared.mma_tiles import BLOCK_ROWS, BLOCK_THREADS, tile_bytes
from .problem import Pass, gradient_fields, pass_constants, terms_bytes

_BLOCKS_AN_SM = 4


def operands_bytes(shape: AttnShape, tokens: int) -> int:
    """At least the size of Operands in mma_operands.cuh."""
    return tile_bytes(tokens, shape.head_size, shape.value_size) + terms_bytes(tokens, has_extras=True)


class BiasGradient:
    def __init__(self, args: Args[FusedAttnParam], shape: AttnShape) -> None:
        self._args, self._shape = args, shape
        self._columns = 32 if operands_bytes(shape, BLOCK_ROWS + 32) <= args.cuda.gpu.shared_bytes else 16
        self._sizes = (1, 1, 1, 1, *args.layouts["dbias"].shape)[-4:]
        axes = list(zip(self._sizes, shape.scores, (1, 1, BLOCK_ROWS, self._columns), strict=True))
        self._tiles = [ceil_div(size, step) for size, _, step in axes]
        self._visits = [ceil_div(scores, step) if size == 1 else 1 for size, scores, step in axes]
        room = _BLOCKS_AN_SM * args.cuda.gpu.sm_count // max(math.prod(self._tiles), 1)
        self._splits = max(min(room, math.prod(self._visits)), 1)

    @property
    def partial_sums(self) -> TensorLayout:
        """Small whatever the lengths, as only a bias of few tiles is split."""
        return TensorLayout((self._splits if self._splits > 1 else 0, *self._sizes), float32)

    def prepare(self) -> Callable[[Tensors], Launch]:
        args, shape = self._args, self._shape
        loaded = operands_bytes(shape, BLOCK_ROWS + self._columns)
        shared_bytes = max(loaded, 4 * BLOCK_ROWS * (self._columns + 1))
        constants = pass_constants(args, shape, Pass.BIAS) | {
            "BLOCK_COLUMNS": self._columns,
            "SHARED_BYTES": shared_bytes,
        }
        add, join = (
            args.cuda.load_kernel(Path(__file__).with_suffix(".cuh"), entry, **constants)
            for entry in ("attention_dbias", "attention_join_dbias")
        )
        joining_blocks = grid_for(self.partial_sums.size // self._splits, args.cuda.gpu)

        def bind(tensors: Tensors) -> Launch:
            fields: dict[str, Any] = {
                "problem": gradient_fields(args.param, shape, tensors),
                "dbias": with_axes(tensors["dbias"], 4),
                "sizes": self._sizes,
                "tiles": self._tiles,
                "visits": self._visits,
                "splits": self._splits,
                "partial_sums": tensors["partial_sums"],
            }
            return in_sequence(
                add.bind((math.prod(self._tiles), self._splits), BLOCK_THREADS, shared_bytes=shared_bytes, **fields),
                join.bind(joining_blocks, THREADS, **fields),
            )

        return bind
