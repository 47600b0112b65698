"""The host side of merge_splits.cuh."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ....handle.base import Launch
from ....handle.symbols import minimum
from ....opr.attention.forward import FusedAttnParam
from ....opr.core.algorithm import Args
from ..shared.fields import score_constants
from ..shared.key_splits import KeySplits
from ..shared.packing import STRIP_ROWS

Fields = dict[str, Any]
_WITHOUT_FUNCTIONS = dict.fromkeys(("score_inputs", "mask_inputs"))


def prepare_merge(args: Args[FusedAttnParam]) -> Callable[[KeySplits, Fields, Fields], Launch]:
    """It takes the main kernel's `problem`, and then its `packing` and `splits`."""
    constants = {"Elem": args.layouts["q"].dtype, "VALUE_SIZE": args.problem.value_size, **score_constants({})}
    kernel = args.cuda.load_kernel(Path(__file__).with_suffix(".cuh"), "attention_merge_splits", **constants)

    def bind(splits: KeySplits, problem: Fields, others: Fields) -> Launch:
        threads = 256 << minimum(splits.rows_a_record // STRIP_ROWS - 1, 2)
        problem = problem | {"rules": problem["rules"] | _WITHOUT_FUNCTIONS}
        return kernel.bind(splits.most_records, threads, starts_early=True, problem=problem, **others)

    return bind
