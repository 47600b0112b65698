"""The filter as `mma` and `wgmma` read it, whether it is preprocessed or made ready in the workspace by each call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ....handle.base import Launch
from ....handle.cuda.kernel import Kernel
from ....handle.dtype import uint8
from ....handle.layout import Shape, TensorLayout, ceil_div
from ....handle.tensor import Tensor
from ....handle.workspace import WorkspaceBundle
from ....opr.conv.conv_bias_param import ConvBiasParam
from ....opr.core.algorithm import Args, Tensors
from ....opr.preprocess import PREPROCESSED, store_together, view_stored
from ...toolkit.divisor import divisor_fields
from ...toolkit.strided import THREADS
from ..pixels import WORD_BYTES, pair, widest_run
from .folding import UNFOLDED, folding_constants
from .problem import as_correlation, problem_constants
from .tap_sums import TapSums


@dataclass(frozen=True)
class Packing:
    """A matrix with a row for each output channel, in words of 16 bytes. Zeros fill each part up."""

    rows_a_group: int
    rows_of_taps: int
    words_a_row_of_taps: int
    words_a_tap: int
    fold: Shape = UNFOLDED
    few_channels: int = 0
    """Those of a folded image."""
    merged: int = 1
    """The groups that are one, under a block-diagonal filter."""
    column_run: int = 2
    """Its rows are in the order of columns.cuh, under which runs of 2 are the channels' own."""
    is_in_place: bool = False
    """Whether the filter is such a matrix already."""


class ReadyFilter(NamedTuple):
    launches: list[Launch]
    tensors: Tensors
    """The call's, with the constants that were preprocessed."""
    packed: int
    tap_sums: dict[str, Any]


class PackedFilter:
    """Its form depends on neither the batch, the image nor a zero point."""

    def __init__(self, args: Args[ConvBiasParam], packing: Packing, tap_sums: TapSums) -> None:
        self._args, self._packing, self.tap_sums = args, packing, tap_sums
        words = packing.rows_of_taps * packing.words_a_row_of_taps
        self.layout = TensorLayout((args.problem.groups * packing.rows_a_group, words * WORD_BYTES), uint8)
        is_raw = PREPROCESSED not in args.layouts
        self._packs, self._sums = is_raw and not packing.is_in_place, is_raw and tap_sums.is_needed

    @property
    def chunks(self) -> list[int]:
        """They end the algorithm's bundle."""
        return [self.layout.nbytes * self._packs, *[self.tap_sums.layout.nbytes] * self._sums]

    def preprocess(self, constants: Tensors, stream: object) -> Tensor:
        handle, filter = self._args.handle, constants["filter"]
        made = {name: handle.allocate(layout, stream, ()) for name, layout in self._stored().items()}
        launches = [self._pack(self._load_kernel(), filter, made["filter"].ptr)]
        if "tap_sums" in made:
            launches.append(self.tap_sums.fill(self.tap_sums.load_kernel(), filter, made["tap_sums"].ptr))
        for launch in launches:
            launch(handle.launch_stream(stream, ()).pointer)
        return store_together(handle, {**constants, **made}, stream)

    def prepare(self, first_chunk: int) -> Callable[[Tensors, WorkspaceBundle], ReadyFilter]:
        pack_kernel = self._load_kernel() if self._packs else None
        sum_kernel = self.tap_sums.load_kernel() if self._sums else None

        def bind(tensors: Tensors, bundle: WorkspaceBundle) -> ReadyFilter:
            launches, packed, sums = [], tensors["filter"].ptr, None
            if pack_kernel:
                launches.append(self._pack(pack_kernel, tensors["filter"], packed := bundle.get(first_chunk)))
            if sum_kernel:
                launches.append(self.tap_sums.fill(sum_kernel, tensors["filter"], sums := bundle.get(first_chunk + 1)))
            if PREPROCESSED in tensors:
                stored = view_stored(tensors[PREPROCESSED], {**self._args.constants, **self._stored()})
                packed, sums = stored.pop("filter").ptr, stored["tap_sums"].ptr if self.tap_sums.is_needed else None
                tensors = {**tensors, **stored}
            return ReadyFilter(launches, tensors, packed, self.tap_sums.fields(sums))

        return bind

    def _stored(self) -> Mapping[str, TensorLayout]:
        """A later call may bring a zero point."""
        has_sums = self._args.layouts["src"].dtype.is_quantized and self.tap_sums.fits()
        return {"filter": self.layout} | ({"tap_sums": self.tap_sums.layout} if has_sums else {})

    def _load_kernel(self) -> Kernel:
        packing = self._packing
        constants = problem_constants(self._args) | folding_constants(packing.fold, packing.few_channels)
        path = Path(__file__).with_suffix(".cuh")
        return self._args.cuda.load_kernel(path, "conv_pack_filter", **constants, COLUMN_RUN=packing.column_run)

    def _pack(self, kernel: Kernel, filter: Tensor, packed: int) -> Launch:
        shape, packing, words = self._args.problem, self._packing, self.layout.size // WORD_BYTES
        whole = widest_run(filter.layout, filter.shape[-1], WORD_BYTES) * filter.dtype.itemsize == WORD_BYTES
        return kernel.bind(
            ceil_div(words, THREADS),
            THREADS,
            starts_early=True,
            filter=as_correlation(self._args.param, filter),
            packed=packed,
            words=words,
            inputs=shape.inputs,
            outputs=shape.outputs,
            taps=pair(shape.taps),
            merged=divisor_fields(packing.merged),
            rows_a_group=divisor_fields(packing.rows_a_group),
            words_a_row=self.layout.shape[1] // WORD_BYTES,
            words_a_row_of_taps=divisor_fields(packing.words_a_row_of_taps),
            words_a_tap=divisor_fields(packing.words_a_tap),
            has_words=whole,
        )
