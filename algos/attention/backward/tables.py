"""The host side of tables.cuh."""

from collections.abc import Callable
from pathlib import Path

from ....handle.base import Launch
from ....opr.attention.forward import AttnShape, FusedAttnParam
from ....opr.core.algorithm import Args, Tensors
from ..shared.listing import Masking
from ..shared.table_sums import TableSums
from .mma_operands import operands_bytes, tiling_for
from .problem import Pass, pass_constants, pass_fields


class TableGradients:
    def __init__(self, args: Args[FusedAttnParam], shape: AttnShape) -> None:
        self._shape, self._sums = shape, TableSums(args)
        self.chunks = {"table_sums": self._sums.layout}
        """Of workspace."""

    def prepare(self, masking: Masking) -> Callable[[Tensors], Launch]:
        """By the main passes' `masking`, it skips the blocks that they skip."""
        args, shape = masking.args, self._shape
        tiling = tiling_for(args, Pass.TABLES)
        shared_bytes = operands_bytes(shape, Pass.TABLES, tiling)
        kernel = args.cuda.load_kernel(
            Path(__file__).with_suffix(".cuh"),
            "attention_dtables",
            **pass_constants(args, shape, Pass.TABLES) | masking.constants() | tiling.constants,
            SHARED_BYTES=shared_bytes,
        )
        tiles, bind_sums = tiling.count_tiles(shape.queries, shape.heads), self._sums.prepare()

        def bind(tensors: Tensors) -> Launch:
            problem = pass_fields(masking, Pass.TABLES, tensors)
            return bind_sums(
                tensors,
                tensors["table_sums"],
                tiles * tiling.threads,
                lambda sums: kernel.bind(tiles, tiling.threads, shared_bytes=shared_bytes, problem=problem, sums=sums),
            )

        return bind
