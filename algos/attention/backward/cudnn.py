from dataclasses import replace
from typing import Any, cast

from ....handle.attribute import Attribute
from ....handle.base import Handle
from ....handle.workspace import WorkspaceBundle
from ....opr.attention.backward import FusedAttnBackward
from ....opr.attention.forward import FusedAttnParam
from ....opr.core.algorithm import Args, Availability, Binder, Unavailable, register_algorithm
from ...toolkit.cudnn_library import BuiltGraph, builds_attention_backward, has_cudnn
from ..forward.cudnn_graph import GRAPH_TAKES, attention_graph, fits_graph, has_deterministic_backward
from ..forward.cudnn_preference import prefers_cudnn
from ..forward.tiles import is_banded
from .staging import StagingAlgorithm

# float32 sums of every gradient, for every query head, stay within this. Scores soon exceed it.
_WORKSPACE_A_BYTE, _FIXED_WORKSPACE = 4, 16 << 20


@register_algorithm(FusedAttnBackward, device="cuda", priority=30)
class CudnnFusedAttnBackward(StagingAlgorithm):
    """cuDNN's graph attention, for the problems that it gets right on any values. It adds to dq atomically, unless
    it `has_deterministic_backward`."""

    name = "cudnn"
    takes = replace(GRAPH_TAKES, dtypes=(...,))  # quantised pages are copied for it
    attribute = Attribute.ACCURACY_DEPEND_ON_BATCH | Attribute.SLOW_TO_PLAN
    steps_aside = True

    def is_supported(self, handle: Handle) -> Availability:
        return has_cudnn(handle)

    def goes_before(self, args: Args[FusedAttnParam]) -> str | None:
        return "mma" if prefers_cudnn(args) and has_deterministic_backward(args.handle) else None

    def get_attribute(self, args: Args[FusedAttnParam]) -> Attribute:
        return self.attribute | Attribute.REPRODUCIBLE if has_deterministic_backward(args.handle) else self.attribute

    def takes_in_place(self, args: Args[FusedAttnParam]) -> Availability:
        if not (fits := fits_graph(args)):
            return fits
        param, shape = args.param, args.problem
        *_, queries, keys = shape.scores
        if not args.layouts.keys() >= {"dq", "dk", "dv"}:
            return Unavailable("it computes dq, dk and dv together, and one is unwanted")
        if shape.queries.is_ragged or shape.keys.is_ragged:
            return Unavailable("it takes no lengths: cuDNN lets NaN in padding reach the gradients")
        # Its planning crashes the process in 9.26 for one head of one sequence. Others get NaN for very low logits.
        if queries == 1:
            return Unavailable("with a single query, cuDNN can crash or give NaN")
        if queries > keys and is_banded(param):
            return Unavailable("with more queries than keys, the mask may leave a query no key")
        # It masks no padding after a multiple of 64 keys, though its tiles have 128. A causal mask hides that.
        if keys % 128 == 64 and param.keys_after != 0:
            return Unavailable(f"with {keys} keys, an odd multiple of 64, cuDNN gives NaN for very low logits")
        if not (builds := builds_attention_backward()):
            return builds
        if isinstance(graph := attention_graph(args), Unavailable):
            return graph
        linear = _FIXED_WORKSPACE + _WORKSPACE_A_BYTE * sum(layout.nbytes for layout in args.layouts.values())
        if has_deterministic_backward(args.handle) and graph.workspace_bytes > linear:
            return Unavailable(f"its deterministic plan needs {graph.workspace_bytes} bytes, as if to store the scores")
        return True

    def bundle_in_place(self, args: Args[FusedAttnParam]) -> WorkspaceBundle:
        return WorkspaceBundle(None, [cast(BuiltGraph, attention_graph(args)).workspace_bytes])

    def prepare_in_place(self, args: Args[FusedAttnParam], config: Any) -> Binder:
        graph = cast(BuiltGraph, attention_graph(args))
        return lambda tensors, bundle: graph.bind({name: x.ptr for name, x in tensors.items()}, bundle.get(0))
