"""One call, from its arguments to its launch, in full: the checks, the choice and the binding."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, reduce
from operator import or_
from typing import TYPE_CHECKING, Any, cast

from ...handle.attribute import Attribute
from ...handle.base import Handle, Launch
from ...handle.dtype import DType, uint8
from ...handle.layout import MAX_ALIGNMENT, Shape, TensorLayout
from ...handle.tensor import Tensor
from ...handle.workspace import as_workspace
from ..preprocess import PREPROCESSED, as_preprocessed, unfold_preprocessed
from .algorithm import Tensors
from .param import number_fields
from .plan import bind_checked
from .policy import ExecutionPolicy, constraints_for
from .selection import UNPINNED, Choice, step_aside
from .slow_paths import warn_if_slow
from .tuning.lookup import select

if TYPE_CHECKING:
    from .operator import Operator

Extent = tuple[Shape, Shape, tuple[Any, ...]]
"""An array's shape and strides, and its dtype's numbers."""
Allocate = Callable[[Extent, object, tuple[object, ...]], tuple[Any, int]]
"""Given also a call's stream and arguments, a new array and its address."""
Allocator = Callable[[Handle, DType], Allocate]
Makers = tuple[tuple[str, Allocate, Extent], ...]
"""For each array that a call allocates, by name."""
WHOLE_PARAM = ""
"""The name of a setting that is the Param itself."""


@dataclass(frozen=True, eq=False)
class Site:
    """What the calls from one place have in common."""

    operator: "type[Operator[Any]]"
    fields: tuple[str, ...]
    """Those of the Param that a call's settings give, in order."""
    allocator: Allocator | None = None
    """For the outputs and the workspace that a call leaves out. An output may then also be a dtype or a layout."""
    needs: Attribute = Attribute.DEFAULT
    axes: tuple[tuple[str, Shape], ...] = ()
    """For arguments whose axes the caller has in another order, the permutation. It is its own inverse."""
    state: Callable[[Handle, "type[Operator[Any]]", Any], Tensors] | None = None
    """From the Param, the tensors that a launch gets beside its arguments."""
    policy: ExecutionPolicy = UNPINNED
    excludes: Attribute = Attribute.DEFAULT
    """What an algorithm must lack, as it must have `needs`."""
    workspace_allocator: Allocator | None = None
    """In place of `allocator`."""
    relabel: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None
    """Gives arguments the dtypes that their forms imply, so that a caller need not do so on every call."""

    @cached_property
    def numbers(self) -> tuple[bool, ...]:
        """For each field, whether it is a size or a scale."""
        return tuple(name in number_fields(self.operator.Param) for name in self.fields)

    @cached_property
    def holders(self) -> tuple[int, ...]:
        """The places of the fields whose values hold such numbers."""
        return tuple(index for index, name in enumerate(self.fields) if name in self.operator.Param.holders)


@lru_cache(maxsize=1024)
def site_of(*properties: Any, types: tuple[type, ...] = ()) -> Site:
    """Equal sites are one object. Unchecked settings need their `types`, as True equals 1 and is no valid size."""
    return Site(*properties)


def layouts_in(dtype: DType) -> Callable[[Extent], TensorLayout]:
    return lru_cache(maxsize=64)(lambda extent: TensorLayout(extent[0], dtype.with_numbers(extent[2]), extent[1]))


def allocate_tensors(handle: Handle, dtype: DType) -> Allocate:
    layout_of = layouts_in(dtype)
    return lambda extent, stream, arguments: (x := handle.allocate(layout_of(extent), stream, arguments), x.ptr)


def view_arguments(site: Site, handle: Handle, given: Mapping[str, object], stream: object) -> dict[str, Any]:
    """The arrays as Tensors. What stands for an array is left as it is."""
    target, given = handle.launch_stream(stream, given.values()), site.relabel(given) if site.relabel else given
    outputs = site.operator.all_outputs() if site.allocator else ()

    def view(name: str, value: object) -> object:
        if value is None or (name in outputs and isinstance(value, DType | TensorLayout)):
            return value
        if name == PREPROCESSED:
            return as_preprocessed(value)
        return as_workspace(value, 0) if name == "workspace" else handle.view(name, value, target)

    return {name: view(name, value) for name, value in given.items()}


class Call:
    """`viewed` is from `view_arguments`. Its numbers, and those of the settings, may be symbols."""

    def __init__(
        self, site: Site, handle: Handle, settings: tuple[Any, ...], viewed: Mapping[str, Any], stream: object
    ) -> None:
        self._site, self._handle, self._stream, self._axes = site, handle, stream, dict(site.axes)
        operator, given = site.operator, dict(viewed)
        fields = dict(zip(site.fields, settings, strict=True))
        self._param = fields[WHOLE_PARAM] if WHOLE_PARAM in fields else operator.Param(**fields)
        self.workspace, self._pin = given.pop("workspace", None), unfold_preprocessed(self._param, given)
        arrays = {name: x for name, x in given.items() if isinstance(x, Tensor)}
        self.tensors = {name: x.permute(*self._axes[name]) if name in self._axes else x for name, x in arrays.items()}
        self.tensors = {name: x for name, x in self.tensors.items() if name not in operator.reserves or x.layout.size}
        described = {name: given[name] for name in operator.all_outputs() if name in given and name not in arrays}
        self.choice = self._choose(described if site.allocator else dict.fromkeys(operator.outputs))
        self.missing = {name: x for name, x in self.choice.args.layouts.items() if name not in self.tensors}
        """What the call allocates."""
        if site.allocator and self.workspace is None and self.choice.workspace_in_bytes:
            self.missing["workspace"] = TensorLayout((self.choice.workspace_in_bytes,), uint8)

    def _choose(self, outputs: Mapping[str, TensorLayout | DType | None]) -> Choice:
        site, handle = self._site, self._handle
        layouts = {**outputs, **{name: tensor.layout for name, tensor in self.tensors.items()}}
        args, limits = site.operator.make_args(handle, self._param, layouts, self._pin), constraints_for(handle)
        limits = limits._replace(positive=limits.positive | site.needs, negative=limits.negative | site.excludes)
        choice = select(args, site.policy, limits, lambda: self.tensors, self._stream).choice
        warn_if_slow(choice, site.policy, limits)
        has_fixed_room = self.workspace or not site.allocator
        return step_aside(choice, site.policy, limits, self.workspace) if has_fixed_room else choice

    def makers(self) -> Makers:
        def maker(name: str, layout: TensorLayout) -> tuple[str, Allocate, Extent]:
            layout, dtype = layout.permute(*self._axes[name]) if name in self._axes else layout, layout.dtype
            unscaled = dtype if dtype.scale is None else dtype.with_numbers((1.0, 0))
            allocator = (name == "workspace" and self._site.workspace_allocator) or self._site.allocator
            allocate = cast(Allocator, allocator)(self._handle, unscaled)
            return name, allocate, (layout.shape, layout.strides, dtype.numbers)

        return tuple(maker(name, layout) for name, layout in self.missing.items())

    def bind(self, addresses: tuple[int, ...]) -> Launch:
        """Given those of what the makers made. Afterwards `tensors` has all that the launch uses, and owns nothing."""
        site, device = self._site, self._handle.device
        is_aligned = not reduce(or_, addresses, 0) % MAX_ALIGNMENT  # torch's memory on the CPU is not
        place = Tensor if is_aligned else Tensor.from_pointer
        made = {name: place(at, self.missing[name], device) for name, at in zip(self.missing, addresses, strict=True)}
        self.tensors = {name: replace(x, owner=None, home_stream=None) for name, x in self.tensors.items()} | made
        workspace = self.tensors.pop("workspace", self.workspace and replace(self.workspace, owner=None))
        if not is_aligned:
            self.choice = self._choose(dict.fromkeys(site.operator.outputs))
        self.tensors |= site.state(self._handle, site.operator, self._param) if site.state else {}
        return bind_checked(self.choice, self.tensors, workspace, fresh=made)
