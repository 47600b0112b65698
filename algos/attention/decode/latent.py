"""A decoding step over a latent or wide head, or over chosen slots, on FusedAttnForward's kernels for those."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import ClassVar

from ....handle.attribute import Attribute
from ....handle.base import Handle
from ....handle.workspace import WorkspaceBundle
from ....opr.attention.decode import DecodeAttn, DecodeAttnParam
from ....opr.attention.forward import FusedAttnParam
from ....opr.core.algorithm import Algorithm, Args, Availability, Binder, register_algorithm
from ....opr.core.selection import availability
from ..forward.latent import LatentFusedAttn
from ..forward.latent_mma import LatentMmaFusedAttn
from ..forward.simt import SimtFusedAttn
from .as_prefill import TAKES, AppendingFirst, appended, as_attention


class _OnForwardKernel(AppendingFirst):
    takes = replace(TAKES, inputs=(*TAKES.inputs, "bias", "key_slots"))
    kernel: ClassVar[Algorithm[FusedAttnParam]]

    def is_supported(self, handle: Handle) -> Availability:
        return self.kernel.is_supported(handle)

    def is_available(self, args: Args[DecodeAttnParam]) -> Availability:
        return availability(self.kernel, as_attention(args))

    def configs(self, args: Args[DecodeAttnParam]) -> Sequence[Hashable]:
        return self.kernel.configs(as_attention(args))

    def get_attribute(self, args: Args[DecodeAttnParam]) -> Attribute:
        return self.kernel.get_attribute(as_attention(args).configured(args.config))

    def get_workspace_bundle(self, args: Args[DecodeAttnParam]) -> WorkspaceBundle:
        records = self.kernel.get_workspace_bundle(as_attention(args).configured(args.config))
        sizes = [records.get_size(index) for index in range(records.nr_workspace())]
        return WorkspaceBundle(None, [*sizes, *(layout.nbytes for layout in appended(args).values())])

    def prepare(self, args: Args[DecodeAttnParam], config: Hashable) -> Binder:
        return self.prepare_around(args, self.kernel, as_attention(args).configured(config))


@register_algorithm(DecodeAttn, device="cuda", priority=75)
class LatentDecodeAttn(_OnForwardKernel):
    """Appends, then attends over a latent or wide head or over `key_slots`, on Hopper."""

    name, kernel = "latent", LatentFusedAttn()


@register_algorithm(DecodeAttn, device="cuda", priority=70)
class LatentMmaDecodeAttn(_OnForwardKernel):
    """The same on sm_80 and later."""

    name, kernel = "latent_mma", LatentMmaFusedAttn()


@register_algorithm(DecodeAttn, device="cuda", priority=20)
class SimtDecodeAttn(_OnForwardKernel):
    """`key_slots` for any dtype, head size and strides, without tensor cores."""

    name, kernel = "simt", SimtFusedAttn()
    is_last_resort = True
