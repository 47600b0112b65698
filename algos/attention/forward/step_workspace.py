"""The room that a step needs for the rows that wait for a merge: the host side of step_problem.cuh."""

from dataclasses import dataclass

from ....handle.cuda.handle import Gpu
from ....handle.dtype import float32, int32
from ....handle.layout import TensorLayout, ceil_div
from ....handle.symbols import minimum
from ....handle.workspace import WorkspaceBundle
from ....opr.attention.forward import AttnShape
from ....opr.attention.sequences import Storage
from .wgmma_tiling import SEGMENT_BLOCKS

TILE_ROWS, LIGHT_ROWS, MOST_PARTS = 128, 64, 128
_SPLIT_TILE_WORDS = 9
_PARTS_AN_SM = 4
"""Of each queue."""


def count_tokens(shape: AttnShape) -> int:
    queries = shape.queries
    return queries.rows if queries.storage is Storage.PACKED else queries.batch * queries.rows


def _room(shape: AttnShape, tokens: int, parts: int, gpu: Gpu) -> tuple[int, int]:
    """For the heavy and the light queue, if a sequence has at most so many tokens and a tile so many parts."""
    most, of_a_sequence = count_tokens(shape) * shape.heads * parts, tokens * shape.group_size
    heavy, light = (minimum(of_a_sequence, each) * _PARTS_AN_SM * gpu.sm_count for each in (TILE_ROWS, LIGHT_ROWS))
    return minimum(heavy * (of_a_sequence > LIGHT_ROWS), most), minimum(light, most)


@dataclass(frozen=True)
class StepWorkspace:
    value_size: int
    heavy_rows: int = 0
    light_rows: int = 0
    prefix_rows: int = 0
    folding_rows: int = 0
    """For each of `sms`."""
    sms: int = 0

    @classmethod
    def of(cls, shape: AttnShape, block_keys: int, gpu: Gpu, has_prefix: bool) -> "StepWorkspace":
        """It grows with every bound, so one that was sized at the bounds serves every step."""
        parts = minimum(ceil_div(shape.keys.bound, block_keys) // 2, MOST_PARTS)
        tokens = count_tokens(shape) if has_prefix else shape.queries.padded_length
        prefix_rows = count_tokens(shape) * shape.heads * has_prefix
        return cls(shape.value_size, *_room(shape, tokens, parts * (parts > 1), gpu), prefix_rows)

    @classmethod
    def for_segments(cls, shape: AttnShape, block_keys: int, gpu: Gpu, splits: bool) -> "StepWorkspace":
        """Empty where no sequence can have two."""
        segments, tokens = ceil_div(shape.keys.bound, SEGMENT_BLOCKS * block_keys), shape.queries.padded_length
        if segments <= 1:
            return cls(shape.value_size)
        folding_rows = minimum(tokens * shape.group_size, TILE_ROWS)
        return cls(shape.value_size, *_room(shape, tokens, segments * splits, gpu), 0, folding_rows, gpu.sm_count)

    def bundle(self) -> WorkspaceBundle:
        rows = self.heavy_rows + self.light_rows + self.folding_rows * self.sms
        tiles = TensorLayout(((self.heavy_rows + self.light_rows) // 2, _SPLIT_TILE_WORDS), int32)
        widths = (2, self.value_size)
        partials = [TensorLayout((count, width), float32) for count in (rows, self.prefix_rows) for width in widths]
        return WorkspaceBundle(None, [layout.nbytes for layout in (tiles, *partials)])

    def splits_fields(self, bundle: WorkspaceBundle) -> dict[str, object]:
        places = {"tiles": bundle.get(0), "partials": _partials(bundle, 1)}
        return {
            "heavy_rows": self.heavy_rows,
            "light_rows": self.light_rows,
            "folding_rows": self.folding_rows,
            **places,
        }

    def prefix_results(self, bundle: WorkspaceBundle) -> dict[str, object]:
        return _partials(bundle, 3)


def _partials(bundle: WorkspaceBundle, first: int) -> dict[str, object]:
    return {"softmaxes": bundle.get(first), "contexts": bundle.get(first + 1)}
