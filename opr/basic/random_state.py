"""The seed and offset that a call draws its dropout masks from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from ...handle.base import COUNTER, Launch
from ...handle.dtype import DType, int64, uint8
from ...handle.errors import ArgumentError
from ...handle.layout import TensorLayout
from ...handle.tensor import Tensor
from ..core.algorithm import Args, Tensors, in_sequence
from ..core.operator import Deduced, Operator, register_operator
from ..core.param import Param
from ..core.policy import Constraints
from ..core.rules import Layouts, require_dtype, require_shape
from ..core.selection import UNPINNED, BindAll, choose
from .elementwise import Relayout

RNG_STATE = TensorLayout((2,), int64)
"""The layout of an `rng_state`: int64 `[2]`, the seed and the offset of dropout."""


class SeededParam(Param):
    """The Param of an operator that may drop elements."""

    seed: int

    @property
    def has_dropout(self) -> bool:
        raise NotImplementedError

    def check_seed(self) -> None:
        self.require_range("seed", 0, 2**64 - 1)

    @property
    def state_reserve(self) -> TensorLayout:
        """The reserve space that records a call's seed and offset."""
        return TensorLayout((RNG_STATE.nbytes if self.has_dropout else 0,), uint8)


Seeded = TypeVar("Seeded", bound=SeededParam)


def check_rng_state(layouts: Layouts) -> None:
    require_dtype(layouts, "rng_state", int64)
    require_shape(layouts, "rng_state", "seed and offset", RNG_STATE.shape)


def recorded_state(reserve: Tensor | None) -> Tensor | None:
    """A view of the seed and offset in a dropout reserve space, or None without one. Both passes read them there."""
    return reserve and reserve.view(RNG_STATE)


@dataclass(frozen=True)
class NextRngStateParam(Param):
    seed: int = 0

    def check(self) -> None:
        self.require_range("seed", 0, 2**64 - 1)


@register_operator
class NextRngState(Operator[NextRngStateParam]):
    """Makes the random state for one call with dropout, and advances a counter on the device.

    Inputs:

    - `counter`: an int64 scalar, to which it adds 1 in place.

    Outputs:

    - `rng_state`: int64 `[2]`: the seed, and the counter's value before the call.

    Parameters of `create_operator`:

    - `seed=0`: from 0 to 2^64 - 1.

    Raises:
        ArgumentError: `counter` is no scalar, or `seed` is out of range.
        ArgumentTypeError: `counter` is not int64.
    """

    Param = NextRngStateParam
    inputs = ("counter",)
    outputs = ("rng_state",)

    @classmethod
    def deduce(cls, param: NextRngStateParam, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduced:
        require_dtype(layouts, "counter", int64)
        require_shape(layouts, "counter", "a scalar", COUNTER.shape)
        return {"rng_state": RNG_STATE}

    @classmethod
    def updated_inputs(cls, layouts: Layouts) -> tuple[str, ...]:
        return ("counter",)


class RandomOperator(Operator[Seeded]):
    """Before any algorithm runs, the reserve space `state_output` gets the input `rng_state`, or else the seed and the
    next value of this instance's counter. The counter is on the device, so that a replayed graph advances it."""

    def _adopt(self, param: Seeded) -> None:
        # It never restarts, so that an operator whose seed goes back and forth repeats no mask.
        if param.has_dropout and not self._own_tensors and self.handle.can_launch:
            self._own_tensors["rng_counter"] = self.handle._new_counter()

    @classmethod
    def with_prologue(cls, args: Args[Seeded], bind: BindAll) -> BindAll:
        if not args.param.has_dropout:
            return bind
        state = TensorLayout(RNG_STATE.shape, int64, alignment=args.layouts[cls.state_output].alignment)
        record: Args[Any]
        if given := args.layouts.get("rng_state"):
            record = Relayout.make_args(args.handle, Param(), {"src": given, "dst": state})
        else:
            layouts = {"counter": COUNTER, "rng_state": state}
            record = NextRngState.make_args(args.handle, NextRngStateParam(args.param.seed), layouts)
        bind_record = choose(record, UNPINNED, Constraints(limit=0)).bind

        def bind_both(tensors: Tensors, workspace: Tensor | None) -> Launch:
            target, source = (
                tensors[cls.state_output].view(RNG_STATE),
                tensors.get("rng_state" if given else "rng_counter"),
            )
            if source is None:
                raise ArgumentError(f"rng_state is absent; as a part of another algorithm, {cls.name} needs it")
            if source.ptr == target.ptr:  # a part that shares its parent's record
                return bind(tensors, workspace)
            views = dict(zip(record.layouts, (source, target), strict=True))
            return in_sequence(bind_record(views, None), bind(tensors, workspace))

        return bind_both
