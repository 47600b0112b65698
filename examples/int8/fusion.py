"""Merging residual sums and activations into the convolutions before them. Each merge spares a pass over memory."""

from collections import Counter
from dataclasses import replace

from .layers import Layer, Model, View


def _count_readers(model: Model) -> Counter[str]:
    views = [*model.outputs.values(), *(view for layer in model.layers for view in layer.inputs.values())]
    return Counter(view.name for view in views)


def _without_unused(model: Model) -> Model:
    readers = _count_readers(model)
    used = [layer for layer in model.layers if readers[layer.dst.name]]
    return model if len(used) == len(model.layers) else _without_unused(replace(model, layers=used))


def _rounding_like(conv: Layer) -> dict[str, object]:
    """The file rounds and saturates what a convolution gives. A layer that did not could be a hundred steps off."""
    dtype = conv.dst.layout.dtype
    return {"inner_scale": dtype.scale, "inner_zero_point": dtype.zero_point - 128}


def _merged(conv: Layer, layer: Layer, view: View) -> Layer | None:
    """`layer` reads the result of `conv` as `view`."""
    is_open = conv.operator == "ConvBiasForward" and conv.param["nonline_mode"] == "IDENTITY"
    if not (is_open and view.layout == conv.dst.layout and layer.dst.layout.dtype.is_quantized):
        return None
    joined, nonlinearity = replace(conv, nodes=conv.nodes + layer.nodes, dst=layer.dst), layer.param.get("nonline_mode")
    if layer.is_activation and nonlinearity in ("RELU", "RELU6") and layer.dst.layout == view.layout:
        return replace(joined, param=conv.param | {"nonline_mode": nonlinearity})  # rounding before it changes nothing
    if "inner_scale" in conv.param:
        return None
    if layer.is_activation:
        return replace(joined, param=conv.param | _rounding_like(conv) | {"nonline_mode": nonlinearity})
    if layer.operator != "Add" or layer.inputs["a"].layout.shape != layer.inputs["b"].layout.shape:
        return None
    (z,) = (each for each in layer.inputs.values() if each.name != view.name)
    return replace(joined, inputs=conv.inputs | {"z": z}, param=conv.param | _rounding_like(conv))


def fuse(model: Model) -> Model:
    model = _without_unused(model)
    readers, layers = _count_readers(model), {}
    for layer in model.layers:
        sole = (view for view in layer.inputs.values() if readers[view.name] == 1 and view.name in layers)
        for view in sole:
            if merged := _merged(layers[view.name], layer, view):
                del layers[view.name]  # it now runs in the later one's place, when z is ready too
                layer = merged
                break
        layers[layer.dst.name] = layer
    return replace(model, layers=list(layers.values()))
