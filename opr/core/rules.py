"""Rules on arguments' layouts, worded alike for every operator."""

from collections.abc import Mapping

from ...handle.dtype import DType
from ...handle.errors import ArgumentError, ArgumentTypeError
from ...handle.layout import Shape, TensorLayout
from ...handle.tensor import Tensor

Layouts = Mapping[str, TensorLayout]
"""The layouts of the arguments that are present, by name."""


def require(holds: object, layouts: Layouts, name: str, rule: str) -> None:
    if not holds:
        raise ArgumentError(f"{name} is {layouts.get(name, 'absent')}; {rule}")


def require_dtype(layouts: Layouts, names: str, *allowed: DType) -> None:
    """Each of the space-separated `names`, if present, has one of the dtypes."""
    for name in names.split():
        if name in layouts and layouts[name].dtype not in allowed:
            choices = " or ".join(map(str, dict.fromkeys(allowed)))
            raise ArgumentTypeError(f"{name} is {layouts[name]}; its dtype must be {choices}")


def require_kind(name: str, given: TensorLayout | DType | None, *kinds: str, why: str = "") -> None:
    """The argument, if present, has a dtype of one of these names, with any scale."""
    dtype = given.dtype if isinstance(given, TensorLayout) else given
    if dtype and dtype.name not in kinds:
        hint = ". Give it a scale with Quantized8Asymm" if dtype.name == "uint8" and "quint8" in kinds else ""
        raise ArgumentTypeError(f"{name} is {given}; its dtype must be {' or '.join(kinds)}{why and ', '}{why}{hint}")


def refuse_zero_points(operator: str, given: Mapping[str, TensorLayout | DType | None]) -> None:
    for name, value in given.items():
        dtype = value.dtype if isinstance(value, TensorLayout) else value
        if dtype and (dtype.zero_point or dtype.name == "quint8"):
            raise ArgumentTypeError(f"{name} is {value}; {operator} takes no dtype with a zero point")


def require_shape(layouts: Layouts, name: str, meaning: str, *allowed: Shape) -> None:
    """The argument, if present, has one of the shapes."""
    if name in layouts and layouts[name].shape not in allowed:
        choices = " or ".join(str(list(shape)) for shape in dict.fromkeys(allowed))
        require(False, layouts, name, f"its shape must be {choices} ({meaning})")


def layouts_of(tensors: Mapping[str, Tensor]) -> Layouts:
    """Return each tensor's layout, under the same name."""
    return {name: tensor.layout for name, tensor in tensors.items()}


def require_like(layouts: Layouts, name: str, expected: TensorLayout, meaning: str) -> None:
    """The argument, if present, has that dtype and shape."""
    require_dtype(layouts, name, expected.dtype)
    require_shape(layouts, name, meaning, expected.shape)


def require_reserve(layouts: Layouts, name: str, expected: TensorLayout, cause: str) -> None:
    """A backward pass gets the reserve space of its forward pass. `cause` names what sets its size."""
    given = layouts.get(name, TensorLayout((0,), expected.dtype))
    fits = given.size == expected.size == 0 or (given.shape, given.dtype) == (expected.shape, expected.dtype)
    require(fits, layouts, name, f"it must be {expected}, as written by a forward pass with the same {cause}")
    require(given.has_aligned_rows(16), layouts, name, "a reserve space must be contiguous and aligned to 16 bytes")
