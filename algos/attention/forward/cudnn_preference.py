"""The attention problems on which the heuristic prefers cuDNN to `mma`."""

from ....handle.symbols import minimum
from ....opr.attention.forward import FusedAttnParam
from ....opr.attention.scores import Alignment
from ....opr.core.algorithm import Args
from ...toolkit.plan_cost import has_unreached_tensor_cores, repays_plan
from .cudnn_graph import fits_graph
from .problem import fits_tensor_cores

# With fewer queries or keys, memory bounds either algorithm.
_FEWEST_TOKENS = 256


def _seen_scores(param: FusedAttnParam, queries: int, keys: int) -> int:
    """About so many, in one head."""
    seen = queries * keys
    if param.keys_after >= 0:
        side = minimum(queries, keys)
        under_diagonal = side * (queries if param.alignment is Alignment.TOP_LEFT else keys) - side * side // 2
        seen = minimum(seen, under_diagonal + side * param.keys_after)
        if param.window_left >= 0:
            seen = minimum(seen, queries * (param.window_left + 1 + param.keys_after))
    return seen


def prefers_cudnn(args: Args[FusedAttnParam]) -> bool:
    """For either pass. Lengths on the device hide the amount of work, and such batches seldom repeat a shape."""
    shape = args.problem
    if not has_unreached_tensor_cores(args.handle) or shape.queries.is_ragged or shape.keys.is_ragged:
        return False
    batch, heads, queries, keys = shape.scores
    flops = 2 * batch * heads * _seen_scores(args.param, queries, keys) * (shape.head_size + shape.value_size)
    if not repays_plan(args, flops * 5 // 2 if args.operator.forward else flops):  # five products, or two
        return False
    return bool(minimum(queries, keys) >= _FEWEST_TOKENS and fits_tensor_cores(args, "qkv") and fits_graph(args))
