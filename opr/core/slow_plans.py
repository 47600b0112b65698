"""Telling the caller, once, that the heuristic keeps planning new shapes on an algorithm that is slow to plan."""

from collections.abc import Hashable
from typing import Any

from .algorithm import Args
from .memos import memos_of

SHAPES_TO_WARN = 8
"""Under the same fixed axes. A model's layers differ in those, and come once each."""


def count_plan(name: str, args: Args[Any]) -> None:
    memos, layouts = memos_of(args.handle), args.layouts
    fixed = {each: axes for each, axes in args.operator.fixed_axes.items() if each in layouts and layouts[each].ndim}
    sizes = (layouts[each].shape[axis % layouts[each].ndim] for each, axes in fixed.items() for axis in axes)
    shapes = memos.planned_shapes.get((args.operator, name, *sizes), set[Hashable])
    if len(shapes) < SHAPES_TO_WARN:
        shapes.add(tuple(layout.shape for each, layout in layouts.items() if each in args.operator.inputs))
    if len(shapes) == SHAPES_TO_WARN:
        memos.warn_once(
            (count_plan, args.operator, name),
            f"{args.operator.name} has planned {SHAPES_TO_WARN} shapes on {name}, which takes about a second for each "
            "new one. Pad to fewer shapes, or add Attribute.SLOW_TO_PLAN to the handle's negative_attr; for "
            "oprkit.functional and oprkit.torch that is functional.shared_handle(device)",
        )
