"""Constant weights, put once into the form that one algorithm reads."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from ..handle.base import Handle
from ..handle.dtype import uint8
from ..handle.errors import ArgumentError, ArgumentTypeError
from ..handle.layout import MAX_ALIGNMENT, TensorLayout, place_in_order, round_up
from ..handle.tensor import Tensor
from .core.param import Param
from .core.policy import ExecutionPolicy
from .core.rules import Layouts

if TYPE_CHECKING:
    from .core.algorithm import Tensors
    from .core.operator import Operator

PREPROCESSED = "preprocessed_filter"
"""The name of the argument that takes a `PreprocessedFilter`, and of its bytes among a binder's tensors."""


@dataclass(frozen=True, eq=False)
class PreprocessedFilter:
    """Constant weights in the form that one algorithm reads, made by `Plan.preprocess`. It owns its memory.

    Pass it as `preprocessed_filter`, in place of the arguments in `layouts`. That pins its algorithm.

    Attributes:
        policy: The algorithm that can read it, and those of its sub-operators.
        param: The Param that it was made for. A call with another raises `ArgumentError`.
        layouts: The arguments that it replaces, by name.
    """

    policy: ExecutionPolicy
    param: Param
    layouts: Layouts
    _data: Tensor = field(repr=False)
    _identity: object = field(default_factory=object, repr=False)

    @property
    def algorithm(self) -> str:
        """The name of the algorithm that can read it."""
        return str(self.policy.algo)

    @property
    def size_in_bytes(self) -> int:
        """The memory that it holds."""
        return self._data.layout.nbytes


Preprocessed = PreprocessedFilter
"""Its name in the core, which knows no convolution."""


class Pin(NamedTuple):
    """What a preprocessed filter fixes about a problem."""

    policy: ExecutionPolicy
    constants: frozenset[str]


def as_preprocessed(value: object) -> PreprocessedFilter:
    if not isinstance(value, PreprocessedFilter):
        raise ArgumentTypeError(f"{PREPROCESSED} is {type(value).__name__}; it must come from plan.preprocess")
    return value


def unfold_preprocessed(param: Param, given: dict[str, object]) -> Pin | None:
    """Replace a PreprocessedFilter in `given` by its bytes, and by tensors without memory for what it stands for."""
    if given.get(PREPROCESSED) is None:
        return None
    ready = as_preprocessed(given[PREPROCESSED])
    if ready.param != param:
        made, now = (each.changed_fields() or "the default Param" for each in (ready.param, param))
        raise ArgumentError(f"{PREPROCESSED} was made for {made}, not for {now}")
    for name, layout in ready.layouts.items():
        if given.get(name) is not None:
            raise ArgumentTypeError(f"{name} is given twice, by itself and in {PREPROCESSED}")
        given[name] = Tensor(0, layout, ready._data.device)
    given[PREPROCESSED] = ready._data
    return Pin(ready.policy, frozenset(ready.layouts))


def narrow(pinned: ExecutionPolicy, wish: ExecutionPolicy) -> ExecutionPolicy | None:
    """`pinned` with the configs that `wish` adds, or None if they name different algorithms."""
    if wish.algo is None:
        return pinned
    wishes = wish.sub_policy or [ExecutionPolicy()] * len(pinned.sub_policy)
    parts = list(map(narrow, pinned.sub_policy, wishes))
    if wish.algo != pinned.algo or len(wishes) != len(pinned.sub_policy) or None in parts:
        return None
    return ExecutionPolicy(pinned.algo, parts, wish.config)


def without_configs(policy: ExecutionPolicy) -> ExecutionPolicy:
    return ExecutionPolicy(policy.algo, map(without_configs, policy.sub_policy))


def dense(layout: TensorLayout) -> TensorLayout:
    return TensorLayout(layout.shape, layout.dtype)


def _offsets(layouts: Layouts) -> tuple[dict[str, int], int]:
    return place_in_order({name: dense(layouts[name]) for name in sorted(layouts)})


def run_unconstrained(operator: "Operator[Any]", tensors: "Tensors", stream: object) -> None:
    """The handle's limit and attributes are about a plan's calls, not about the copies that prepare for them."""
    if operator.execution_policy.algo is None:
        operator.execution_policy = operator.get_all_algorithms_info(**tensors)[0].policy
    operator(**tensors, stream=stream)


def store_together(handle: Handle, tensors: "Tensors", stream: object) -> Tensor:
    """Copy tensors into one new uint8 tensor, each contiguous and aligned, on `stream`. `view_stored` finds them."""
    layouts = {name: tensor.layout for name, tensor in tensors.items()}
    data = handle.allocate(TensorLayout((round_up(_offsets(layouts)[1], MAX_ALIGNMENT),), uint8), stream, ())
    for name, copy in view_stored(data, layouts).items():
        run_unconstrained(handle.create_operator("Relayout"), {"src": tensors[name], "dst": copy}, stream)
    return data


def view_stored(data: Tensor, layouts: Mapping[str, TensorLayout]) -> dict[str, Tensor]:
    """Return views of the tensors in a result of `store_together`, given all their names, shapes and dtypes."""
    return {name: data.view(dense(layouts[name]), offset) for name, offset in _offsets(layouts)[0].items()}
