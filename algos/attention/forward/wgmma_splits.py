"""What `wgmma` adds for few queries: the host side of wgmma_head_start.cuh and merge_splits.cuh."""

from pathlib import Path

from ....handle.cuda.kernel import Kernel
from ....handle.layout import ceil_div
from ....handle.symbols import maximum, minimum
from ....opr.attention.forward import AttnShape, FusedAttnParam
from ....opr.core.algorithm import Args
from ...toolkit.divisor import divisor_fields
from ..shared.fields import score_constants
from ..shared.key_splits import KeySplits
from ..shared.packing import STRIP_ROWS, Packing

_HEAD_START_BYTES = 32 << 10
"""For each SM. More would hold up the reads of the warp that picks."""


def head_start_fields(
    param: FusedAttnParam, shape: AttnShape, packing: Packing, tiles: int, splits: KeySplits | None
) -> dict[str, object]:
    """The guess is for one tile a KV head, which meets all its keys and is bound by memory."""
    can_guess = packing.rows_are_heads and param.window_left < 0 and tiles == shape.batch * shape.kv_heads
    return {
        "keys": can_guess * _HEAD_START_BYTES // (2 * (shape.head_size + shape.value_size)),
        "parts": divisor_fields(ceil_div(splits.shares, maximum(tiles, 1)) if splits else 1),
        "kv_heads": divisor_fields(shape.kv_heads),
    }


def load_merge(args: Args[FusedAttnParam]) -> Kernel:
    constants = {"Elem": args.layouts["q"].dtype, "VALUE_SIZE": args.problem.value_size, **score_constants({})}
    return args.cuda.load_kernel(Path(__file__).with_name("merge_splits.cuh"), "attention_merge_splits", **constants)


def merging_threads(splits: KeySplits) -> int:
    return 256 << minimum(splits.rows_a_record // STRIP_ROWS - 1, 2)
