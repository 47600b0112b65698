"""Making a quantised ONNX file, with PyTorch's exporter and ONNX Runtime's `quantize_static`."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch
from onnxruntime import quantization

from .reader import input_shape


class _Images(quantization.CalibrationDataReader):
    def __init__(self, name: str, images: np.ndarray, batch: int) -> None:
        rows = np.resize(np.arange(len(images)), (-(-len(images) // batch), batch))
        self._feeds = ({name: images[each]} for each in rows)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def export(model: torch.nn.Module, side: int, path: Path) -> None:
    """For any batch size. The model takes images in NCHW."""
    names = {"input_names": ["images"], "output_names": ["logits"]}
    axes = {"images": {0: "batch"}, "logits": {0: "batch"}}
    torch.onnx.export(model.eval(), (torch.zeros(1, 3, side, side),), path, **names, dynamic_axes=axes, dynamo=False)


def quantise(source: Path, target: Path, images: np.ndarray, **settings: object) -> None:
    """`settings` are those of `quantize_static`."""
    model = onnx.load(source)
    name, shape = input_shape(model)
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, whole := Path(folder, "whole.onnx"))  # the next step cannot find weights in a file beside it
        quantization.quant_pre_process(whole, prepared := Path(folder, "prepared.onnx"), skip_symbolic_shape=True)
        quantization.quantize_static(prepared, target, _Images(name, images, shape[0] or 1), **settings)
