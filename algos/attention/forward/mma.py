from dataclasses import replace
from functools import partial
from typing import Any

from ....handle.attribute import Attribute
from ....handle.base import Launch
from ....handle.cuda.kernel import Kernel
from ....handle.dtype import FLOATS
from ....handle.layout import ceil_div
from ....handle.symbols import maximum
from ....handle.workspace import WorkspaceBundle
from ....opr.attention.cache_scales import is_by_token
from ....opr.attention.forward import SERVING_INPUTS, AttnShape, FusedAttnForward, FusedAttnParam
from ....opr.attention.sequences import Storage
from ....opr.core.algorithm import Args, Availability, Binder, Tensors, in_sequence, register_algorithm
from ...toolkit.divisor import divisor_fields
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ..shared.dense_order import dense_order
from ..shared.fields import FUNCTION_TAKES, page_table_fields, scale_constants, scale_fields
from ..shared.key_splits import KeySplits, is_worth_splitting
from ..shared.listing import LISTED, carved, listed_or_not, masking_for
from ..shared.mma_tiles import Variant, count_places, lacks_room
from ..shared.packing import STRIP_ROWS
from .merge_splits import prepare_merge
from .mma_tiling import find_tiling, shared_bytes, shortened
from .problem import MAX_HEAD_SIZE, WIDEST_HEADS, fits_tensor_cores, problem_constants, problem_fields
from .tiles import key_splits, packing_for, schedule_for, work_of

_TO_START_A_TILE = 170  # in keys


class _Launching:
    """How a problem that fits is cut into blocks."""

    def __init__(self, args: Args[FusedAttnParam], is_listed: bool, is_short: bool = False) -> None:
        self.masking = masking_for(args, is_listed, has_key_lists=False)
        self.args, self.packing, tiling = self.masking.args, packing_for(self.masking), find_tiling(self.masking.args)
        assert tiling
        gpu, size = args.cuda.gpu, partial(shared_bytes, args.problem)
        # Each new function would wait for a second kernel to compile.
        self.may_be_short = tiling.warp_strips == 2 and not (is_listed or args.param.has_functions)
        self.tiling = shortened(tiling) if is_short else tiling
        self.shared_bytes = size(self.tiling)
        self.places = count_places(self.tiling, size, gpu)

    def variants(self) -> list[Variant]:
        """The best guess first. Lengths change their order, and never which there are."""
        whole, split = (Variant(self.masking.is_listed, is_split) for is_split in (False, True))
        found = [whole, *[whole._replace(is_short=True)] * self.may_be_short]
        # One block keeps an SM's tensor cores only half busy, and a single wave waits for its longest tile.
        few = self.places if self.args.param.causal else self.args.cuda.gpu.sm_count
        if self.packing.most_tiles(self.args.problem, self.tiling.rows) <= few:
            found.reverse()
        return [split, *found] if self._prefers_to_split() else [*found, split]

    def _prefers_to_split(self) -> bool:
        shape: AttnShape = self.args.problem
        work = work_of(self.args.param, shape, self.packing, self.tiling.rows)
        turns = ceil_div(work.tiles, self.places) if work.seen == 1 else work.tiles * work.seen / self.places
        unsplit = maximum(turns, 1) * (work.keys + _TO_START_A_TILE)
        ragged_queries = shape.queries.bound if shape.keys.is_ragged else None
        return is_worth_splitting(*work, ragged_queries, shape.value_size, self.places, unsplit)

    def splits(self) -> KeySplits:
        return key_splits(self.args.param, self.args.problem, self.packing, self.tiling.rows, self.places)


@register_algorithm(FusedAttnForward, device="cuda", priority=70)
class MmaFusedAttn(KernelAlgorithm[FusedAttnParam]):
    """Every feature, on sm_80 and later."""

    name = "mma"
    takes = replace(FUNCTION_TAKES, inputs=(*FUNCTION_TAKES.inputs, *SERVING_INPUTS))
    steps_aside = True

    def is_available(self, args: Args[FusedAttnParam]) -> Availability:
        fits = fits_tensor_cores(args, widest=WIDEST_HEADS, dtypes=FLOATS)
        return fits and (bool(find_tiling(args)) or lacks_room(args))

    def goes_after(self, args: Args[FusedAttnParam]) -> str | None:
        return "latent_mma" if max(args.problem.head_size, args.problem.value_size) > MAX_HEAD_SIZE else None

    def configs(self, args: Args[FusedAttnParam]) -> list[Variant]:
        return [each for way in listed_or_not(args, False) for each in _Launching(args, way == LISTED).variants()]

    def get_attribute(self, args: Args[FusedAttnParam]) -> Attribute:
        return self.attribute | Variant.attribute(args.config, args)

    def get_workspace_bundle(self, args: Args[FusedAttnParam]) -> WorkspaceBundle:
        launching = _Launching(args, args.config.is_listed, args.config.is_short)
        chunks = (launching.splits().chunks if args.config.is_split else {}) | launching.masking.chunks()
        return WorkspaceBundle(None, [layout.nbytes for layout in chunks.values()])

    def prepare(self, args: Args[FusedAttnParam], config: Variant) -> Binder:
        # Everything is compiled now, so that a later length that prefers another variant compiles nothing.
        ways = {
            each: _Launching(args, each.is_listed, each.is_short) for each in self.configs(args) if not each.is_split
        }
        compiled = {each: (self._compile(way), way.masking.prepare()) for each, way in ways.items()}
        unsplit, merge = config._replace(is_split=False), prepare_merge(args)
        launching, (kernel, build) = ways[unsplit], compiled[unsplit]
        args, shape, masking, packing = launching.args, args.problem, launching.masking, launching.packing
        tiling, splits = launching.tiling, launching.splits() if config.is_split else None
        schedule = schedule_for(masking, packing, tiling.rows, config.is_split, launching.places)
        if splits or shape.queries.storage is Storage.PACKED:
            grid, order = maximum(packing.most_tiles(shape, tiling.rows) + (splits.shares if splits else 0), 1), None
        else:
            tiles = ceil_div(packing.count_strips(shape.queries.rows), tiling.rows // STRIP_ROWS)
            grid, order = dense_order(shape.batch, shape.heads // packing.heads, tiles, schedule)

        def bind(tensors: Tensors, bundle: WorkspaceBundle) -> Launch:
            tensors = {**tensors, **carved(masking.chunks(), bundle, len(splits.chunks) if splits else 0)}
            problem = problem_fields(args.param, shape, tensors)
            masking.complete(problem, tensors)
            if is_by_token(tensors, "v_scale"):  # the values then load as real ones
                problem["value_scale"] = 1 / (1 - args.param.dropout_prob)
            common: dict[str, Any] = {"packing": packing.fields(), "splits": splits and splits.fields(bundle)}
            launch = kernel.bind(
                grid,
                tiling.threads,
                shared_bytes=launching.shared_bytes,
                state=args.cuda.fault_state,
                problem=problem,
                page_table=page_table_fields(tensors, "k"),
                page_size=divisor_fields(maximum(tensors["k"].shape[1], 1)) if "page_table" in tensors else None,
                group_size=divisor_fields(shape.group_size),
                order=order,
                schedule=schedule._asdict(),
                scales=scale_fields(tensors),
                value_unit=tensors["v"].dtype.unit,
                **common,
            )
            steps = [build(tensors)] if masking.is_listed else []
            steps += [launch, merge(splits, problem, common)] if splits else [launch]
            return in_sequence(*steps) if len(steps) > 1 else launch

        return bind

    def _compile(self, launching: _Launching) -> Kernel:
        args, tiling = launching.args, launching.tiling
        return self.load(
            args,
            "attention_mma",
            **problem_constants(args, args.problem) | launching.masking.constants() | tiling.constants,
            **scale_constants(args.layouts),
            KeyElem=args.layouts["k"].dtype,
            ValueElem=args.layouts["v"].dtype,
            PAGED=args.problem.keys.storage is Storage.PAGED,
            BLOCK_KEYS=tiling.columns,
            TILE_STRIPS=tiling.rows // STRIP_ROWS,
            STRIPS_TOGETHER=tiling.warp_strips,
            MAY_CUT_FINER=True,
            SHARED_BYTES=launching.shared_bytes,
        )
