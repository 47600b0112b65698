"""How a kernel on tensor cores runs on a block mask: which masks go into it, and what the kernel is left with."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ....handle.attribute import Attribute
from ....handle.base import Launch
from ....handle.cuda.nvrtc import Constant
from ....handle.layout import TensorLayout
from ....handle.symbols import maximum
from ....handle.workspace import WorkspaceBundle
from ....opr.attention.block_mask import SIDE, MaskGeometry
from ....opr.attention.forward import AttnShape, FusedAttnParam
from ....opr.core.algorithm import Args, Tensors, in_sequence
from ....opr.core.rules import Layouts
from ..block_mask.blocks import lists_fields, prepare_building
from .fields import has_mask_bias
from .function_source import mask_mod_constants, mask_mod_fields

LISTED = "listed"
# Measured. Under these, building the lists takes longer than masking each score does.
_FEWEST_SCORES, _FEWEST_QUERIES = 1 << 24, 64
_SLOTS_FOR_A_BIAS = 4
"""Times the blocks that its own elements fill. Their bits then take half of its room, for each kind of list."""


def _has_dense_masks(args: Args[FusedAttnParam]) -> bool:
    return has_mask_bias(args.layouts) or "key_windows" in args.layouts


def _geometry(args: Args[FusedAttnParam], has_key_lists: bool) -> MaskGeometry:
    shape: AttnShape = args.problem
    geometry = MaskGeometry.of(args.param.mask_mod, shape.queries, shape.keys, shape.heads)
    if _is_given(args):
        return geometry
    batch, heads, slots = 1, 1, geometry.most_slots
    if has_mask_bias(args.layouts):
        bias = args.layouts["bias"]
        sizes = [size if step else 1 for size, step in zip(bias.shape, bias.strides, strict=True)]
        batch, heads, _, _ = (1, 1, 1, 1, *sizes)[-4:]
        slots = maximum(slots, _SLOTS_FOR_A_BIAS * math.prod(sizes) // SIDE**2)
    by_batch = batch > 1 or ("key_windows" in args.layouts and args.layouts["key_windows"].ndim == 3)
    return replace(
        geometry,
        heads=shape.heads if heads > 1 else geometry.heads,
        sequences=shape.batch if by_batch else geometry.sequences,
        has_key_lists=has_key_lists,
        most_slots=slots,
    )


def _is_given(args: Args[FusedAttnParam]) -> bool:
    """The caller's block mask knows only of its function."""
    return "block_mask" in args.layouts and not _has_dense_masks(args)


def listed_or_not(args: Args[FusedAttnParam], has_key_lists: bool) -> list[str | None]:
    """LISTED, None or both, the better first. A function gets into the main loop only if the lists are too long."""
    if not ((args.param.mask_mod or _has_dense_masks(args)) and _geometry(args, has_key_lists).fits):
        return [None]
    if args.param.mask_mod:
        return [LISTED]
    shape: AttnShape = args.problem
    queries, keys = shape.queries.even_length, shape.keys.even_length
    is_large = queries >= _FEWEST_QUERIES and shape.batch * shape.heads * queries * keys >= _FEWEST_SCORES
    return [LISTED, None] if is_large else [None, LISTED]


def listing_attribute(args: Args[FusedAttnParam], is_listed: bool) -> Attribute:
    """A dense mask is listed only in a large batch, and the two ways round differently."""
    return Attribute.ACCURACY_DEPEND_ON_BATCH if is_listed and not args.param.mask_mod else Attribute.DEFAULT


def without_masks(args: Args[FusedAttnParam]) -> Args[FusedAttnParam]:
    """The problem that is left for a kernel that has the lists."""
    listed = ("key_windows", "block_mask", *["bias"] * has_mask_bias(args.layouts))
    layouts = {name: layout for name, layout in args.layouts.items() if name not in listed}
    return replace(args, param=replace(args.param, mask_mod=None), layouts=layouts).knowing(args.problem)


class Masking:
    """How a problem's kernels mask: here, each score as they meet it. They take their constants and fields from
    `args`, and then from this."""

    is_listed = False

    def __init__(self, args: Args[FusedAttnParam]) -> None:
        self.args = args

    def chunks(self) -> dict[str, TensorLayout]:
        """Of workspace, which the other methods expect among the tensors."""
        return {}

    def constants(self) -> dict[str, Constant]:
        return {}

    def complete(self, problem: dict[str, Any], tensors: Tensors, of_keys: bool = False) -> None:
        """Add to the fields of an AttnProblem."""

    def prepare(self) -> Callable[[Tensors], Launch]:
        """What must run before the kernels."""
        return lambda tensors: in_sequence()


class Listing(Masking):
    """By a block mask, which is built first unless it is the caller's."""

    is_listed = True

    def __init__(self, args: Args[FusedAttnParam], has_key_lists: bool) -> None:
        super().__init__(without_masks(args))
        self._whole, self.geometry = args, _geometry(args, has_key_lists)
        self._may_lack_bits = self.geometry.may_lack_bits  # if not, all masks share one kernel

    def chunks(self) -> dict[str, TensorLayout]:
        return {} if _is_given(self._whole) else {"lists": self.geometry.lay_out()[1]}

    def constants(self) -> dict[str, Constant]:
        if not self._may_lack_bits:
            return {"HAS_BLOCK_MASK": True}
        param, layouts = self._whole.param, self._whole.layouts
        masks = {"LISTS_BIAS": has_mask_bias(layouts), **mask_mod_constants(param, layouts)}
        return {"HAS_BLOCK_MASK": True, "MAY_LACK_BITS": True, **masks}

    def complete(self, problem: dict[str, Any], tensors: Tensors, of_keys: bool = False) -> None:
        buffer = tensors["block_mask" if _is_given(self._whole) else "lists"]
        problem["rules"]["lists"] = lists_fields(self.geometry, buffer)[of_keys]
        if self._may_lack_bits:
            problem["rules"]["mask_inputs"] = mask_mod_fields(self._whole.param, tensors)

    def prepare(self) -> Callable[[Tensors], Launch]:
        if _is_given(self._whole):
            return super().prepare()
        build = prepare_building(self._whole.cuda, self._whole.param, self._whole.layouts, self.geometry)
        if not self._whole.problem.batch:  # the lists that sequences share would be read from the first one's masks
            return super().prepare()
        return lambda tensors: build(tensors, tensors["lists"])


def masking_for(args: Args[FusedAttnParam], is_listed: bool, has_key_lists: bool) -> Masking:
    return Listing(args, has_key_lists) if is_listed else Masking(args)


def carved(chunks: Layouts, bundle: WorkspaceBundle, first: int = 0) -> Tensors:
    return {name: bundle.get_tensor(index, layout) for index, (name, layout) in enumerate(chunks.items(), first)}
