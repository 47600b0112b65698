"""The `conv` cases: int8 ConvBiasForward in NHWC with a bias and ReLU, against cuDNN in int8 and in fp16."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from checkout import library_of
from cudnn_peer import CudnnGraph
from ours import preprocessed
from timing import Algorithms, Call, Workload, input_sets

import oprkit as ok


@dataclass(frozen=True)
class Case:
    batch: int
    size: int
    cin: int
    cout: int
    kernel: int
    stride: int

    @property
    def result(self) -> tuple[int, ...]:
        side = (self.size - 1) // self.stride + 1
        return self.batch, side, side, self.cout

    @property
    def unit(self) -> float:
        """Steps of the output for one unit of a sum. It fills int8's range."""
        return 1 / (127 * self.kernel * self.cin**0.5)

    @cached_property
    def bias(self) -> torch.Tensor:
        return (8 * torch.randn(self.cout, device="cuda") / self.unit).int()

    @cached_property
    def sets(self) -> list[list[torch.Tensor]]:
        """Sets of the image and the filter."""
        shapes = [(self.batch, self.size, self.size, self.cin), (self.cout, self.kernel, self.kernel, self.cin)]
        count = sum(torch.Size(shape).numel() for shape in (*shapes, self.result))
        draw = partial(torch.randint, -127, 128, device="cuda", dtype=torch.int8)
        return [[draw(shape) for shape in shapes] for _ in input_sets(count)]


def _error(case: Case, out: torch.Tensor) -> float:
    """In steps of the output over its range, on the first and last images."""
    image, filter = (x.permute(0, 3, 1, 2).double() for x in (case.sets[0][0][[0, -1]], case.sets[0][1]))
    sums = torch.conv2d(image, filter, case.bias.double(), case.stride, case.kernel // 2).permute(0, 2, 3, 1)
    return ((sums * case.unit).clamp(0, 127) - out[[0, -1]].clamp(max=127)).abs().max().nan_to_num(1e9).item() / 127


def _cudnn(case: Case, dtype: torch.dtype) -> list[Call]:
    """With the epilogue fused, and the channels padded to a multiple of 4 beforehand, as cuDNN needs."""
    is_int8 = dtype == torch.int8
    peer = CudnnGraph("INT8" if is_int8 else "HALF")
    graph, factors = peer.graph, (1, 1) if is_int8 else (1 / 128, 128 * case.unit)
    sets = [
        [
            torch.nn.functional.pad(x * factor, (0, -case.cin % 4)).to(dtype).permute(0, 3, 1, 2)
            for x, factor in zip(each, factors, strict=True)
        ]
        for each in case.sets
    ]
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


def _ours(case: Case, results: list[torch.Tensor], handle: ok.Handle) -> Algorithms:
    library = library_of(handle)
    window = dict.fromkeys(("pad_h", "pad_w"), case.kernel // 2) | dict.fromkeys(("stride_h", "stride_w"), case.stride)
    operator = handle.create_operator("ConvBias", format="NHWC", nonline_mode="RELU", **window)
    arguments = [
        {
            "src": handle.tensor(image, library.QuantizedS8(1)),
            "filter": handle.tensor(filter, library.QuantizedS8(1)),
            "bias": handle.tensor(case.bias.view(1, 1, 1, -1), library.QuantizedS32(1)),
            "dst": handle.tensor(result, library.QuantizedS8(1 / case.unit)),
        }
        for (image, filter), result in zip(case.sets, results, strict=True)
    ]
    return preprocessed(operator, arguments, ("filter", "bias"))


def workload(**sizes: Any) -> Workload:
    case = Case(**sizes)
    return Workload(
        work=2 * torch.Size(case.result).numel() * case.cin * case.kernel**2,
        error=partial(_error, case),
        ours=partial(_ours, case, [image.new_empty(case.result) for image, _ in case.sets]),
        peers={"cudnn-int8": partial(_cudnn, case, torch.int8), "cudnn-fp16": partial(_cudnn, case, torch.half)},
    )
