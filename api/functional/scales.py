"""Quantised arrays and their scales: a number goes into the dtype, and an array is an input of its own."""

from numbers import Real
from typing import Any

from ..handle.device import Device
from ..handle.dtype import QuantizedF8, QuantizedS8
from ..handle.errors import ArgumentTypeError
from ..handle.interop import as_tensor, is_torch_tensor
from ..handle.layout import MAX_ALIGNMENT, TensorLayout
from ..handle.tensor import Tensor

_KEPT = 2048
_FLOAT8 = ("float8_e4m3fn", "uint8")
"""CuPy's float8 is held as uint8."""

_scaled: dict[tuple[Any, ...], tuple[TensorLayout, Device]] = {}
_storage_names: dict[object, str] = {}


def _storage(array: Any) -> str:
    """Empty for a Tensor's dtype that has a scale already."""
    dtype = getattr(array, "dtype", None)
    if (name := _storage_names.get(dtype)) is None:
        if getattr(dtype, "scale", None) is not None:
            return ""
        name = _storage_names[dtype] = str(dtype).removeprefix("torch.")
    return name


def _label(array: Any, scale: float) -> Tensor:
    is_float8 = any(name in str(getattr(array, "dtype", "")) for name in ("float8", "uint8"))
    return as_tensor(array, QuantizedF8(scale) if is_float8 else QuantizedS8(scale))


def with_scale(array: Any, scale: float | None) -> Any:
    """An int8 or float8 array as a Tensor with that scale, for one call."""
    if array is None or scale is None:
        return array
    if type(scale) is not float or not is_torch_tensor(array):
        return _label(array, scale)
    # Every layer comes here in every step, and a new layout would cost as much as the rest of its call.
    try:
        at = array.data_ptr()
        key = array.shape, array.stride(), array.dtype, array.device, array.is_neg(), at % MAX_ALIGNMENT, scale
    except RuntimeError:  # it has no plain memory, which as_tensor puts in words
        return _label(array, scale)
    if (known := _scaled.get(key)) is None:
        if len(_scaled) >= _KEPT:
            _scaled.clear()
        tensor = _label(array, scale)
        known = _scaled[key] = tensor.layout, tensor.device
    return Tensor(at, known[0], known[1], array)


def apply_scales(arrays: dict[str, Any], keys: str, values: str, k_scale: Any, v_scale: Any) -> None:
    """Add the scales to an operator's `arrays`, whose caches have the names `keys` and `values`."""
    for name, scale_name, scale in ((keys, "k_scale", k_scale), (values, "v_scale", v_scale)):
        cache = arrays[name]
        if scale is None:
            if (storage := _storage(cache)) in ("int8", "float8_e4m3fn"):
                raise ArgumentTypeError(f"{name} is {storage}, so it needs a scale; pass {scale_name}")
        elif type(scale) is float or isinstance(scale, Real):
            try:
                arrays[name] = with_scale(cache, float(scale))
            except ArgumentTypeError as error:
                if (storage := _storage(cache)) in ("", "None", "int8", *_FLOAT8):
                    raise
                rule = "only int8 and float8_e4m3fn caches have scales"
                raise ArgumentTypeError(f"{scale_name} is {scale}, but {name} is {storage}; {rule}") from error
        else:
            arrays[scale_name] = scale
            if _storage(cache) in ("int8", *_FLOAT8):
                arrays[name] = with_scale(cache, 1.0)


def as_queries(q: Any) -> Any:
    """float8 queries stand for their stored values."""
    return with_scale(q, 1.0) if _storage(q) in _FLOAT8 else q
