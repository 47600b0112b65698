"""NCHW int8 through another format: convert, run an inner ConvBias, and convert back."""

from abc import abstractmethod
from dataclasses import replace
from typing import ClassVar

from ....handle.attribute import Attribute
from ....handle.dtype import uint8
from ....handle.layout import TensorLayout, place_in_order, round_up
from ....handle.tensor import Tensor
from ....opr.basic.elementwise import Fill, FillParam, Relayout
from ....opr.conv.conv_bias import ConvBiasForward, ConvShape
from ....opr.conv.conv_bias_param import ConvBiasParam, Format, Sparse
from ....opr.conv.relayout_format import RelayoutFormat, RelayoutFormatParam, RelayoutMode
from ....opr.core.algorithm import Args, Availability, Tensors, Unavailable, register_algorithm
from ....opr.core.composed import ComposedAlgorithm, Recipe
from ....opr.preprocess import PREPROCESSED
from ...toolkit.devices import is_hopper
from .problem import EVERY_CONVOLUTION
from .sliding import has_narrow_groups

_CHUNKS = (("src",), ("filter",), ("bias", "filter_scale"), ("z",), ("dst",))


def _carve(recipe: Recipe, layouts: dict[str, TensorLayout]) -> dict[str, Tensor]:
    """Five chunks, some perhaps empty. The inner operator's workspace is the sixth."""
    tensors: dict[str, Tensor] = {}
    for names in _CHUNKS:
        offsets, end = place_in_order({name: layouts[name] for name in names if name in layouts})
        chunk = recipe.scratch((end,), uint8)
        tensors |= {name: chunk.view(layouts[name], offset) for name, offset in offsets.items()}
    return tensors


class NchwFallback(ComposedAlgorithm[ConvBiasParam]):
    attribute = Attribute.REPRODUCIBLE | Attribute.EXACT
    takes = EVERY_CONVOLUTION
    traceable = repacks = steps_aside = True
    format: ClassVar[Format]
    there: ClassVar[RelayoutMode]
    back: ClassVar[RelayoutMode]

    @abstractmethod
    def convert_filter(self, recipe: Recipe, source: Tensor, target: Tensor) -> None: ...

    def inner_algorithm(self, args: Args[ConvBiasParam]) -> str | None:
        return None

    def is_available(self, args: Args[ConvBiasParam]) -> Availability:
        if args.param.format is not Format.NCHW:
            return Unavailable(f"the format is {args.param.format}; it converts from NCHW")
        if not args.layouts["src"].dtype.is_quantized:
            return Unavailable(f"src is {args.layouts['src'].dtype}; it takes qint8 or quint8")
        return True

    def compose(self, args: Args[ConvBiasParam], recipe: Recipe) -> None:
        shape, outer = args.problem, recipe.arguments
        layouts = self._inner_layouts(args, shape)
        ready = args.constants if PREPROCESSED in outer else {}
        inner = _carve(recipe, {name: layout for name, layout in layouts.items() if name not in ready})
        for name in (name for name in inner if name != "dst"):
            self._convert(recipe, shape, name, inner[name])
        # What the preprocessed filter stands for has layouts, and no memory.
        inner |= {name: replace(outer[name], layout=layouts[name]) for name in ready}
        param = replace(args.param, format=self.format)
        inner_algorithm = self.inner_algorithm(args)
        recipe.call(
            "conv", ConvBiasForward, param, inner_algorithm, **inner, preprocessed_filter=outer.get(PREPROCESSED)
        )
        back = RelayoutFormatParam(self.back, shape.channels, shape.groups)
        recipe.call(None, RelayoutFormat, back, src=inner["dst"], dst=outer["dst"])

    def preprocess(self, args: Args[ConvBiasParam], constants: Tensors, stream: object) -> Tensor:
        shape, recipe = args.problem, Recipe(args)
        layouts = self._inner_layouts(args, shape)
        views = {name: recipe.scratch(layouts[name].shape, layouts[name].dtype) for name in constants}
        for name, view in views.items():
            self._convert(recipe, shape, name, view)
        (conv,) = (part for part in args.parts if part.args.operator is ConvBiasForward)
        converted = dict(zip(views, recipe.run_now(constants, stream), strict=True))
        return conv.algorithm.preprocess(conv.args, converted, stream)

    def _inner_layouts(self, args: Args[ConvBiasParam], shape: ConvShape) -> dict[str, TensorLayout]:
        inputs, outputs = (round_up(count, self.format.lanes) for count in (shape.inputs, shape.outputs))
        groups = (shape.groups,) if args.param.sparse is Sparse.GROUP else ()
        shapes = {
            "filter": (*groups, *self.format.shape(outputs, inputs, *shape.taps)),
            "filter_scale": (shape.groups * outputs,),
        }
        for name in args.layouts.keys() & {"src", "bias", "z", "dst"}:
            batch, _, height, width = args.layouts[name].shape
            shapes[name] = self.format.shape(
                batch, shape.groups * (inputs if name == "src" else outputs), height, width
            )
        return {name: TensorLayout(shapes[name], old.dtype) for name, old in args.layouts.items() if name in shapes}

    def _convert(self, recipe: Recipe, shape: ConvShape, name: str, target: Tensor) -> None:
        source = recipe.arguments[name]
        if name == "filter":
            self.convert_filter(recipe, source, target)
        elif name == "filter_scale":
            if target.shape != source.shape:
                # A scale of zero is an error, even for a channel that is dropped.
                recipe.call(None, Fill, FillParam(1), dst=target)
            kept = target.reshape(shape.groups, target.shape[0] // shape.groups)[:, : shape.outputs]
            recipe.call(None, Relayout, src=source.reshape(*kept.shape), dst=kept)
        else:
            param = RelayoutFormatParam(self.there, group=shape.groups)
            recipe.call(None, RelayoutFormat, param, src=source, dst=target)


@register_algorithm(ConvBiasForward, device=("cpu", "cuda"), priority=50)
class FallbackNchwQs8(NchwFallback):
    """Through NCHW4, with each group's channels padded to a multiple of 4."""

    name = "fallback_nchw_qs8"
    format, there, back = Format.NCHW4, RelayoutMode.NCHW_NCHW4, RelayoutMode.NCHW4_NCHW

    def convert_filter(self, recipe: Recipe, source: Tensor, target: Tensor) -> None:
        recipe.call(None, RelayoutFormat, RelayoutFormatParam(RelayoutMode.NCHW_NCHW4_WEIGHT), src=source, dst=target)


@register_algorithm(ConvBiasForward, device=("cpu", "cuda"), priority=70)
class FallbackNhwcQs8(NchwFallback):
    """Through NHWC, to reach the tensor cores."""

    name = "fallback_nhwc_qs8"
    format, there, back = Format.NHWC, RelayoutMode.NCHW_NHWC, RelayoutMode.NHWC_NCHW

    def inner_algorithm(self, args: Args[ConvBiasParam]) -> str | None:
        if args.handle.device.kind != "cuda":
            return None
        # Any other would gain nothing from the detour.
        if has_narrow_groups(args):
            return "sliding_mma"
        return "wgmma" if is_hopper(args.handle) else "mma"

    def convert_filter(self, recipe: Recipe, source: Tensor, target: Tensor) -> None:
        last = source.ndim - 1
        recipe.call(None, Relayout, src=source.permute(*range(last - 2), last - 1, last, last - 2), dst=target)
