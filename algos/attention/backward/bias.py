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
from .mma_operands import operands_bytes, tiling_for
from .problem import Pass, gradient_fields, pass_constants

_BLOCKS_AN_SM = 4


class BiasGradient:
    def __init__(self, args: Args[FusedAttnParam], shape: AttnShape) -> None:
        self._args, self._shape = args, shape
        self._tiling = tiling_for(args, Pass.BIAS)
        self._sizes = (1, 1, 1, 1, *args.layouts["dbias"].shape)[-4:]
        axes = list(zip(self._sizes, shape.scores, (1, 1, self._tiling.rows, self._tiling.columns), strict=True))
        self._tiles = [ceil_div(size, step) for size, _, step in axes]
        self._visits = [ceil_div(scores, step) if size == 1 else 1 for size, scores, step in axes]
        room = _BLOCKS_AN_SM * args.cuda.gpu.sm_count // max(math.prod(self._tiles), 1)
        self._splits = max(min(room, math.prod(self._visits)), 1)

    @property
    def partial_sums(self) -> TensorLayout:
        """Small whatever the lengths, as only a bias of few tiles is split."""
        return TensorLayout((self._splits if self._splits > 1 else 0, *self._sizes), float32)

    def prepare(self) -> Callable[[Tensors], Launch]:
        args, shape, tiling = self._args, self._shape, self._tiling
        shared_bytes = max(operands_bytes(shape, Pass.BIAS, tiling), 4 * tiling.rows * (tiling.columns + 1))
        constants = pass_constants(args, shape, Pass.BIAS) | tiling.constants | {"SHARED_BYTES": shared_bytes}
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
                add.bind((math.prod(self._tiles), self._splits), tiling.threads, shared_bytes=shared_bytes, **fields),
                join.bind(joining_blocks, THREADS, **fields),
            )

        return bind
