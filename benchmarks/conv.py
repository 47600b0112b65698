"""The convolutions: ConvBiasForward in NHWC with a bias and ReLU, in int8 or float16, against cuDNN in both."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from checkout import library_of
from cudnn_peer import CudnnGraph
from ours import preprocessed
from timing import Algorithms, Call, Workload, input_sets

import oprkit as ok

ZERO_POINT = 19


@dataclass(frozen=True)
class Case:
    dtype: torch.dtype
    zero_point: int
    """Of oprkit's int8 image. cuDNN takes none, and gets the same real values without one."""
    batch: int
    size: int
    cin: int
    cout: int
    kernel: int
    stride: int
    groups: int = 1

    @property
    def result(self) -> tuple[int, ...]:
        side = (self.size - 1) // self.stride + 1
        return self.batch, side, side, self.cout

    @property
    def unit(self) -> float:
        """Steps of the output for one unit of a sum. It fills int8's range."""
        return 1 / (127 * self.kernel * (self.cin // self.groups) ** 0.5)

    @cached_property
    def bias(self) -> torch.Tensor:
        return (8 * torch.randn(self.cout, device="cuda") / self.unit).int()

    @cached_property
    def sets(self) -> list[list[torch.Tensor]]:
        """Sets of the image and the filter."""
        filter = (self.cout, self.kernel, self.kernel, self.cin // self.groups)
        shapes = [(self.batch, self.size, self.size, self.cin), filter]
        count = sum(torch.Size(shape).numel() for shape in (*shapes, self.result))
        draw = partial(torch.randint, -127, 128 - self.zero_point, device="cuda", dtype=torch.int8)
        return [[draw(shape) for shape in shapes] for _ in input_sets(count)]

    def sets_in(self, dtype: torch.dtype) -> list[list[torch.Tensor]]:
        """Floats are scaled to give the same result."""
        factors = (1, 1) if dtype == torch.int8 else (1 / 128, 128 * self.unit)
        return [[(x * factor).to(dtype) for x, factor in zip(each, factors, strict=True)] for each in self.sets]


class Unfinished(NamedTuple):
    """A result without the bias and ReLU."""

    sums: torch.Tensor


def _error(case: Case, out: torch.Tensor | Unfinished) -> float:
    """In steps of the output over its range, on the first and last images."""
    out = (out.sums + case.bias * case.unit).relu() if isinstance(out, Unfinished) else out
    image, filter = (x.permute(0, 3, 1, 2).double() for x in (case.sets[0][0][[0, -1]], case.sets[0][1]))
    sums = torch.conv2d(image, filter, case.bias.double(), case.stride, case.kernel // 2, 1, case.groups)
    expected = (sums.permute(0, 2, 3, 1) * case.unit).clamp(0, 127)
    return (expected - out[[0, -1]].clamp(max=127)).abs().max().nan_to_num(1e9).item() / 127


def _for_cudnn(case: Case, dtype: torch.dtype) -> list[list[torch.Tensor]]:
    """With the channels padded to a multiple of 4 beforehand, as cuDNN's fast kernels need."""
    pad = partial(torch.nn.functional.pad, pad=(0, -case.cin % 4 * (case.groups == 1)))
    return [[pad(x).permute(0, 3, 1, 2) for x in each] for each in case.sets_in(dtype)]


def _cudnn(case: Case, dtype: torch.dtype) -> list[Call]:
    """With the epilogue fused."""
    is_int8, sets = dtype == torch.int8, _for_cudnn(case, dtype)
    peer = CudnnGraph("INT8" if is_int8 else "HALF")
    graph = peer.graph
    inputs, sum_type = [graph.tensor_like(x) for x in sets[0]], peer.data_type("INT32" if is_int8 else "FLOAT")
    window = {"padding": [case.kernel // 2] * 2, "stride": [case.stride] * 2, "dilation": [1, 1]}
    value = graph.conv_fprop(*inputs, **window, compute_data_type=sum_type).set_data_type(sum_type)
    bias = (case.bias * case.unit).view(1, -1, 1, 1)
    if is_int8:
        value = graph.mul(value, peer.constant(torch.full_like(bias, case.unit)))
    value = graph.relu(graph.add(value, peer.constant(bias if is_int8 else bias.half())))
    like = torch.empty(case.result, dtype=dtype, device="cuda").permute(0, 3, 1, 2)
    value.set_output(True).set_dim(like.shape).set_stride(like.stride())
    convolve = peer.fastest(inputs, value, sets[0], like)
    return [lambda each=each: convolve(*each).permute(0, 2, 3, 1) for each in sets]


def _cudnn_without_epilogue(case: Case) -> list[Call]:
    """In float16, on the fastest plan that torch finds."""
    torch.backends.cudnn.benchmark = True
    convolve = partial(torch.conv2d, stride=case.stride, padding=case.kernel // 2, groups=case.groups)
    return [lambda each=each: Unfinished(convolve(*each).permute(0, 2, 3, 1)) for each in _for_cudnn(case, torch.half)]


def _ours(case: Case, results: list[torch.Tensor], handle: ok.Handle) -> Algorithms:
    library = library_of(handle)
    window = dict.fromkeys(("pad_h", "pad_w"), case.kernel // 2) | dict.fromkeys(("stride_h", "stride_w"), case.stride)
    operator = handle.create_operator("ConvBias", format="NHWC", sparse="GROUP", nonline_mode="RELU", **window)
    bias, dtypes = (case.bias * case.unit).half(), {}
    if case.dtype == torch.int8:
        # oprkit 0.1.0, which can be the baseline of the symmetric cases, takes no zero point.
        source = library.QuantizedS8(1, case.zero_point) if case.zero_point else library.QuantizedS8(1)
        bias, dtypes = case.bias, {"src": source, "filter": library.QuantizedS8(1), "bias": library.QuantizedS32(1)}
        dtypes["dst"] = library.QuantizedS8(1 / case.unit)
    arrays = [
        {"src": image + case.zero_point, "filter": filter.unflatten(0, (case.groups, -1)), "dst": result}
        for (image, filter), result in zip(case.sets_in(case.dtype), results, strict=True)
    ]
    arguments = [
        {name: handle.tensor(x, dtypes.get(name)) for name, x in (each | {"bias": bias.view(1, 1, 1, -1)}).items()}
        for each in arrays
    ]
    return preprocessed(operator, arguments, ("filter", "bias"))


def workload(dtype: torch.dtype, zero_point: int, **sizes: Any) -> Workload:
    case = Case(dtype, zero_point, **sizes)
    peers = {"cudnn-fp16": partial(_cudnn, case, torch.half)}
    if dtype == torch.int8 and case.groups == 1:
        peers["cudnn-int8"] = partial(_cudnn, case, torch.int8)
    else:
        peers["cudnn-no-epilogue"] = partial(_cudnn_without_epilogue, case)
    return Workload(
        work=2 * torch.Size(case.result).numel() * case.cin // case.groups * case.kernel**2,
        error=partial(_error, case),
        ours=partial(_ours, case, [image.new_empty(case.result, dtype=dtype) for image, _ in case.sets]),
        peers=peers,
    )
