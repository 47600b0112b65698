import math
from enum import IntEnum

from ....handle.attribute import Attribute
from ....handle.base import Handle, Launch
from ....handle.cuda.kernel import Kernel
from ....handle.dtype import float32
from ....handle.symbols import maximum, minimum
from ....handle.workspace import WorkspaceBundle
from ....opr.attention.forward import AttnShape, FusedAttnForward, FusedAttnParam
from ....opr.core.algorithm import Args, Availability, Binder, Tensors, Unavailable, register_algorithm
from ....opr.core.rules import Layouts
from ....opr.core.takes import UNQUANTIZED, Takes
from ...toolkit.devices import is_hopper
from ...toolkit.divisor import divisor_fields
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ..shared.fields import page_table_fields
from ..shared.sequence_map import fit_sequence_maps, sequence_map_fields
from .problem import adjusts_scores, fits_tensor_cores, problem_constants, problem_fields
from .wgmma_tiling import (
    STRIP_ROWS,
    Extras,
    Tiling,
    most_query_tiles,
    packed_heads,
    schedule_fields,
    slab_bytes,
    tilings,
)

_FEWEST_BOX_KEYS = 8


class _Paging(IntEnum):
    UNPAGED = 0
    BY_BOXES = 1
    BY_ROWS = 2


def _paging(layouts: Layouts) -> _Paging:
    if "page_table" not in layouts:
        return _Paging.UNPAGED
    return _Paging.BY_ROWS if layouts["k"].shape[1] % _FEWEST_BOX_KEYS else _Paging.BY_BOXES


@register_algorithm(FusedAttnForward, device="cuda", priority=80)
class WgmmaFusedAttn(KernelAlgorithm[FusedAttnParam]):
    """The Hopper kernel."""

    name = "wgmma"
    takes = Takes(dtypes=UNQUANTIZED)

    def is_supported(self, handle: Handle) -> Availability:
        return is_hopper(handle)

    def is_available(self, args: Args[FusedAttnParam]) -> Availability:
        if not (fits := fits_tensor_cores(args)):
            return fits
        if "page_table" in args.layouts and not args.layouts["k"].size:
            return Unavailable("there are no pages")
        return fit_sequence_maps(args.layouts, ("q", "k", "v", "out"))

    def configs(self, args: Args[FusedAttnParam]) -> list[Tiling]:
        shape = args.problem
        extras = Extras.FEW if adjusts_scores(args, shape) else Extras.NONE
        if args.param.has_dropout or ("bias" in args.layouts and args.layouts["bias"].dtype == float32):
            extras = Extras.MANY
        return tilings(args.param, shape, extras, args.cuda.gpu)

    def get_attribute(self, args: Args[FusedAttnParam]) -> Attribute:
        """The batch decides among the tilings, and only those with equal blocks of keys round alike."""
        is_usual = args.config.keys == max(tiling.keys for tiling in self.configs(args))
        return self.attribute if is_usual else self.attribute | Attribute.ACCURACY_DEPEND_ON_BATCH

    def prepare(self, args: Args[FusedAttnParam], config: Tiling) -> Binder:
        shape, gpu = args.problem, args.cuda.gpu
        # Every tiling is compiled now, so that a later length that prefers another one compiles nothing.
        kernels = {tiling: self._compile(args, shape, tiling) for tiling in self.configs(args)}
        kernel, slab, shared_bytes = kernels[config], slab_bytes(shape), config.shared_bytes(shape)
        box_keys = math.gcd(config.keys, args.layouts["k"].shape[1]) if "page_table" in args.layouts else config.keys
        packed = packed_heads(shape)
        box_queries = 64 if packed == 1 else STRIP_ROWS
        box_rows = {"q": box_queries, "k": box_keys, "v": box_keys, "out": box_queries}
        grid = maximum(minimum(most_query_tiles(shape, config), gpu.sm_count), 1)
        schedule = schedule_fields(args.param, shape, config, gpu)

        def bind(tensors: Tensors, bundle: WorkspaceBundle) -> Launch:
            return kernel.bind(
                grid,
                128 * (1 + config.consumers),
                shared_bytes=shared_bytes,
                stream_state=args.cuda.stream_state,
                starts_early=True,
                **{name: sequence_map_fields(tensors[name], slab, rows) for name, rows in box_rows.items()},
                problem=problem_fields(args.param, shape, tensors),
                page_table=page_table_fields(tensors, "k"),
                box_keys=box_keys,
                box_queries=box_queries,
                packed_heads=divisor_fields(packed),
                schedule=schedule,
            )

        return bind

    def _compile(self, args: Args[FusedAttnParam], shape: AttnShape, tiling: Tiling) -> Kernel:
        return self.load(
            args,
            "attention_wgmma",
            **problem_constants(args, shape),
            PAGING=_paging(args.layouts).value,
            CONSUMERS=tiling.consumers,
            HOLDS_QUERIES=tiling.holds_queries,
            BLOCK_KEYS=tiling.keys,
            STAGES=tiling.stages,
            QUERY_STAGES=tiling.query_stages,
            SLAB_BYTES=slab_bytes(shape),
            SHARED_BYTES=tiling.shared_bytes(shape),
        )
