"""What kernels cannot read in place, pages and an awkward `diff`, is copied for them."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any

from ....handle.workspace import WorkspaceBundle
from ....opr.attention.backward import FusedAttnBackward
from ....opr.attention.forward import FusedAttnForward, FusedAttnParam
from ....opr.attention.sequence_copy import PageScatter, SequenceGather, SequenceGatherParam
from ....opr.basic.elementwise import Fill, Relayout
from ....opr.basic.random_state import recorded_state
from ....opr.core.algorithm import Args, Availability, Binder, SubOperator, Unavailable
from ....opr.core.composed import ComposedAlgorithm, Recipe
from ..forward.problem import fits_tensor_cores
from ..shared.fields import slice_if_present
from ..shared.page_starts import record_starts

BY_HEAD = ("q", "k", "v", "out", "diff", "dq", "dk", "dv")


def _has_awkward_diff(args: Args[FusedAttnParam]) -> bool:
    """Such as the gradient of a sum, whose strides are all 0."""
    diff = args.layouts["diff"]
    return bool(diff.size) and not (diff.has_aligned_rows(16) and all(step > 0 for step in diff.strides))


def _needs_staging(args: Args[FusedAttnParam]) -> bool:
    return "page_table" in args.layouts or _has_awkward_diff(args)


class StagingAlgorithm(ComposedAlgorithm[FusedAttnParam]):
    """A subclass handles the problems that need no copy. The rest become copies around a call of the same algorithm."""

    @abstractmethod
    def takes_in_place(self, args: Args[FusedAttnParam]) -> Availability: ...

    @abstractmethod
    def bundle_in_place(self, args: Args[FusedAttnParam]) -> WorkspaceBundle: ...

    @abstractmethod
    def prepare_in_place(self, args: Args[FusedAttnParam], config: Any) -> Binder: ...

    def takes_heads(self, args: Args[FusedAttnParam], names: Sequence[str]) -> Availability:
        return fits_tensor_cores(args, names)

    def configs_in_place(self, args: Args[FusedAttnParam]) -> Sequence[Hashable]:
        return (None,)

    def configs(self, args: Args[FusedAttnParam]) -> Sequence[Hashable]:
        return (None,) if _needs_staging(args) else self.configs_in_place(args)

    def is_available(self, args: Args[FusedAttnParam]) -> Availability:
        if not args.layouts["q"].shape[-2]:
            return Unavailable("q has no heads")
        if _needs_staging(args):
            return self.takes_heads(args, ())
        return self.takes_heads(args, [name for name in BY_HEAD if name in args.layouts]) and self.takes_in_place(args)

    def get_subopr_list(self, args: Args[FusedAttnParam]) -> list[SubOperator] | Unavailable:
        return super().get_subopr_list(args) if _needs_staging(args) else []

    def get_workspace_bundle(self, args: Args[FusedAttnParam]) -> WorkspaceBundle:
        return super().get_workspace_bundle(args) if _needs_staging(args) else self.bundle_in_place(args)

    def prepare(self, args: Args[FusedAttnParam], config: Any) -> Binder:
        return super().prepare(args, config) if _needs_staging(args) else self.prepare_in_place(args, config)

    def compose(self, args: Args[FusedAttnParam], recipe: Recipe) -> None:
        given, dtype = recipe.arguments, args.layouts["q"].dtype
        staged: dict[str, Any] = dict(given)
        if _has_awkward_diff(args):
            staged["diff"] = recipe.scratch(given["diff"].shape, dtype)
            recipe.call("copy", Relayout, src=given["diff"], dst=staged["diff"])
        if "page_table" not in given:
            return recipe.call("attention", FusedAttnBackward, args.param, self.name, **staged)

        keys = args.problem.keys
        starts = record_starts(recipe, args.param, args.problem, given)
        paging = {"seqlens": given["seqlens_k"], "page_table": staged.pop("page_table"), "starts": starts}
        gradients = [name for name in ("dk", "dv") if name in given]
        for name in ("k", "v", *gradients):
            staged[name] = recipe.scratch((keys.batch, keys.bound, *given[name].shape[2:]), dtype)
        for name in ("k", "v"):
            recipe.call(
                "gather", SequenceGather, SequenceGatherParam(keys.bound), src=given[name], **paging, dst=staged[name]
            )
        # Over pages, a bias may cover more keys than any sequence has.
        staged |= {name: slice_if_present(given.get(name), 4, 3, slice(keys.bound)) for name in ("bias", "dbias")}
        if given["k"].dtype.is_quantized:
            # The copy rounded the keys, and the weights sum to 1 only under the lse of the very same ones.
            staged |= {name: recipe.scratch(given[name].shape, given[name].dtype) for name in ("out", "lse")}
            names = (*FusedAttnForward.inputs, *FusedAttnForward.keyword_inputs, *FusedAttnForward.outputs)
            again = {name: staged.get(name) for name in names} | {
                "rng_state": recorded_state(given.get("reservespace"))
            }
            recipe.call("forward", FusedAttnForward, args.param, **again)
        if "dbias" in given:
            recipe.call("clear", Fill, dst=given["dbias"])
        recipe.call("attention", FusedAttnBackward, args.param, self.name, **staged)
        for name in gradients:
            recipe.call("scatter", PageScatter, src=staged[name], **paging, dst=given[name])
