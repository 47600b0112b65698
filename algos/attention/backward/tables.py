"""The host side of tables.cuh."""

from collections.abc import Callable
from pathlib import Path

from ....handle.base import Launch
from ....opr.attention.forward import AttnShape, FusedAttnParam
from ....opr.core.algorithm import Args, Tensors
from ..shared.listing import Masking
from ..shared.mma_tiles import BLOCK_ROWS, BLOCK_THREADS, count_tiles
from ..shared.table_sums import TableSums
from .bias import operands_bytes
from .problem import Pass, pass_constants, pass_fields


class TableGradients:
    def __init__(self, args: Args[FusedAttnParam], shape: AttnShape) -> None:
        self._shape, self._sums = shape, TableSums(args)
        self.chunks = {"table_sums": self._sums.layout}
        """Of workspace."""

    def prepare(self, masking: Masking) -> Callable[[Tensors], Launch]:
        """By the main passes' `masking`, it skips the blocks that they skip."""
        args, shape = masking.args, self._shape
        columns = 32 if operands_bytes(shape, BLOCK_ROWS + 32) <= args.cuda.gpu.shared_bytes else 16
        shared_bytes = operands_bytes(shape, BLOCK_ROWS + columns)
        kernel = args.cuda.load_kernel(
            Path(__file__).with_suffix(".cuh"),
            "attention_dtables",
            **pass_constants(args, shape, Pass.TABLES) | masking.constants(),
            BLOCK_COLUMNS=columns,
            SHARED_BYTES=shared_bytes,
        )
        tiles, bind_sums = count_tiles(shape.queries, shape.heads), self._sums.prepare()

        def bind(tensors: Tensors) -> Launch:
            problem = pass_fields(masking, Pass.TABLES, tensors)
            return bind_sums(
                tensors,
                tensors["table_sums"],
                tiles * BLOCK_THREADS,
                lambda sums: kernel.bind(tiles, BLOCK_THREADS, shared_bytes=shared_bytes, problem=problem, sums=sums),
            )

        return bind
