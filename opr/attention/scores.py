"""How attention turns q·k into weights: the settings and inputs that the attention operators share."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeVar

from ...handle.dtype import FLOATS, bool_, float32, int32
from ...handle.errors import ArgumentError
from ...handle.layout import Shape
from ..core.param import Param
from ..core.rules import Layouts, require, require_dtype, require_shape
from .functions import MAX_TABLES, Function, trace_mask, trace_score

T = TypeVar("T")

MAX_DRAFT_TOKENS = 64
FUNCTION_PARAMS = ("score_mod", "mask_mod")
"""The names of the params that hold traced functions."""
TABLES = tuple(f"table{index}" for index in range(MAX_TABLES))
"""The names of the inputs that carry `tables`, `"table0"` to `"table7"`, in the order of a Param's `table_names`."""


class Alignment(Enum):
    """Where the diagonal lies if queries and keys differ in number. `causal`, windows and ALiBi count from it.

    Attributes:
        BOTTOM_RIGHT: The last query lines up with the last key, as when a KV cache is continued.
        TOP_LEFT: The first query lines up with the first key, as in PyTorch's `is_causal`.
    """

    BOTTOM_RIGHT = 0
    TOP_LEFT = 1


class BiasType(Enum):
    """When a float `bias` is added to attention's scores. A boolean one is a mask, and always acts last.

    Attributes:
        PRE_SCALE_BIAS: `scale * (q @ k.T + bias)`, before the softcap.
        POST_SCALE_BIAS: `scale * (q @ k.T) + bias`, after the softcap.
    """

    PRE_SCALE_BIAS = 1
    POST_SCALE_BIAS = 2


def check_softcap(softcap: float) -> None:
    if softcap < 0:
        raise ArgumentError(f"softcap is {softcap}; it must be positive, or 0 for none")


@dataclass(frozen=True, kw_only=True)
class ScoreParam(Param):
    """The params that turn `q @ k.T` into logits and masks. `FusedAttnForward` and `AttnSoftmax` share them.

    Attributes:
        scale: Multiplies the scores. None is the operator's default.
        causal: Whether the keys after the diagonal are hidden.
        alignment: Where the diagonal lies.
        window_left: A query sees so many keys before the diagonal; -1 is unbounded.
        window_right: A query sees so many keys after the diagonal; -1 is unbounded. `causal` overrides it with 0.
        softcap: If positive, a scaled score x becomes `softcap * tanh(x / softcap)`, before ALiBi and a post-scale
            bias.
        bias_type: When a float bias is added.
        score_mod: Gives the logit, after the scale, softcap, ALiBi and bias. It is passed as a Python function
            `(score, b, h, i, j, ...)`, and stored traced.
        mask_mod: Says whether query `i` sees key `j`, if no other rule hides that. It is passed as a Python function
            `(b, h, i, j, ...)`, and stored traced.
    """

    holders = FUNCTION_PARAMS

    scale: float | None = None
    causal: bool = False
    alignment: Alignment = Alignment.BOTTOM_RIGHT
    window_left: int = -1
    window_right: int = -1
    softcap: float = 0.0
    bias_type: BiasType = BiasType.POST_SCALE_BIAS
    score_mod: Function | None = None
    mask_mod: Function | None = None

    def __post_init__(self) -> None:
        if self.score_mod is not None:
            object.__setattr__(self, "score_mod", trace_score(self.score_mod))
        if self.mask_mod is not None:
            object.__setattr__(self, "mask_mod", trace_mask(self.mask_mod))
        super().__post_init__()

    def check(self) -> None:
        self.require_range("window_left window_right", -1)
        check_softcap(self.softcap)
        if len(self.table_names) > MAX_TABLES:
            raise ArgumentError(f"the functions name {len(self.table_names)} tables; the limit is {MAX_TABLES} in all")

    @property
    def has_functions(self) -> bool:
        """Whether there is a `score_mod` or a `mask_mod`."""
        return self.score_mod is not None or self.mask_mod is not None

    @property
    def table_names(self) -> tuple[str, ...]:
        """The names of the tables that the functions read: those of `score_mod`, then any others of `mask_mod`."""
        scored, masked = self.score_mod.tables if self.score_mod else (), self.mask_mod.tables if self.mask_mod else ()
        return tuple(dict.fromkeys(scored + masked)) if scored and masked else scored or masked

    @property
    def keys_after(self) -> int:
        """The keys that a query sees after the diagonal: 0 with `causal`, else `window_right`."""
        return 0 if self.causal else self.window_right

    def level_key(self, queries: int, keys: int) -> int:
        """The key on the diagonal of the first query, in a sequence with these lengths. It may be negative."""
        return keys - queries if self.alignment is Alignment.BOTTOM_RIGHT else 0

    def window_start(self, queries: int, keys: int) -> int:
        """The first key that `window_left` shows to any query of a sequence with these lengths."""
        return max(self.level_key(queries, keys) - self.window_left, 0) if self.window_left >= 0 else 0


def tables_of(param: Any, function: Function, arguments: Mapping[str, T]) -> dict[str, T]:
    """The tables that `function`, one of the Param's, reads from an operator's `arguments`, by its names for them."""
    names = param.table_names
    return {name: arguments[TABLES[names.index(name)]] for name in function.tables}


def check_draft_alignment(param: ScoreParam, layouts: Layouts) -> None:
    if "draft_mask" in layouts:
        rule = "it covers the last keys, so it needs alignment=BOTTOM_RIGHT"
        require(param.alignment is Alignment.BOTTOM_RIGHT, layouts, "draft_mask", rule)
        require(param.window_right < 0, layouts, "draft_mask", "it takes no window_right")


def has_float_bias(layouts: Layouts) -> bool:
    """Whether `bias` is given and is added to the scores, unlike a boolean mask."""
    return "bias" in layouts and layouts["bias"].dtype != bool_


def check_score_inputs(layouts: Layouts, scores: Shape, windows_by_token: bool = False) -> None:
    """`scores` is [batch, heads, queries, keys]."""
    batch, heads, queries, _ = scores
    require_dtype(layouts, "bias", *FLOATS, bool_)
    if "bias" in layouts:
        rule = f"it must broadcast to {list(scores)} (batch, heads, queries, keys)"
        require(layouts["bias"].broadcasts_to(scores), layouts, "bias", rule)
    require_dtype(layouts, "alibi_slopes sinks", float32)
    require_shape(layouts, "alibi_slopes", "a slope a head", (heads,), (batch, heads))
    require_shape(layouts, "sinks", "a logit a head", (heads,))
    require_dtype(layouts, "key_windows", int32)
    if not windows_by_token:
        meaning = "each query's first key, and the one past its last"
        require_shape(layouts, "key_windows", meaning, (2, queries), (2, batch, queries))
    if mask := layouts.get("draft_mask"):
        require_dtype(layouts, "draft_mask", bool_)
        fits = mask.ndim == 3 and mask.shape[0] == batch and 1 <= mask.shape[1] == mask.shape[2] <= MAX_DRAFT_TOKENS
        require(fits, layouts, "draft_mask", f"it must be [{batch}, T, T], with T from 1 to {MAX_DRAFT_TOKENS}")
