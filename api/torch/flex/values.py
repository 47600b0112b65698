"""The stand-ins that a function of torch's is called with. The tensors that it captured become its tables."""

import math
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from inspect import CO_VARARGS
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from ...handle.errors import ArgumentTypeError
from ...opr.attention.functions import (
    MAX_TABLE_AXES,
    MAX_TABLES,
    Function,
    Kind,
    Recorder,
    Value,
    origin_of,
    untraceable,
    users_line,
)
from ...opr.attention.functions.operations import operands_of
from ...opr.attention.functions.steps import Step, StepList
from ..common import has_dispatch_mode, is_eager
from .spellings import SPELLINGS

SCORE_TABLES, MASK_TABLES = (tuple(f"{role}_table{n}" for n in range(MAX_TABLES)) for role in ("score", "mask"))

_LONGEST_ROW = 64
_ONE_ROW = "index every axis of a captured tensor, or reduce one short row with any, all, sum or dot"
_WIDENED = {torch.int8: torch.int32, torch.int16: torch.int32, torch.float64: torch.float32}
_DTYPES = (torch.bool, torch.int32, torch.int64, torch.float32)
_TABLE_DTYPES = {*_DTYPES, *_WIDENED, torch.uint8, torch.float16, torch.bfloat16}
_KIND_OF_LEAF = {
    "score": Kind.FLOAT32,
    "float": Kind.FLOAT32,
    "long": Kind.INT64,
    "true": Kind.BOOL,
    "false": Kind.BOOL,
}
_OPERATORS = {"__rdiv__": "__rtruediv__", "__div__": "__truediv__"}


class Traced(NamedTuple):
    function: Function
    tables: tuple[Tensor, ...]
    """The captured tensors themselves, so that a block mask notices when one changes."""

    def readable_tables(self) -> list[Tensor]:
        """In dtypes that the kernels take."""
        return [each.to(_WIDENED[each.dtype]) if each.dtype in _WIDENED else each for each in self.tables]


def _require_readable(tensor: Tensor) -> None:
    """The operator checks its tables too, but knows neither the user's line nor their names for them."""
    if tensor.dtype not in _TABLE_DTYPES:
        raise untraceable(f"a captured tensor of {tensor.dtype}", "cast it to bool, int32, int64 or float32")
    if tensor.layout is not torch.strided:
        raise untraceable(f"a captured tensor of {tensor.layout}", "make it dense")
    # To compare a size that is a compiler's symbol would put a guard on it.
    if tensor.ndim > MAX_TABLE_AXES or any(type(size) is int and not size for size in tensor.shape):
        rule = f"it may have at most {MAX_TABLE_AXES} axes, and none empty"
        raise untraceable(f"a captured tensor of shape {list(tensor.shape)}", rule)


def _call(name: str, recorder: "TorchRecorder", *operands: Any, **options: Any) -> Any:
    if (spelling := SPELLINGS.get(name)) is None:
        raise untraceable(name, "it is not among the scalar operations")
    try:
        return spelling(recorder, *operands, **options)
    except TypeError as error:
        raise untraceable(f"{name} with these arguments", str(error).rpartition("() ")[2]) from None


def _recorder_in(things: Any) -> Any:
    for each in things:
        if isinstance(each, Scalar):
            return each.recorder
        if isinstance(each, tuple | list) and (found := _recorder_in(each)):
            return found
    return None


def _name_of(function: Any) -> str:
    """A custom op may mean anything, whatever it is called, but for attention-gym's fast tanh."""
    if isinstance(function, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
        return str(getattr(function, "overloadpacket", function)).removeprefix("aten.").replace("approx.tanh", "tanh")
    return "Tensor.where" if function is Tensor.where else function.__name__.removeprefix("special_")


class Scalar(Value):
    """It passes for a tensor with no axes."""

    recorder: "TorchRecorder"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.recorder.kind_of(self.recorder.elements(self)[0])]

    @property
    def device(self) -> torch.device:
        return self.recorder.device

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name.endswith("_") and name[:-1] in SPELLINGS and type(self) is Scalar:
            return partial(self._update, name[:-1])
        if name not in SPELLINGS:
            raise untraceable(f".{name}", "it is not among the scalar operations")
        return partial(_call, "Tensor.where" if name == "where" else name, self.recorder, self)

    def _update(self, name: str, *operands: Any, **options: Any) -> "Scalar":
        self.position = self.recorder.position_of(_call(name, self.recorder, self, *operands, **options))
        return self

    def reshaped(self) -> Any:
        return self

    def __index__(self) -> NoReturn:
        raise untraceable("a value as the index of a list or a range", "for a look-up, index a tensor")

    def __len__(self) -> NoReturn:
        raise untraceable("len() or torch.tensor() of a value", "it passes for a tensor already, and has a shape")

    # A compiled graph calls these by name.
    __iand__, __ior__, __ixor__ = Value.__and__, Value.__or__, Value.__xor__

    def __getitem__(self, index: object) -> Any:
        if any(each is not None and each is not ... for each in (index if isinstance(index, tuple) else (index,))):
            raise untraceable("indexing of a value", "only a captured tensor has elements")
        return self if index is ... else self.reshaped()

    def __matmul__(self, other: object) -> Any:
        return self.dot(other)

    __rmatmul__ = __matmul__

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_of(function), kwargs or {}
        recorder = _recorder_in(args) or _recorder_in(kwargs.values())
        if name == "__getitem__":
            return Slice(recorder, args[0], (None,) * args[0].ndim)[args[1]]
        if name.startswith("__") and (method := getattr(Scalar, _OPERATORS.get(name, name), None)):
            return method(recorder.lift(args[0]), *args[1:])
        return _call(name, recorder, *[recorder.lift(x) if isinstance(x, Tensor) else x for x in args], **kwargs)


class Row(Scalar):
    """A few values side by side. Operations apply to each, until one reduces them."""

    is_reshaped = False
    """Reshapes are not followed, so after one, whatever depends on the shape is refused."""

    def __init__(
        self, recorder: "TorchRecorder", values: Sequence[Scalar] = (), shape: Sequence[int] = (), line: str = ""
    ) -> None:
        super().__init__(recorder, -1)
        self._values, self.sizes = values, shape
        self.line = line
        """Of an operation that first used a slice's elements."""

    @property
    def shape(self) -> torch.Size:
        self._require_shape("the shape")
        return torch.Size(self.sizes)

    def reshaped(self) -> "Row":
        row = copy(self)
        row.is_reshaped = True
        return row

    def _require_shape(self, operation: str) -> None:
        if self.is_reshaped:
            raise untraceable(f"{operation} of a reshaped row", "reshape the captured tensor before indexing it")

    def values(self) -> Sequence[Scalar]:
        return self._values

    def __getitem__(self, index: object) -> Any:
        if type(index) is not int or len(self.sizes) > 1:
            return super().__getitem__(index)
        self._require_shape("indexing")
        return self._values[index]

    def __iter__(self) -> Any:
        return iter(self.values())


class Slice(Row):
    """A captured tensor that still lacks some indices, which are None."""

    def __init__(self, recorder: "TorchRecorder", tensor: Tensor, indices: tuple[Any, ...]) -> None:
        self.recorder, self.position, self.load, self.line = recorder, -1, (), ""
        self._tensor, self._indices = tensor, indices

    @property
    def sizes(self) -> Sequence[int]:  # type: ignore[override]
        return [n for n, index in zip(self._tensor.shape, self._indices, strict=True) if index is None]

    @property
    def dtype(self) -> torch.dtype:
        return self._tensor.dtype

    def values(self) -> Sequence[Scalar]:
        shape = torch.Size(self.sizes)
        if (count := int(shape.numel())) != max(shape) or not 0 < count <= _LONGEST_ROW:
            raise untraceable(f"an operation on {list(shape)} elements", f"{_ONE_ROW}; it may have {_LONGEST_ROW}")
        place = self.recorder.place
        return [self._take([place(at if n == count else 0) for n in shape]) for at in range(count)]

    def __getitem__(self, index: object) -> Any:
        self._require_shape("indexing")
        parts = index if isinstance(index, tuple) else (index,)
        given = [each for each in parts if each is not None]
        return self._take(given) if len(given) == len(parts) else self._take(given).reshaped()

    def _take(self, given: list[Any]) -> Any:
        indices, recorder = list(self._indices), self.recorder
        free = [axis for axis, each in enumerate(indices) if each is None]
        for place, each in enumerate(given):
            if each is ...:
                given[place : place + 1] = [slice(None)] * (len(free) - len(given) + 1)
                break
        if len(given) > len(free):
            raise untraceable(f"{len(given)} indices", f"the tensor is {list(self.shape)}")
        tensor = self._tensor
        for axis, each in zip(free, given, strict=False):
            if not isinstance(each, slice):
                indices[axis] = recorder.position_of(each)
            elif _recorder_in((each.start, each.stop, each.step)):
                raise untraceable("a slice that starts or ends at a value", _ONE_ROW)
            elif each != slice(None):
                tensor = tensor[(*[slice(None)] * axis, each)]
        return Slice(recorder, tensor, tuple(indices)) if None in indices else recorder.load(tensor, indices)


class TorchRecorder(Recorder):
    value_class = Scalar

    def __init__(self, device: torch.device, is_mask: bool) -> None:
        super().__init__()
        self.device, self._is_mask = device, is_mask
        self._captured: list[Tensor] = []
        self._places: dict[int, Value] = {}

    def lift(self, tensor: Tensor) -> Any:
        if tensor.ndim:
            return Slice(self, tensor, (None,) * tensor.ndim)
        if tensor.is_cpu and self.device.type != "cpu":  # torch takes such a tensor on any device
            is_number = is_eager(tensor) and not (tensor.requires_grad or has_dispatch_mode())
            return self.constant(tensor.item()) if is_number else self.load(tensor.to(self.device), ())
        return self.load(tensor, ())

    def load(self, tensor: Tensor, indices: Sequence[int]) -> Any:
        for table, each in enumerate(self._captured):
            if each is tensor:
                return self.record(("load", table, *indices))
        if (table := len(self._captured)) == MAX_TABLES:
            raise untraceable("another captured tensor", f"the functions may read at most {MAX_TABLES} in all")
        _require_readable(tensor)
        self._captured.append(tensor)
        self.tables.append((MASK_TABLES if self._is_mask else SCORE_TABLES)[table])
        return self.record(("load", table, *indices))

    def place(self, index: int) -> Value:
        """An index within a row. Rows share these, since a function has room for only so many numbers."""
        if index not in self._places:
            self._places[index] = self.constant(index)
        return self._places[index]

    def elements(self, operand: Any) -> Sequence[Any]:
        operand = self.lift(operand) if isinstance(operand, Tensor) else operand
        return operand.values() if isinstance(operand, Row) else [operand]

    def apply(self, name: str, *operands: Any) -> Any:
        for each in operands:
            if isinstance(each, Row) or (isinstance(each, Tensor) and each.ndim):
                return self._apply_to_rows(name, [self.lift(x) if isinstance(x, Tensor) else x for x in operands])
        return super().apply(name, *operands)

    def _apply_to_rows(self, name: str, operands: list[Any]) -> Any:
        rows, given = [self.elements(each) for each in operands], [each for each in operands if isinstance(each, Row)]
        count = max(map(len, rows))
        if any(len(row) not in (1, count) for row in rows):
            raise untraceable(f"{name} of rows of {[len(row) for row in rows]} elements", "they must be equally long")
        shape = np.broadcast_shapes(*[tuple(map(int, each.sizes)) for each in given])
        are_reshaped = [each.is_reshaped for each, row in zip(operands, rows, strict=True) if len(row) > 1]
        if math.prod(shape) != count or (len(are_reshaped) > 1 and any(are_reshaped)):
            raise untraceable(f"{name} of rows that are reshaped, or lie along different axes", _ONE_ROW)
        rows = [[self.constant(x) if type(x) in (int, float) else x for x in row] for row in rows]
        values = [self.apply(name, *[row[at % len(row)] for row in rows]) for at in range(count)]
        result = Row(self, values, shape, max(each.line for each in given) or users_line())
        return result.reshaped() if any(each.is_reshaped for each in given) else result

    def position_of(self, operand: Any) -> int:
        if isinstance(operand, Row):
            if len(values := operand.values()) != 1:
                raise untraceable(f"a row of {len(values)} elements as one value", _ONE_ROW, operand.line)
            operand = values[0]
        return super().position_of(operand)

    def capture(self, thing: object) -> Any:
        if isinstance(thing, Tensor):
            return self.lift(thing)
        if isinstance(thing, torch.SymInt):  # a size of a compiled graph, which is an argument of the op
            self.nodes.append(("int", len(self.numbers)))
            self.numbers.append(thing)
            return Scalar(self, len(self.nodes) - 1)
        if isinstance(thing, torch.SymFloat | torch.SymBool):
            return float(thing) if isinstance(thing, torch.SymFloat) else bool(thing)
        if getattr(thing, "ndim", 0):
            raise untraceable(f"a captured {type(thing).__name__}", "make it a torch tensor")
        return super().capture(thing)

    def kind_of(self, value: Value) -> Kind:
        steps, step_of = StepList(), list[int]()
        for node in self.nodes[: self.position_of(value) + 1]:
            if node[0] == "load":
                dtype = self._captured[node[1]].dtype
                kind = Kind(_DTYPES.index(dtype)) if dtype in _DTYPES else Kind.INT32
                step_of.append(steps.add(Step("load", Kind.FLOAT32 if dtype.is_floating_point else kind)))
            elif operands := operands_of(node):
                step_of.append(steps.apply(node[0], *[step_of[each] for each in operands]))
            else:
                step_of.append(steps.add(Step(node[0], _KIND_OF_LEAF.get(node[0], Kind.INT32))))
        return steps.steps[step_of[-1]].kind

    def traced(self, result: object, origin: str = "") -> Traced:
        if isinstance(result, Slice) and math.prod(result.sizes) != 1:
            raise untraceable(f"a result of {result.sizes} elements", _ONE_ROW, origin)
        function = self.finish(result, self._is_mask, origin)
        self._places.clear()  # they refer back to this, which would keep the tensors alive until a collection
        return Traced(function, tuple(self._captured))


def _require_function(role: str, function: Any, arguments: tuple[str, ...]) -> None:
    takes = callable(function)
    if takes and not torch.compiler.is_dynamo_compiling() and (code := getattr(function, "__code__", None)):
        most, has_varargs = code.co_argcount - hasattr(function, "__self__"), bool(code.co_flags & CO_VARARGS)
        takes = most - len(function.__defaults__ or ()) <= len(arguments) and (len(arguments) <= most or has_varargs)
    if not takes:
        raise ArgumentTypeError(f"{role} is {function!r}; it must be a function of ({', '.join(arguments)})")


def require_mask_mod(mask_mod: Any) -> None:
    _require_function("mask_mod", mask_mod, ("b", "h", "q_idx", "kv_idx"))


def require_functions(score_mod: Any, mask_mod: Any = None) -> None:
    """Either may be None."""
    if score_mod is not None:
        _require_function("score_mod", score_mod, ("score", "b", "h", "q_idx", "kv_idx"))
    if mask_mod is not None:
        require_mask_mod(mask_mod)


def trace(function: Callable[..., Any], device: torch.device, is_mask: bool) -> Traced:
    recorder = TorchRecorder(device, is_mask)
    return recorder.traced(function(*recorder.arguments(is_mask)), origin_of(function))
