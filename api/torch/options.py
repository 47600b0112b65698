"""The settings of attention's ops, and the sites from which they call the dispatcher."""

from functools import cache
from typing import Any, NamedTuple

from ..functional.arrays import allocate_torch, allocate_torch_workspace
from ..functional.calls import shared_state
from ..handle.attribute import Attribute
from ..opr.attention.backward import FusedAttnBackward
from ..opr.attention.forward import FusedAttnForward
from ..opr.core.call import Site
from ..opr.core.selection import UNPINNED


class Options(NamedTuple):
    """The op's settings. All but the last are fields of the Param."""

    scale: float | None = None
    causal: bool = False
    alignment: str = "BOTTOM_RIGHT"
    window_left: int = -1
    window_right: int = -1
    softcap: float = 0.0
    dropout_prob: float = 0.0
    max_seqlen_q: int | None = None
    max_seqlen_k: int | None = None
    deterministic: bool = False


@cache
def attention_site(
    is_backward: bool, is_deterministic: bool, turned: tuple[str, ...], is_batch_invariant: bool = False
) -> Site:
    operator: Any = FusedAttnBackward if is_backward else FusedAttnForward
    fields = (*Options._fields[:-1], *["need_dbias"] * is_backward)
    needs = Attribute.REPRODUCIBLE if is_deterministic else Attribute.DEFAULT
    axes = tuple((name, (0, 2, 1, 3)) for name in turned)
    excludes = Attribute.ACCURACY_DEPEND_ON_BATCH if is_batch_invariant else Attribute.DEFAULT
    return Site(
        operator, fields, allocate_torch, needs, axes, shared_state, UNPINNED, excludes, allocate_torch_workspace
    )
