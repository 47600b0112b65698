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
    """Zeroes each element with the probability `drop_prob`, and divides the rest by 1 - drop_prob."""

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
    """Applies the forward pass's mask to `diff`."""

    Param = DropoutParam
    forward = DropoutForward
    inputs = ("diff", "reservespace")
    outputs = ("grad",)
    optional = reserves = ("reservespace",)

    @classmethod
    def deduce(cls, param: DropoutParam, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduced:
        require_reserve(layouts, "reservespace", param.state_reserve, "drop_prob")
        return {"grad": _same_shape(layouts, "diff")}
