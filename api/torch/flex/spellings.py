"""torch's functions and Tensor methods, by name, as operations of a graph. Each takes the recorder first."""

import math
import operator
from collections.abc import Callable
from copy import copy
from functools import reduce
from typing import Any

import torch

from ...opr.attention.functions import untraceable

Spelling = Callable[..., Any]

_CASTS = {torch.bool: "to_bool", torch.int32: "to_int32", torch.int64: "to_int64"}
_CASTS |= dict.fromkeys((torch.float16, torch.bfloat16, torch.float32, torch.float64), "to_float32")
_PYTHON_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float32}


def _cast(recorder: Any, x: Any, dtype: Any) -> Any:
    if dtype is None:
        return x
    if (name := _CASTS.get(_PYTHON_TYPES.get(dtype, dtype))) is None:
        raise untraceable(f"a cast to {dtype}", "values are bool, int32, int64 or float32")
    return recorder.apply(name, x)


def _to(recorder: Any, x: Any, *targets: Any, dtype: Any = None, **placement: Any) -> Any:
    for each in targets:
        dtype = each if isinstance(each, torch.dtype | type) else getattr(each, "dtype", dtype)
    return _cast(recorder, x, dtype)


def _filled(recorder: Any, like: Any, fill_value: Any, *, dtype: Any = None, **placement: Any) -> Any:
    return _cast(recorder, fill_value, dtype or like.dtype)


def _new(recorder: Any, like: Any, size: Any, fill_value: Any, **options: Any) -> Any:
    if math.prod(size if isinstance(size, tuple | list) else (size,)) != 1:
        raise untraceable(f"a new tensor of the shape {size}", "a function works on one score at a time")
    return _filled(recorder, like, fill_value, **options)


def _divide(recorder: Any, input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    names = {None: "divide", "floor": "floor_divide", "trunc": "trunc_divide"}
    return recorder.apply(names.get(rounding_mode, f"div with rounding_mode={rounding_mode!r}"), input, other)


def _scaled(name: str) -> Spelling:
    def spelling(recorder: Any, input: Any, other: Any, *, alpha: Any = None) -> Any:
        return recorder.apply(name, input, other if alpha is None else recorder.apply("multiply", other, alpha))

    return spelling


def _softplus(recorder: Any, x: Any, beta: float = 1, threshold: float = 20) -> Any:
    smooth = recorder.apply("softplus", x) if beta == 1 else recorder.apply("softplus", x * beta) / beta
    return smooth if threshold >= 20 else recorder.apply("where", x * beta > threshold, x, smooth)


def _reduction(combine: Callable[[Any, Any], Any]) -> Spelling:
    def spelling(recorder: Any, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
        return reduce(combine, recorder.elements(x))

    return spelling


def _extreme(name: str) -> Spelling:
    def spelling(recorder: Any, input: Any, other: Any = None) -> Any:
        if isinstance(other, int):
            raise untraceable(f"{name[:3]} over an axis", f"use a{name[:3]}")
        return SPELLINGS[f"a{name[:3]}"](recorder, input) if other is None else recorder.apply(name, input, other)

    return spelling


def _sum(recorder: Any, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    terms = recorder.elements(x)
    return reduce(operator.add, terms[1:], terms[0].int() if terms[0].dtype is torch.bool else terms[0])


def _isin(recorder: Any, elements: Any, test_elements: Any) -> Any:
    tested = recorder.elements(test_elements)
    return reduce(operator.or_, [recorder.apply("equal", elements, each) for each in tested])


def _embedding(recorder: Any, input: Any, weight: Any, **options: Any) -> Any:
    if any(options.get(name) is not None for name in ("padding_idx", "max_norm")) or options.get("scale_grad_by_freq"):
        raise untraceable("an embedding with padding_idx, max_norm or scale_grad_by_freq", "index its weight")
    return weight[input]


def _unary(name: str) -> Spelling:
    return lambda recorder, input: recorder.apply(name, input)


def _binary(name: str) -> Spelling:
    return lambda recorder, input, other: recorder.apply(name, input, other)


def _activation(name: str) -> Spelling:
    return lambda recorder, input, inplace=False: recorder.apply(name, input)


def _cast_to(dtype: torch.dtype) -> Spelling:
    return lambda recorder, x: _cast(recorder, x, dtype)


_UNARY = (
    "abs absolute negative positive sign floor ceil trunc fix round exp exp2 expm1 log log2 log10 log1p sqrt rsqrt "
    "square reciprocal tanh sigmoid expit erf sin cos tan atan arctan sinh cosh isnan isinf isfinite logical_not"
)
_BINARY = (
    "multiply true_divide floor_divide remainder fmod less less_equal greater greater_equal not_equal minimum maximum "
    "bitwise_and bitwise_or bitwise_xor logical_and logical_or logical_xor logaddexp hypot"
)
_RENAMED = {"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "eq": "equal", "ne": "not_equal"}
_RENAMED |= {"mul": "multiply", "bitwise_left_shift": "left_shift", "bitwise_right_shift": "right_shift"}
_RESHAPES = "squeeze unsqueeze view reshape flatten expand expand_as view_as"
_CAST_METHODS = {"bool": torch.bool, "int": torch.int32, "long": torch.int64}
_CAST_METHODS |= dict.fromkeys(("float", "double", "half", "bfloat16"), torch.float32)

SPELLINGS: dict[str, Spelling] = {
    **{name: _unary(name) for name in _UNARY.split()},
    **{name: _binary(name) for name in _BINARY.split()},
    **{name: _binary(ours) for name, ours in _RENAMED.items()},
    **{name: _cast_to(dtype) for name, dtype in _CAST_METHODS.items()},
    **dict.fromkeys(("contiguous", "cpu", "cuda"), lambda recorder, x, *_, **__: x),
    **dict.fromkeys(_RESHAPES.split(), lambda recorder, x, *_, **__: x.reshaped()),
    "clone": lambda recorder, x: copy(x),
    "embedding": _embedding,
    "neg": _unary("negative"),
    "sgn": _unary("sign"),
    "bitwise_not": _unary("invert"),
    "add": _scaled("add"),
    **dict.fromkeys(("sub", "subtract"), _scaled("subtract")),
    "rsub": lambda recorder, input, other: recorder.apply("subtract", other, input),
    **dict.fromkeys(("div", "divide"), _divide),
    "pow": lambda recorder, input, exponent: recorder.apply("power", input, exponent),
    **dict.fromkeys(
        ("clamp", "clip"), lambda recorder, input, min=None, max=None: recorder.apply("clip", input, min, max)
    ),
    "clamp_min": lambda recorder, input, min: recorder.apply("clamp_min", input, min),
    "clamp_max": lambda recorder, input, max: recorder.apply("clamp_max", input, max),
    "min": _extreme("minimum"),
    "max": _extreme("maximum"),
    "where": lambda recorder, condition, input, other: recorder.apply("where", condition, input, other),
    "Tensor.where": lambda recorder, input, condition, other: recorder.apply("where", condition, input, other),
    "masked_fill": lambda recorder, input, mask, value: recorder.apply("where", mask, value, input),
    "lerp": lambda recorder, input, end, weight: input + weight * (end - input),
    "erfc": lambda recorder, x: 1.0 - recorder.apply("erf", x),
    "isneginf": lambda recorder, x: x == -math.inf,
    "isposinf": lambda recorder, x: x == math.inf,
    "relu": _activation("relu"),
    "silu": _activation("silu"),
    **dict.fromkeys(("logsigmoid", "log_sigmoid"), _unary("logsigmoid")),
    "gelu": lambda recorder, x, approximate="none": recorder.apply("gelu_tanh" if approximate == "tanh" else "gelu", x),
    "softplus": _softplus,
    "leaky_relu": lambda recorder, x, negative_slope=0.01, inplace=False: x.where(x > 0, x * negative_slope),
    "elu": lambda recorder, x, alpha=1.0, inplace=False: x.where(x > 0, alpha * x.clamp(max=0).expm1()),
    **dict.fromkeys(("to", "type", "type_as"), _to),
    "zeros_like": lambda recorder, like, **options: _filled(recorder, like, False, **options),
    "ones_like": lambda recorder, like, **options: _filled(recorder, like, True, **options),
    **dict.fromkeys(("full_like", "new_tensor"), _filled),
    "new_zeros": lambda recorder, like, size, **options: _new(recorder, like, size, False, **options),
    "new_ones": lambda recorder, like, size, **options: _new(recorder, like, size, True, **options),
    "new_full": _new,
    "any": _reduction(lambda a, b: a.logical_or(b)),
    "all": _reduction(lambda a, b: a.logical_and(b)),
    "amin": _reduction(torch.minimum),
    "amax": _reduction(torch.maximum),
    "sum": _sum,
    "mean": lambda recorder, x, dim=None, keepdim=False: _sum(recorder, x) / len(recorder.elements(x)),
    **dict.fromkeys(
        ("dot", "inner", "matmul"), lambda recorder, a, b: _sum(recorder, recorder.apply("multiply", a, b))
    ),
    "isin": _isin,
}
