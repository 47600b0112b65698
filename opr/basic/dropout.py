"""DropoutForward and DropoutBackward."""

from collections.abc import Mapping
from dataclasses import dataclass

from ...handle.dtype import FLOATS, DType
from ...handle.layout import TensorLayout
from ..core.operator import Deduced, Operator, register_operator
from ..core.param import INT32_MAX
from ..core.rules import Layouts, require, require_dtype, require_reserve
from .random_state import RandomOperator, SeededParam, check_rng_state


@dataclass(frozen=True)
class DropoutParam(SeededParam):
    drop_prob: float = 0.0
    seed: int = 0
    first_plane: int = 0
    """The last two axes are a plane, and planes are numbered from this. Each number has its own mask."""

    def check(self) -> None:
        self.require_probability("drop_prob")
        self.check_seed()
        self.require_range("first_plane", 0, 2**62)

    @property
    def has_dropout(self) -> bool:
        return self.drop_prob > 0


def _same_shape(layouts: Layouts, name: str) -> TensorLayout:
    source = layouts[name]
    require_dtype(layouts, name, *FLOATS)
    require(
        max(source.shape[-2:], default=1) <= INT32_MAX, layouts, name, f"its last two axes must be within {INT32_MAX}"
    )
    return TensorLayout(source.shape, source.dtype)


@register_operator
class DropoutForward(RandomOperator[DropoutParam]):
    """Zeroes each element with the probability `drop_prob`, and divides the rest by `1 - drop_prob`.

    No mask is stored. It is a function of a seed, an offset and the position, and is the same on every device.

    Inputs:

    - `src`: any shape; float32, float16 or bfloat16.
    - `rng_state` (optional, by keyword): int64 `[2]`, the seed and offset. Without it they are the param `seed` and a
      count of this operator's calls.

    Outputs:

    - `dst`: like `src`.
    - `reservespace`: uint8 `[16]`, the seed and offset for `DropoutBackward`. It is empty if `drop_prob` is 0.

    Parameters of `create_operator`:

    - `drop_prob=0.0`: at least 0, and below 1.
    - `seed=0`: from 0 to 2^64 - 1.
    - `first_plane=0`: the matrices in the last two axes are numbered from this, and each number has its own mask. With
      it, a chunk of a tensor gets the mask that it would have in the whole.

    Raises:
        ArgumentError: A param is out of range, or a shape is wrong.
        ArgumentTypeError: An argument is missing or unknown, or has the wrong dtype.
    """

    aliases = ("Dropout",)
    Param = DropoutParam
    inputs = ("src",)
    keyword_inputs = ("rng_state",)
    outputs = ("dst", "reservespace")
    reserves = ("reservespace",)
    state_output = "reservespace"

    @classmethod
    def deduce(cls, param: DropoutParam, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduced:
        check_rng_state(layouts)
        return {"dst": _same_shape(layouts, "src"), "reservespace": param.state_reserve}


@register_operator
class DropoutBackward(Operator[DropoutParam]):
    """The gradient of `DropoutForward`, whose params it shares: the same mask and factor, applied to `diff`.

    Inputs:

    - `diff`: the gradient of `dst`; float32, float16 or bfloat16.
    - `reservespace`: as the forward call wrote it. It may be left out if `drop_prob` is 0.

    Outputs:

    - `grad`: like `diff`.

    Raises:
        ArgumentError: `reservespace` is missing, or does not match `drop_prob`.
        ArgumentTypeError: An argument is missing or unknown, or has the wrong dtype.
    """

    Param = DropoutParam
    forward = DropoutForward
    inputs = ("diff", "reservespace")
    outputs = ("grad",)
    optional = reserves = ("reservespace",)

    @classmethod
    def deduce(cls, param: DropoutParam, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduced:
        require_reserve(layouts, "reservespace", param.state_reserve, "drop_prob")
        return {"grad": _same_shape(layouts, "diff")}
