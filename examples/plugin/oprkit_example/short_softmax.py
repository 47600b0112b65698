"""A new algorithm for SoftmaxForward, for the short rows of a mixture of experts' router."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import oprkit as ok

_WIDEST = 16
_THREADS = 128


class _ShortRows(ok.Algorithm[Any]):
    name = "short_rows"
    attribute = ok.Attribute.REPRODUCIBLE
    traceable = True

    def is_available(self, args: ok.Args[Any]) -> ok.Availability:
        src = args.layouts["src"]
        if src.ndim != 2 or args.param.axis not in (1, -1):
            return ok.Unavailable("it takes the rows of a matrix")
        return ok.Unavailable(f"a row of {src.shape[1]} is over {_WIDEST}") if src.shape[1] > _WIDEST else True


@ok.register_algorithm("Softmax", device="cuda")
class ShortRowsOnGpu(_ShortRows):
    """A thread takes a row, where the built-in kernel would spend a warp on it."""

    def prepare(self, args: ok.Args[Any], config: None) -> ok.Binder:
        (rows, width), dtype = args.layouts["src"].shape, args.layouts["src"].dtype
        kernel = args.cuda.load_kernel(Path(__file__).with_suffix(".cuh"), "short_softmax", Elem=dtype, WIDTH=width)
        return lambda tensors, bundle: kernel.bind(-(-rows // _THREADS), _THREADS, **tensors, rows=rows)


@ok.register_algorithm("Softmax", device="cpu")
class ShortRowsOnCpu(_ShortRows):
    """NumPy is slow along a short axis, so this works on the transpose."""

    def prepare(self, args: ok.Args[Any], config: None) -> ok.Binder:
        def compute(tensors: Mapping[str, ok.Tensor]) -> None:
            columns = tensors["src"].numpy().T.astype(np.float32, order="C")
            top = columns.max(0)
            weights = np.exp(columns - np.where(top == -np.inf, 0, top))
            tensors["dst"].numpy()[...] = (weights / np.maximum(weights.sum(0), 1)).T

        return lambda tensors, bundle: lambda stream: compute(tensors)
