from ....handle.attribute import Attribute
from ....handle.base import Handle
from ....handle.symbols import maximum
from ....handle.workspace import WorkspaceBundle
from ....opr.attention.cache_window import CacheWindow
from ....opr.attention.decode import DecodeAttn, DecodeAttnParam
from ....opr.core.algorithm import (
    Args,
    Availability,
    Binder,
    register_algorithm,
)
from ...toolkit.devices import is_hopper
from ..forward.wgmma import FEWEST_BOX_KEYS
from ..shared.key_splits import SMS_TO_FILL_DRAM
from .as_prefill import TAKES, AppendingFirst, appended, prefill_kernel, suits_prefill
from .split_kv import BALANCED, BATCH_INVARIANT, SplitKvDecodeAttn

_FEW_ROWS, _MANY_ROWS = 16, 64
_SCORES_OF_A_SHORT_STEP = 4 << 20


def _suits_split_kv(args: Args[DecodeAttnParam]) -> bool:
    """Among the steps that both take. It starts sooner and splits at less cost, but its work grows with the rows."""
    window: CacheWindow = args.problem
    cache, rows = window.cache, window.rows_a_head
    if rows > _MANY_ROWS:
        return False
    tiles = cache.batch * cache.kv_heads
    if rows <= 2 * _FEW_ROWS and cache.value_size <= 128:
        return tiles < int(SMS_TO_FILL_DRAM * args.cuda.gpu.sm_count)
    return tiles * cache.capacity * rows <= _SCORES_OF_A_SHORT_STEP


def _has_many_rows(args: Args[DecodeAttnParam]) -> bool:
    """In a step that the prefill kernels read as quickly as `split_kv` does, and with nothing behind a window."""
    has_boxes = "page_table" not in args.layouts or args.layouts["k_cache"].shape[1] % FEWEST_BOX_KEYS == 0
    return has_boxes and args.param.window_left < 0 and args.problem.rows_a_head > _FEW_ROWS


@register_algorithm(DecodeAttn, device="cuda", priority=85)
class WgmmaDecodeAttn(AppendingFirst):
    """Appends, then runs a Hopper prefill kernel on the cache. Many rows cost it no more than a few."""

    name = "wgmma"
    takes = TAKES

    def is_supported(self, handle: Handle) -> Availability:
        return is_hopper(handle)

    def is_available(self, args: Args[DecodeAttnParam]) -> Availability:
        return suits_prefill(args)

    def goes_after(self, args: Args[DecodeAttnParam]) -> str | None:
        return SplitKvDecodeAttn.name if not _has_many_rows(args) or _suits_split_kv(args) else None

    def configs(self, args: Args[DecodeAttnParam]) -> tuple[str, ...]:
        return (BALANCED, BATCH_INVARIANT) if _has_many_rows(args) else (BATCH_INVARIANT,)

    def get_attribute(self, args: Args[DecodeAttnParam]) -> Attribute:
        return self.attribute | Attribute.ACCURACY_DEPEND_ON_BATCH if args.config == BALANCED else self.attribute

    def get_workspace_bundle(self, args: Args[DecodeAttnParam]) -> WorkspaceBundle:
        """A large batch needs no records. Its workspace still holds split_kv's, and so serves every smaller batch."""
        kernel, attention = prefill_kernel(args, args.config == BATCH_INVARIANT)
        records = kernel.get_workspace_bundle(attention)
        sizes = [records.get_size(index) for index in range(records.nr_workspace())]
        needed = SplitKvDecodeAttn().get_workspace_bundle(args.configured(BALANCED)).total_size_in_bytes()
        spare = maximum(needed - sum(sizes), 0) if args.config == BALANCED else 0
        return WorkspaceBundle(None, [*sizes, spare, *(layout.nbytes for layout in appended(args).values())])

    def prepare(self, args: Args[DecodeAttnParam], config: str) -> Binder:
        if config == BALANCED and args.problem.rows_a_head <= _MANY_ROWS:  # so that a smaller step compiles nothing
            SplitKvDecodeAttn().prepare(args.configured(BALANCED), BALANCED)
        return self.prepare_around(args, *prefill_kernel(args, config == BATCH_INVARIANT))
