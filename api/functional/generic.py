"""Any operator as a function."""

import sys
from typing import Any, cast

from ..handle.dtype import DType
from ..handle.errors import ArgumentError, ArgumentTypeError
from ..handle.interop import is_torch_tensor
from ..handle.layout import TensorLayout
from ..handle.plugins import load_plugins
from ..handle.registry import registry
from ..opr.core.groups import fold_outputs, unfold_groups
from ..opr.core.operator import Operator
from ..opr.core.param import Param, field_values
from .calls import call_operator


def call(
    operator: type[Operator[Any]],
    like: object,
    arrays: dict[str, Any],
    outputs: dict[str, DType | None],
    fields: dict[str, Any],
    param: object = None,
) -> dict[str, Any]:
    for name, array in arrays.items():
        if getattr(array, "requires_grad", False) and is_torch_tensor(array) and sys.modules["torch"].is_grad_enabled():
            raise ArgumentError(f"{name} requires grad, which would be lost; use oprkit.torch, or torch.no_grad()")
    if param is not None and type(param) is not operator.Param:
        raise ArgumentTypeError(f"param is {param!r}; it must be a {operator.name}.Param")
    for name, value in fields.items():
        if type(value).__hash__ is None:
            raise ArgumentTypeError(f"{name} is {value!r}; it must be a single value")
    if param is not None:
        fields = field_values(param) | fields
    results = call_operator(operator, like, arrays, fields, outputs)
    results.pop("workspace", None)
    return dict.fromkeys(operator.outputs) | results


def run(operator: str | type[Operator[Any]], /, *inputs: object, **keywords: Any) -> dict[str, Any]:
    """Run any operator once, a plugin's too, and allocate its outputs. It records no gradient.

    Args:
        operator: The operator's class or its name, such as `"MatrixMul"`. Its docstring has the shapes and dtypes.
        *inputs: Its inputs, in positional order. Quantised ones must be `oprkit.Tensor`s, which carry their scales.
        **keywords: Further inputs, fields of its Param, and outputs. An output is given as a dtype or a layout, or as
            None if it is unwanted, and never as an array.

    Returns:
        The outputs by name, with None for those that are not produced. They are of the same kind as the first input,
            and on its device.

    Raises:
        UnknownNameError: No operator has this name.
        ArgumentError: The operator refuses a shape or a value.
        ArgumentTypeError: There is no input, an output is an array, or an argument is missing, unknown or of the wrong
            dtype.
    """
    load_plugins()
    kind = registry.operator(operator)
    if len(inputs) > len(kind.inputs):
        raise ArgumentTypeError(f"{kind.name} takes {len(kind.inputs)} inputs by position, not {len(inputs)}")
    param = _param_with_groups(kind, keywords)
    if param is not None:
        arguments = {name: value for name, value in keywords.items() if name in _keywords_of(kind)}
        keywords = unfold_groups(kind, param, arguments) | field_values(param)
    named = {name: keywords.pop(name) for name in (*kind.inputs, *kind.keyword_inputs) if name in keywords}
    arrays, outputs = (
        kind.name_arguments(inputs, named),
        {name: keywords.pop(name) for name in kind.all_outputs() if name in keywords},
    )
    for name, output in outputs.items():
        if not isinstance(output, DType | TensorLayout | None):
            raise ArgumentTypeError(f"{name} is allocated here; give None, a dtype or a layout")
    like = next((arrays[name] for name in (*kind.inputs, *kind.keyword_inputs) if arrays.get(name) is not None), None)
    if like is None:
        raise ArgumentTypeError(f"{kind.name} has no input whose device it could follow")
    results = call(kind, like, arrays, outputs, keywords)
    if results.keys().isdisjoint(kind.keyword_outputs):
        return results
    return {name: results[name] for name in kind.outputs} | fold_outputs(kind, param or kind.Param(**keywords), results)


def _keywords_of(operator: type[Operator[Any]]) -> tuple[str, ...]:
    return (*operator.inputs, *operator.keyword_inputs, *operator.all_outputs(), *operator.groups)


def _param_with_groups(operator: type[Operator[Any]], keywords: dict[str, Any]) -> Param | None:
    """It is made on each call that has a group, or a function: what that captured may have changed since the last."""
    if operator.groups and any(name in operator.groups or callable(value) for name, value in keywords.items()):
        return cast(Param, operator.Param(**{n: x for n, x in keywords.items() if n not in _keywords_of(operator)}))
    return None
