from dataclasses import replace

from ....handle.attribute import Attribute
from ....handle.layout import round_up
from ....opr.attention.cache_scales import SCALES
from ....opr.attention.kv_cache import KVCacheParam
from ....opr.attention.kv_cache_append import KVCacheAppend
from ....opr.attention.latent import K_ALONE
from ....opr.core.algorithm import Args, Availability, Binder, Unavailable, register_algorithm
from ....opr.core.rules import Layouts
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ...toolkit.strided import THREADS
from ..shared.fields import scale_fields, with_axes
from ..shared.kv_cache_fields import (
    CACHE_TAKES,
    NEW_TOKENS,
    cache_constants,
    new_token_fields,
    position_fields,
    side_fields,
)
from ..shared.runs import lanes_for

_RUN = 8


def _has_whole_runs(layouts: Layouts) -> bool:
    """Whether wide_head.cuh takes the problem."""
    rows = (layouts[name] for name in ("q", "out", "k_cache", "v_cache", *NEW_TOKENS) if name in layouts)
    return all(layouts[name].shape[-1] <= 32 * _RUN for name in ("k_cache", "v_cache")) and all(
        each.shape[-1] % _RUN == 0 and each.has_aligned_rows(min(_RUN * each.dtype.itemsize, 16)) for each in rows
    )


@register_algorithm(KVCacheAppend, device="cuda", priority=40)
class SlotsKVCacheAppend(KernelAlgorithm[KVCacheParam]):
    name = "slots"
    takes = replace(CACHE_TAKES, inputs=(..., *SCALES, "positions", "slots", K_ALONE))
    attribute = Attribute.REPRODUCIBLE | Attribute.EXACT

    def is_available(self, args: Args[KVCacheParam]) -> Availability:
        return True if "slots" in args.layouts else Unavailable("it needs slots")

    def prepare(self, args: Args[KVCacheParam], config: None) -> Binder:
        layouts, (cache, tokens) = args.layouts, args.problem
        is_wide = _has_whole_runs(layouts)
        lanes = lanes_for(max(cache.head_size, cache.value_size) // _RUN) if is_wide else 32
        constants = cache_constants(layouts, cache) | {"SlotElem": layouts["slots"].dtype}
        constants["SIDES"] = 1 + ("v" in layouts)
        kernel = self.load(args, "kv_cache_append_slots", **constants, IS_WIDE=is_wide, LANES=lanes)
        heads, axes = layouts["out"].shape[-2] if "out" in layouts else 0, layouts["k"].shape[:-2]
        return lambda tensors, _: kernel.bind(
            tokens,
            min(round_up((2 * cache.kv_heads + heads) * lanes, 32), THREADS),
            state=args.cuda.fault_state,
            starts_early=True,
            **side_fields(tensors),
            scales=scale_fields(tensors),
            fresh=new_token_fields(args.param, tensors),
            positions=position_fields(tensors),
            slots=with_axes(slots if (slots := tensors["slots"]).ndim == len(axes) else slots.reshape(*axes), 2),
            out=with_axes(tensors.get("out"), 4),
            rows=axes[-1],
            heads=heads,
            kv_heads=cache.kv_heads,
            page_size=cache.capacity,
            slot_count=cache.batch * cache.capacity,
        )
