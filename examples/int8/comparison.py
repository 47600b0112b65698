"""Holding a network to ONNX Runtime, layer by layer."""

from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime

from .layers import Layer, Model, View
from .network import Network


class Difference(NamedTuple):
    layer: Layer
    steps: float
    """The largest. Those of floats are 1/255 of their range."""
    allowed: int
    """One, or for a fused layer, which rounds twice, what one of its first steps can become."""
    share: float
    """Of the values that differ at all."""


def run_reference(file: onnx.ModelProto, model: Model, images: np.ndarray) -> dict[str, np.ndarray]:
    """The file's outputs and every layer's, with each node run as it is written."""
    opened = onnx.ModelProto()
    opened.CopyFrom(file)
    names = {layer.dst.name for layer in model.layers} - {each.name for each in file.graph.output}
    opened.graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(names))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(opened.SerializeToString(), options, providers=["CPUExecutionProvider"])
        results = session.run(None, {model.input.name: images})
    except Exception as error:  # its errors have no common base
        raise ValueError(f"ONNX Runtime cannot run it: {error}") from error
    return {model.input.name: images} | dict(zip((each.name for each in opened.graph.output), results, strict=True))


def _as_stored(values: np.ndarray, view: View) -> np.ndarray:
    """The file may have int8, or for a maximum or a sum before its ReLU, floats."""
    dtype, (top, left, _, _), (_, height, width, _) = view.layout.dtype, view.pads, view.layout.shape
    if values.size > view.layout.size:  # it was padded before it was quantised
        values = values[..., top : top + height, left : left + width]
    if values.dtype == dtype.storage:
        return values
    if values.dtype == np.int8:
        return values.view(np.uint8) ^ 0x80
    limits = np.iinfo(dtype.storage)
    return (
        (np.rint(values / np.float32(dtype.scale)) + dtype.zero_point)
        .clip(limits.min, limits.max)
        .astype(dtype.storage)
    )


def compare_layers(network: Network, reference: dict[str, np.ndarray]) -> list[Difference]:
    """Each layer runs on the reference's inputs, so that no difference is handed on."""
    found = []
    for layer, step in zip(network.model.layers, network.steps, strict=True):
        for view in layer.inputs.values():
            network.write(view, _as_stored(reference[view.name], view))
        step()
        ours = network.read(layer.dst).astype(np.float32)
        theirs = _as_stored(reference[layer.dst.name], layer.dst).reshape(ours.shape)
        errors = np.abs(ours - theirs)
        if not layer.dst.layout.dtype.is_quantized:
            errors = np.rint(errors * 255 / (np.ptp(theirs) or 1))
        operator = network.handle.create_operator(layer.operator, **layer.param)
        allowed = operator.steps_allowed(operator.param, {"dst": layer.dst.layout})
        found.append(Difference(layer, float(errors.max()), allowed, float((errors > 0).mean())))
    return found
