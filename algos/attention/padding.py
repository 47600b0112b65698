"""Heads that the fused kernels cannot read or write in place are copied, and padded to a multiple of 16 bytes."""

from dataclasses import replace
from typing import ClassVar

from ...handle.dtype import FLOATS, HALF_FLOATS
from ...handle.layout import TensorLayout, round_up
from ...handle.tensor import Tensor
from ...opr.attention.forward import FusedAttnParam
from ...opr.basic.elementwise import Fill, Relayout
from ...opr.basic.random_state import recorded_state
from ...opr.core.algorithm import Args, Availability, Unavailable
from ...opr.core.composed import ComposedAlgorithm, Recipe
from ...opr.core.rules import Layouts
from .forward.problem import WIDEST_HEADS, channels_a_word


def _is_awkward(layout: TensorLayout, word: int) -> bool:
    return bool(layout.shape[-1] % word or not layout.has_aligned_rows(word * layout.dtype.itemsize))


class PaddingAlgorithm(ComposedAlgorithm[FusedAttnParam]):
    """Copies around a call of its own operator."""

    name = "padded"
    traceable = True
    steps_aside = True
    read: ClassVar[tuple[str, ...]]
    written: ClassVar[tuple[str, ...]]
    """These two are the arguments that have heads."""

    def _awkward(self, layouts: Layouts) -> list[str]:
        word = channels_a_word(layouts)
        return [name for name in (*self.read, *self.written) if name in layouts and _is_awkward(layouts[name], word)]

    def is_available(self, args: Args[FusedAttnParam]) -> Availability:
        layouts = args.layouts
        if layouts["q"].dtype not in (HALF_FLOATS if "key_slots" in layouts else FLOATS):
            return Unavailable(f"q is {layouts['q'].dtype}, and no fused kernel takes this problem in that dtype")
        if not (awkward := set(self._awkward(layouts))):
            return Unavailable("every head is dense, aligned and a multiple of 16 bytes, so there is nothing to copy")
        if awkward & {"k", "v"} and layouts.keys() & {"page_table", "key_slots"}:
            return Unavailable("it would copy the whole pool of keys")
        for name, most in zip("qv", WIDEST_HEADS, strict=True):
            if not 0 < layouts[name].shape[-1] <= most:
                return Unavailable(f"{name}'s head size is {layouts[name].shape[-1]}; it takes 1 to {most}")
        return True

    def compose(self, args: Args[FusedAttnParam], recipe: Recipe) -> None:
        given, word = recipe.arguments, channels_a_word(args.layouts)
        copies = {
            name: recipe.scratch((*given[name].shape[:-1], round_up(given[name].shape[-1], word)), given[name].dtype)
            for name in self._awkward(args.layouts)
        }
        for name in (name for name in self.read if name in copies):
            size = given[name].shape[-1]
            recipe.call("copy", Relayout, src=given[name], dst=copies[name][..., :size])
            if size % word:
                recipe.call("clear", Fill, dst=copies[name][..., size:])
        padded: dict[str, Tensor | None] = {**given, **copies}
        if args.operator.state_output in given:  # the state has been drawn
            padded["rng_state"] = recorded_state(given[args.operator.state_output])
        recipe.call("attention", args.operator, replace(args.param, scale=args.problem.scale), **padded)
        for name in (name for name in self.written if name in copies):
            recipe.call("copy", Relayout, src=copies[name][..., : given[name].shape[-1]], dst=given[name])
