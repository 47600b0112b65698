import math
from dataclasses import replace
from enum import IntEnum
from typing import Any

from ....handle.attribute import Attribute
from ....handle.base import Handle, Launch
from ....handle.cuda.kernel import Kernel
from ....handle.cuda.nvrtc import Constant
from ....handle.dtype import float32
from ....handle.layout import TensorLayout
from ....handle.symbols import maximum, minimum
from ....handle.tensor import Tensor
from ....handle.workspace import WorkspaceBundle
from ....opr.attention.forward import FusedAttnForward, FusedAttnParam
from ....opr.core.algorithm import Args, Availability, Binder, Tensors, Unavailable, in_sequence, register_algorithm
from ....opr.core.takes import UNQUANTIZED
from ...toolkit.devices import is_hopper
from ...toolkit.divisor import divisor_fields
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ..shared.fields import FUNCTION_TAKES, page_table_fields
from ..shared.key_splits import KeySplits
from ..shared.listing import LISTED, Masking, carved, listed_or_not, listing_attribute, masking_for
from ..shared.packing import STRIP_ROWS, Packing
from ..shared.sequence_map import fit_sequence_maps, sequence_map_fields
from ..shared.staged_bias import (
    aligned_bias_chunks,
    is_worth_aligning,
    may_stage_bias,
    prepare_aligning,
    staged_bias_fields,
)
from .merge_splits import prepare_merge
from .problem import adjusts_scores, fits_tensor_cores, only_caps, problem_constants, problem_fields
from .tiles import key_splits, packing_for, schedule_for
from .wgmma_head_start import head_start_fields
from .wgmma_tiling import (
    SEGMENT_BLOCKS,
    Extras,
    Tiling,
    slab_bytes,
    tilings,
    usual_tiling,
    whole_tilings,
)

FEWEST_BOX_KEYS = 8


class _Paging(IntEnum):
    UNPAGED = 0
    BY_BOXES = 1
    BY_ROWS = 2


def _paging(args: Args[FusedAttnParam]) -> _Paging:
    if "page_table" not in args.layouts:
        return _Paging.UNPAGED
    # DecodeAttn allows NaN in every slot behind a window, and a box would bring some.
    is_cut_in_a_page = args.problem.keys.of_cache and args.param.window_left >= 0
    return _Paging.BY_ROWS if is_cut_in_a_page or args.layouts["k"].shape[1] % FEWEST_BOX_KEYS else _Paging.BY_BOXES


def keys_a_box(args: Args[FusedAttnParam], block_keys: int) -> int:
    return math.gcd(block_keys, args.layouts["k"].shape[1]) if _paging(args) is _Paging.BY_BOXES else block_keys


def paging_constants(args: Args[FusedAttnParam], block_keys: int) -> dict[str, Constant]:
    """Those of wgmma_pages.cuh."""
    return {"PAGING": _paging(args).value, "BLOCK_KEYS": block_keys, "BOX_KEYS": keys_a_box(args, block_keys)}


def paging_fields(tensors: Tensors) -> dict[str, Any]:
    page_size = divisor_fields(tensors["k"].shape[1]) if "page_table" in tensors else None
    return {"page_table": page_table_fields(tensors, "k"), "page_size": page_size}


def extras_of(args: Args[FusedAttnParam]) -> Extras:
    if args.param.has_dropout or ("bias" in args.layouts and args.layouts["bias"].dtype == float32):
        return Extras.MANY
    # The widest heads would get other blocks of keys, and so would the tokens beside a draft get other bits.
    drafts = "draft_mask" in args.layouts and max(args.problem.head_size, args.problem.value_size) <= 192
    if drafts or (adjusts_scores(args, args.problem) and not only_caps(args, args.problem)):
        return Extras.FEW
    return Extras.NONE


def has_segments(args: Args[FusedAttnParam]) -> bool:
    """Whether only `step` can give the bits that these queries have when they are decoded."""
    can_be_decoded = not (
        args.param.has_dropout or args.param.has_functions or args.layouts.keys() & {"bias", "key_windows"}
    )
    return (
        can_be_decoded and args.problem.keys.bound > SEGMENT_BLOCKS * usual_tiling(args.problem, extras_of(args)).keys
    )


def _by_heads(ndim: int) -> tuple[int, ...]:
    """The axes of q or out, with heads for rows."""
    return (0, 2, 1, 3) if ndim == 4 else (1, 0, 2)


def _packing(masking: Masking) -> Packing:
    args = masking.args
    if not (packing := packing_for(masking)).rows_are_heads:
        return packing
    turned = {name: args.layouts[name].permute(*_by_heads(args.layouts[name].ndim)) for name in ("q", "out")}
    return packing if fit_sequence_maps(turned, turned) else Packing(packing.heads)


def _masking(args: Args[FusedAttnParam], is_listed: bool) -> Masking:
    return masking_for(args, is_listed, has_key_lists=False)


def _tilings(masking: Masking) -> list[Tiling]:
    args = masking.args
    found = tilings(args.param, args.problem, _packing(masking), extras_of(args), masking.is_listed, args.cuda.gpu)
    if not may_stage_bias(args.layouts):
        return found
    found = [each.with_staged_bias(args.problem, args.cuda.gpu) for each in found]
    whole = [each for each in found if each.stages_bias and each.consumers == 2 and not each.splits_keys]
    aligned = [replace(each, aligns_bias=True) for each in whole]
    return aligned + found if not found[0].splits_keys and is_worth_aligning(args) else found + aligned


def _chunks(masking: Masking, tiling: Tiling) -> dict[str, TensorLayout]:
    """They follow those of split keys."""
    return masking.chunks() | (aligned_bias_chunks(masking.args.layouts) if tiling.aligns_bias else {})


def _key_splits(masking: Masking, tiling: Tiling) -> KeySplits | None:
    args = masking.args
    if not tiling.splits_keys:
        return None
    return key_splits(args.param, args.problem, _packing(masking), tiling.queries, args.cuda.gpu.sm_count)


@register_algorithm(FusedAttnForward, device="cuda", priority=80)
class WgmmaFusedAttn(KernelAlgorithm[FusedAttnParam]):
    """The Hopper kernel."""

    name = "wgmma"
    takes = replace(FUNCTION_TAKES, inputs=(*FUNCTION_TAKES.inputs, "draft_mask", "shared_prefix"), dtypes=UNQUANTIZED)
    steps_aside = True

    def is_supported(self, handle: Handle) -> Availability:
        return is_hopper(handle)

    def is_available(self, args: Args[FusedAttnParam]) -> Availability:
        if not (fits := fits_tensor_cores(args)):
            return fits
        if "page_table" in args.layouts and not args.layouts["k"].size:
            return Unavailable("there are no pages")
        return fit_sequence_maps(args.layouts, ("q", "k", "v", "out"))

    def configs(self, args: Args[FusedAttnParam]) -> list[Tiling]:
        found = [each for way in listed_or_not(args, False) for each in _tilings(_masking(args, way == LISTED))]
        if only_caps(args, args.problem):  # programs may have pinned those of the other score rules
            names = set(map(str, found))
            found += [each for each in whole_tilings(args.problem, Extras.FEW) if str(each) not in names]
        return found

    def get_attribute(self, args: Args[FusedAttnParam]) -> Attribute:
        """The batch decides among the tilings, and only those that meet the same blocks of keys in turn round alike."""
        tiling: Tiling = args.config
        is_usual = tiling.is_listed or tiling.keys == usual_tiling(args.problem, extras_of(args)).keys
        if is_usual and not (tiling.splits_keys or has_segments(args)):
            return self.attribute | listing_attribute(args, tiling.is_listed)
        return self.attribute | Attribute.ACCURACY_DEPEND_ON_BATCH

    def get_workspace_bundle(self, args: Args[FusedAttnParam]) -> WorkspaceBundle:
        masking = _masking(args, args.config.is_listed)
        splits = _key_splits(masking, args.config)
        chunks = [*(splits.chunks.values() if splits else ()), *_chunks(masking, args.config).values()]
        return WorkspaceBundle(None, [layout.nbytes for layout in chunks])

    def prepare(self, args: Args[FusedAttnParam], config: Tiling) -> Binder:
        # Everything is compiled now, so that a later length that prefers another tiling compiles nothing.
        ways = {way == LISTED: _masking(args, way == LISTED) for way in listed_or_not(args, False)}
        kernels = {each: self._compile(way, each) for way in ways.values() for each in _tilings(way)}
        builds, merge = {is_listed: way.prepare() for is_listed, way in ways.items()}, prepare_merge(args)
        masking, build, has_tables = ways[config.is_listed], builds[config.is_listed], bool(args.param.table_names)
        args, shape, gpu, splits = masking.args, args.problem, args.cuda.gpu, _key_splits(masking, config)
        kernel = kernels.get(config) or self._compile(masking, config)
        slab, packing = slab_bytes(shape), config.narrow(_packing(masking))
        aligning = [prepare_aligning(args)] if may_stage_bias(args.layouts) else []
        chunks, before = _chunks(masking, config), [build] * masking.is_listed + aligning * config.aligns_bias
        box_keys = keys_a_box(args, config.keys)
        box_queries = 64 if packing.heads == 1 else STRIP_ROWS
        tiles = config.most_tiles(shape, packing)
        schedule = schedule_for(masking, packing, config.queries, config.splits_keys, gpu.sm_count)
        grid = maximum(minimum(tiles + (splits.shares if splits else 0), gpu.sm_count), 1)
        head_start = head_start_fields(args.param, shape, packing, tiles, splits)

        def query_map(tensor: Tensor) -> dict[str, object] | None:
            rows = tensor.permute(*_by_heads(tensor.ndim)) if packing.rows_are_heads else tensor
            return sequence_map_fields(rows, slab, box_queries)

        def bind(tensors: Tensors, bundle: WorkspaceBundle) -> Launch:
            tensors = {**tensors, **carved(chunks, bundle, len(splits.chunks) if splits else 0)}
            problem = problem_fields(args.param, shape, tensors)
            masking.complete(problem, tensors)
            common: dict[str, Any] = {"packing": packing.fields(), "splits": splits and splits.fields(bundle)}
            maps: dict[str, Any] = {name: query_map(tensors[name]) for name in ("q", "out")}
            maps |= {name: sequence_map_fields(tensors[name], slab, box_keys) for name in "kv"}
            stages_bias = config.stages_bias and not packing.rows_are_heads
            maps["bias"] = staged_bias_fields(tensors, box_queries, config.keys) if stages_bias else None
            problem["rules"]["stages_bias"] = maps["bias"] is not None
            launch = kernel.bind(
                grid,
                128 * (1 + config.consumers),
                shared_bytes=config.shared_bytes(shape),
                stream_state=args.cuda.stream_state,
                starts_early=not has_tables,  # the compiler may move their loads above the wait
                problem=problem,
                **maps,
                **paging_fields(tensors),
                box_queries=box_queries,
                head_start=head_start,
                schedule=schedule._asdict(),
                **common,
            )
            if not splits:
                return in_sequence(*(step(tensors) for step in before), launch) if before else launch
            return in_sequence(build(tensors), launch, merge(splits, problem, common))

        return bind

    def _compile(self, masking: Masking, tiling: Tiling) -> Kernel:
        args, shape = masking.args, masking.args.problem
        return self.load(
            args,
            "attention_wgmma",
            **problem_constants(args, shape) | masking.constants() | {"STAGES_BIAS": tiling.stages_bias},
            **paging_constants(args, tiling.keys),
            CONSUMERS=tiling.consumers,
            TILE_STRIPS=4 * tiling.consumers,
            STRIPS_TOGETHER=4,
            MAY_CUT_FINER=tiling.consumers == 2,  # the others have no registers to spare
            HOLDS_QUERIES=tiling.holds_queries,
            STAGES=tiling.stages,
            QUERY_STAGES=tiling.query_stages,
            SLAB_BYTES=slab_bytes(shape),
            SHARED_BYTES=tiling.shared_bytes(shape),
        )
