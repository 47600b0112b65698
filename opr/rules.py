"""Rules on arguments' layouts, worded alike for every operator."""

from collections.abc import Mapping

from ..handle.dtype import DType
from ..handle.errors import ArgumentError, ArgumentTypeError
from ..handle.layout import Shape, TensorLayout
from ..handle.tensor import Tensor

Layouts = Mapping[str, TensorLayout]
"""The arguments that are present, by name."""


def require(holds: object, layouts: Layouts, name: str, rule: str) -> None:
    if not holds:
        raise ArgumentError(f"{name} is {layouts.get(name, 'absent')}; {rule}")


def require_dtype(layouts: Layouts, names: str, *allowed: DType) -> None:
    """Each of the space-separated `names`, if present, has one of the dtypes."""
    for name in names.split():
        if name in layouts and layouts[name].dtype not in allowed:
            choices = " or ".join(map(str, dict.fromkeys(allowed)))
            raise ArgumentTypeError(f"{name} is {layouts[name]}; its dtype must be {choices}")


def require_shape(layouts: Layouts, name: str, meaning: str, *allowed: Shape) -> None:
    """The argument, if present, has one of the shapes."""
    if name in layouts:
        choices = " or ".join(str(list(shape)) for shape in dict.fromkeys(allowed))
        require(layouts[name].shape in allowed, layouts, name, f"its shape must be {choices} ({meaning})")


def layouts_of(tensors: Mapping[str, Tensor]) -> Layouts:
    return {name: tensor.layout for name, tensor in tensors.items()}
