import math

from ....opr.attention.forward import FusedAttnForward, FusedAttnParam
from ....opr.attention.key_slots import pool_shape
from ....opr.core.algorithm import Args, Availability, Binder, Unavailable, register_algorithm
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ...toolkit.strided import THREADS, grid_for
from ..shared.fields import scale_fields, with_axes
from .latent_pieces import LatentAlgorithm, slot_user_fields
from .problem import problem_constants, problem_fields


@register_algorithm(FusedAttnForward, device="cuda", priority=20)
class SimtFusedAttn(KernelAlgorithm[FusedAttnParam]):
    """`key_slots` for any dtype, head size and strides, without tensor cores."""

    name = "simt"
    takes = LatentAlgorithm.takes
    is_last_resort = True

    def is_available(self, args: Args[FusedAttnParam]) -> Availability:
        return True if "key_slots" in args.layouts else Unavailable("it needs key_slots")

    def prepare(self, args: Args[FusedAttnParam], config: None) -> Binder:
        layouts, pool = args.layouts, pool_shape(args.layouts["k"])
        constants = problem_constants(args, args.problem) | {
            "KeyElem": layouts["k"].dtype,
            "ValueElem": layouts["v"].dtype,
        }
        kernel = self.load(args, "attention_simt", **constants)
        return lambda tensors, _: kernel.bind(
            grid_for(32 * math.prod(layouts["q"].shape[:-1]), args.cuda.gpu),
            THREADS,
            problem=problem_fields(args.param, args.problem, tensors),
            key_slots=with_axes(tensors["key_slots"], 3),
            users=slot_user_fields(args.problem, tensors),
            max_logits=with_axes(tensors.get("max_logits"), 3),
            page_size=pool[1],
            slot_count=math.prod(pool),
            scales=scale_fields(tensors),
            state=args.cuda.fault_state,
        )
