"""A model as calls of oprkit's operators, on tensors in NHWC."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import oprkit as ok


class View(NamedTuple):
    """A tensor of the model as one node reads it."""

    name: str
    """Of the ONNX tensor that holds its stored values."""
    layout: ok.TensorLayout
    is_flat: bool = False
    """Whether ONNX has it as [N, C * H * W]."""
    pads: tuple[int, ...] = (0, 0, 0, 0)
    """Of a Pad node, for the next convolution: top, left, bottom, right."""

    def labelled(self, dtype: ok.DType) -> "View":
        layout = self.layout
        return self._replace(layout=ok.TensorLayout(layout.shape, dtype, layout.strides))

    @property
    def onnx_shape(self) -> tuple[int, ...]:
        batch, height, width, channels = self.layout.shape
        return (batch, channels * height * width) if self.is_flat else (batch, channels, height, width)


@dataclass
class Layer:
    nodes: list[str]
    """Those of the file that it stands for."""
    operator: str
    inputs: dict[str, View]
    dst: View
    param: dict[str, Any] = field(default_factory=dict)
    constants: dict[str, ok.Tensor] = field(default_factory=dict)
    is_activation: bool = False
    """Whether it is a convolution that changes nothing, for the sake of its nonlinearity."""


@dataclass
class Model:
    input: View
    layers: list[Layer]
    outputs: dict[str, View]


class UnsupportedModelError(ValueError):
    """It names each node that cannot run, and why."""

    def __init__(self, reasons: list[str]) -> None:
        super().__init__("\n  ".join([f"oprkit cannot run {len(reasons)} of its nodes:", *reasons]))
