"""For the algorithms that copy pages: the keys that they must leave alone, because their pages may have been freed."""

from ....handle.dtype import int32
from ....handle.tensor import Tensor
from ....opr.attention.forward import AttnShape
from ....opr.attention.scores import Alignment, ScoreParam
from ....opr.attention.sequences import Storage
from ....opr.attention.window_starts import WindowStarts, WindowStartsParam
from ....opr.core.algorithm import Tensors
from ....opr.core.composed import Recipe


def record_starts(recipe: Recipe, param: ScoreParam, shape: AttnShape, tensors: Tensors) -> Tensor | None:
    """`starts` for SequenceGather and PageScatter, or None if all keys are in use."""
    window = param.window_left if param.alignment is Alignment.BOTTOM_RIGHT else -1
    if shape.keys.storage is not Storage.PAGED or not (window >= 0 or shape.queries.is_ragged):
        return None
    starts = recipe.scratch((shape.batch,), int32)
    lengths = {name: tensors.get(name) for name in WindowStarts.inputs}
    reach = WindowStartsParam(window_left=window, queries=shape.queries.bound)
    recipe.call("starts", WindowStarts, reach, **lengths, starts=starts)
    return starts
