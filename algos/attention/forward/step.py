from typing import Any

from ....handle.attribute import Attribute
from ....handle.base import Handle, Launch
from ....handle.cuda.kernel import Kernel
from ....handle.dtype import HALF_FLOATS
from ....handle.workspace import WorkspaceBundle
from ....opr.attention.forward import AttnShape, FusedAttnForward, FusedAttnParam
from ....opr.core.algorithm import Args, Availability, Binder, Tensors, Unavailable, in_sequence, register_algorithm
from ....opr.core.takes import Takes
from ...toolkit.devices import is_hopper
from ...toolkit.divisor import divisor_fields
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ..shared.fields import scale_constants, scale_fields
from ..shared.sequence_map import fit_sequence_maps, sequence_map_fields
from .problem import MAX_HEAD_SIZE, problem_constants, problem_fields
from .step_geometry import StepGeometry, cost_fields, geometry_of
from .step_prefix import all_queries_fields, can_share_prefix, problem_of_prefix
from .step_workspace import TILE_ROWS, StepWorkspace, count_tokens
from .wgmma import WgmmaFusedAttn, has_segments, keys_a_box, paging_constants, paging_fields
from .wgmma_tiling import SEGMENT_BLOCKS

BALANCED, BATCH_INVARIANT, UNSPLIT = "balanced", "batch-invariant", "unsplit"
"""The last two give the same bits. The last needs the least workspace, as one SM meets all of a tile's keys."""

_MOST_ROWS = 1 << 30


def _workspace(args: Args[FusedAttnParam]) -> StepWorkspace:
    if args.config != BALANCED:
        return StepWorkspace.for_segments(args.problem, geometry_of(args).keys, args.cuda.gpu, args.config != UNSPLIT)
    return StepWorkspace.of(args.problem, geometry_of(args).keys, args.cuda.gpu, can_share_prefix(args))


@register_algorithm(FusedAttnForward, device="cuda", priority=95)
class StepFusedAttn(KernelAlgorithm[FusedAttnParam]):
    """A serving step on Hopper: any mix of prompts, drafts and single tokens over pages, planned on the device."""

    name = "step"
    takes = Takes(
        inputs=(
            *("seqlens_q", "cu_seqlens_q", "seqlens_k", "cu_seqlens_k", "page_table", "alibi_slopes", "sinks"),
            *("k_scale", "v_scale", "draft_mask", "shared_prefix", "rng_state"),
        ),
        params=(
            *("scale", "causal", "alignment=TOP_LEFT", "window_left", "window_right", "softcap"),
            *("seed", "max_seqlen_q", "max_seqlen_k", "need_dbias", "bias_type=PRE_SCALE_BIAS"),
        ),
        dtypes=(..., "qfloat8"),
    )
    steps_aside = True

    def is_supported(self, handle: Handle) -> Availability:
        return is_hopper(handle)

    def is_available(self, args: Args[FusedAttnParam]) -> Availability:
        shape, layouts = args.problem, args.layouts
        if not ("page_table" in layouts or has_segments(args)):
            return Unavailable("it is for keys in pages, and for the same bits over very many others")
        if not (layouts["k"].size and layouts["v"].size and shape.batch):
            return Unavailable("k or v is empty")
        if layouts["out"].dtype not in HALF_FLOATS:
            return Unavailable(f"q is {layouts['q'].dtype}; it takes float16, bfloat16 and qfloat8")
        if layouts["k"].dtype.name != layouts["v"].dtype.name:
            return Unavailable(f"k is {layouts['k'].dtype} and v {layouts['v'].dtype}; they must be stored alike")
        for name in ("k", "v", "q", "out"):
            layout, alignment = layouts[name], 8 * layouts[name].dtype.itemsize if name == "q" else 16
            if layout.shape[-1] % (multiple := alignment // layout.dtype.itemsize) or layout.shape[-1] > MAX_HEAD_SIZE:
                rule = f"it takes multiples of {multiple} up to {MAX_HEAD_SIZE}"
                return Unavailable(f"{name}'s head size is {layout.shape[-1]}; {rule}")
            if not layout.has_aligned_rows(alignment):
                return Unavailable(f"{name} is {layout}; each head must be dense and aligned to {alignment} bytes")
        if (count_tokens(shape) + TILE_ROWS * shape.batch) * shape.heads >= _MOST_ROWS:
            return Unavailable(f"q is {layouts['q']}; it takes under {_MOST_ROWS} heads of tokens")
        return fit_sequence_maps(layouts, "kv")

    def goes_after(self, args: Args[FusedAttnParam]) -> str | None:
        """Dense queries are no mix, and the other kernels know their number."""
        is_mix = args.layouts["q"].ndim == 3 and "page_table" in args.layouts
        return None if is_mix or "shared_prefix" in args.layouts else WgmmaFusedAttn.name

    def configs(self, args: Args[FusedAttnParam]) -> tuple[str, ...]:
        return (BALANCED, BATCH_INVARIANT, UNSPLIT)["page_table" not in args.layouts :]

    def get_attribute(self, args: Args[FusedAttnParam]) -> Attribute:
        return self.attribute | Attribute.ACCURACY_DEPEND_ON_BATCH if args.config == BALANCED else self.attribute

    def get_workspace_bundle(self, args: Args[FusedAttnParam]) -> WorkspaceBundle:
        return _workspace(args).bundle()

    def prepare(self, args: Args[FusedAttnParam], config: str) -> Binder:
        shape: AttnShape = args.problem
        geometry, workspace, sms = geometry_of(args), _workspace(args), args.cuda.gpu.sm_count
        kernel, box_keys = self._compile(args, geometry), keys_a_box(args, geometry.keys)
        threads = 128 * (3 + args.layouts["k"].dtype.is_quantized)

        def launch(step: dict[str, Any], tensors: Tensors) -> Launch:
            maps: dict[str, Any] = {n: sequence_map_fields(tensors[n], geometry.slab_bytes, box_keys) for n in "kv"}
            return kernel.bind(
                sms,
                threads,
                shared_bytes=geometry.shared_bytes,
                stream_state=args.cuda.stream_state,
                starts_early=True,
                **maps,
                step=step,
                scales=scale_fields(tensors),
                **paging_fields(tensors),
                costs=cost_fields(args, geometry),
            )

        def bind(tensors: Tensors, bundle: WorkspaceBundle) -> Launch:
            problem = problem_fields(args.param, shape, tensors)
            step = {
                "problem": problem,
                "group_size": divisor_fields(shape.group_size),
                "kv_heads": divisor_fields(shape.kv_heads),
                "splits": workspace.splits_fields(bundle),
                "prefix": None,
            }
            if not workspace.prefix_rows:
                return launch(step, tensors)
            prefix = {
                "tokens": tensors["shared_prefix"],
                "all_queries": all_queries_fields(shape, tensors),
                "sequences": shape.batch,
                "page_size": args.layouts["k"].shape[1],
                "most_tokens": shape.keys.bound,
                "results": workspace.prefix_results(bundle),
            }
            first = {"problem": problem_of_prefix(problem, shape, tensors), "prefix": prefix | {"is_this_pass": True}}
            second = {"prefix": prefix | {"is_this_pass": False}}
            return in_sequence(launch(step | first, tensors), launch(step | second, tensors))

        return bind

    def _compile(self, args: Args[FusedAttnParam], geometry: StepGeometry) -> Kernel:
        layouts = args.layouts
        return self.load(
            args,
            "attention_step",
            **problem_constants(args, args.problem) | {"Elem": layouts["out"].dtype},
            **scale_constants(layouts),
            QueryElem=layouts["q"].dtype,
            Stored=layouts["k"].dtype,
            **paging_constants(args, geometry.keys),
            HAS_PREFIX="shared_prefix" in layouts and args.config == BALANCED,
            IS_INVARIANT=args.config != BALANCED,
            CONSUMERS=2,
            SEGMENT_BLOCKS=SEGMENT_BLOCKS,
            HOLDS_QUERIES=geometry.holds_queries,
            STAGES=geometry.stages,
            SLAB_BYTES=geometry.slab_bytes,
            SHARED_BYTES=geometry.shared_bytes,
        )
