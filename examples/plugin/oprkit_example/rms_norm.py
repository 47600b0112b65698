"""A new operator, with its reference on the CPU and a kernel."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import oprkit as ok

Tensors = Mapping[str, ok.Tensor]


@dataclass(frozen=True)
class RmsNormParam(ok.Param):
    epsilon: float = 1e-6

    def check(self) -> None:
        if self.epsilon <= 0:
            raise ok.ArgumentError(f"epsilon is {self.epsilon}; it must be positive")


@ok.register_operator
class RmsNorm(ok.Operator[RmsNormParam]):
    """Divides each row of `src` by its root mean square, and multiplies it by `weight`."""

    Param = RmsNormParam
    inputs = ("src", "weight")
    outputs = ("dst",)

    @classmethod
    def deduce(
        cls, param: RmsNormParam, layouts: Mapping[str, ok.TensorLayout], output_dtypes: Mapping[str, ok.DType]
    ) -> dict[str, ok.TensorLayout | None]:
        src, weight = layouts["src"], layouts["weight"]
        if src.ndim != 2 or src.dtype not in (ok.float32, ok.float16, ok.bfloat16):
            raise ok.ArgumentError(f"src is {src}; it must be floats, [rows, width]")
        if (weight.shape, weight.dtype) != (src.shape[1:], src.dtype):
            raise ok.ArgumentError(f"weight is {weight}; it must be {src.dtype}[{src.shape[1]}]")
        return {"dst": ok.TensorLayout(src.shape, src.dtype)}


@ok.register_algorithm(RmsNorm, device="cpu")
class NaiveRmsNorm(ok.Algorithm[RmsNormParam]):
    """The Checker and the tuner hold every other algorithm to the one named `naive`."""

    name = "naive"
    attribute = ok.Attribute.NAIVE | ok.Attribute.REPRODUCIBLE

    def prepare(self, args: ok.Args[RmsNormParam], config: None) -> ok.Binder:
        def compute(tensors: Tensors) -> None:
            src, weight = (tensors[name].numpy().astype(np.float64) for name in ("src", "weight"))
            mean_square = np.square(src).mean(1, keepdims=True)
            tensors["dst"].numpy()[...] = src / np.sqrt(mean_square + args.param.epsilon) * weight

        return lambda tensors, bundle: lambda stream: compute(tensors)


@ok.register_algorithm(RmsNorm, device="cuda")
class BlockRmsNorm(ok.Algorithm[RmsNormParam]):
    """A block takes a row. The configuration is its number of threads, which tuning chooses."""

    name = "block_rows"
    attribute = ok.Attribute.REPRODUCIBLE
    traceable = True

    def configs(self, args: ok.Args[RmsNormParam]) -> list[int]:
        return [256, 64] if args.layouts["src"].shape[1] > 512 else [64, 256]

    def prepare(self, args: ok.Args[RmsNormParam], config: int) -> ok.Binder:
        src = args.layouts["src"]
        kernel = args.cuda.load_kernel(Path(__file__).with_suffix(".cuh"), "rms_norm", Elem=src.dtype, THREADS=config)
        rows, width = src.shape
        return lambda tensors, bundle: kernel.bind(rows, config, **tensors, width=width, epsilon=args.param.epsilon)
