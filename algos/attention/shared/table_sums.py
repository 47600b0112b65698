"""The host side of exact_sums.cuh and table_sums.cuh."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ....handle.base import Launch
from ....handle.dtype import float32, int64
from ....handle.layout import TensorLayout
from ....handle.tensor import Tensor
from ....opr.attention.tables import DTABLES
from ....opr.core.algorithm import Args, Tensors, in_sequence
from ...toolkit.strided import THREADS, grid_for

_BOUNDS_WORDS = len(DTABLES) // 2

BindSweep = Callable[[dict[str, object]], Launch]
"""Binds the kernel that visits the scores, given its ExactSums."""


class TableSums:
    """For those of `dtable0` and so on that `args` has."""

    def __init__(self, args: Args[Any]) -> None:
        self._args = args
        self._first_words, words = {}, _BOUNDS_WORDS
        for name in DTABLES:
            if name in args.layouts:
                self._first_words[name] = words
                words += args.layouts[name].size
        self.layout = TensorLayout((words,), int64)
        """Of the workspace that it needs."""

    def prepare(self) -> Callable[[Tensors, Tensor, int, BindSweep], Launch]:
        """The result takes the arguments, that workspace, the number of the sweep's threads, and the sweep."""
        cuda, layouts, source = self._args.cuda, self._args.layouts, Path(__file__).with_suffix(".cuh")
        clear = cuda.load_kernel(source, "clear_table_sums", Elem=float32)
        rounders = {
            name: cuda.load_kernel(source, "round_table_sums", Elem=layouts[name].dtype) for name in self._first_words
        }

        def bind(tensors: Tensors, words: Tensor, threads: int, bind_sweep: BindSweep) -> Launch:
            sums: dict[str, object] = {
                "bounds": words,
                "sums": [words.ptr + 8 * self._first_words[name] if name in rounders else 0 for name in DTABLES],
                "threads_log2": threads.bit_length(),
                "measures": False,
            }
            return in_sequence(
                clear.bind(grid_for(self.layout.size, cuda.gpu), THREADS, words=words, count=self.layout.size),
                bind_sweep(sums | {"measures": True}),
                bind_sweep(sums),
                *(
                    kernel.bind(
                        grid_for(layouts[name].size, cuda.gpu),
                        THREADS,
                        sums=sums,
                        table=DTABLES.index(name),
                        axes={"count": layouts[name].ndim, "size": layouts[name].shape},
                        count=layouts[name].size,
                        gradient=tensors[name],
                    )
                    for name, kernel in rounders.items()
                ),
            )

        return bind
