"""A ResNet quantised to int8, with every convolution in oprkit, checked against Transformers' float model.

    python examples/resnet_int8.py [MODEL] [--device cpu|cuda] [--images FILE...] [--batch N]

MODEL is a name on the Hugging Face hub, or a folder. The photographs both calibrate the model and test it. oprkit and
PyTorch are each timed from a batch on the device, in their own dtype, to its logits; on a GPU each is one CUDA graph.
"""

import argparse
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import transformers
from int8.photographs import FOR_TESTING, bundled, load_photograph
from transformers import AutoConfig, ConvNextImageProcessorPil, ResNetConfig, ResNetForImageClassification

import oprkit as ok

GPU_BATCH = 64
GPU_REPEATS = 100
TINY = 1e-12


@dataclass(frozen=True)
class Activation:
    """Channel c of `data` stands for `data * scale * gains[c]`."""

    data: torch.Tensor
    """int8, NHWC, on the device."""
    scale: float
    gains: torch.Tensor
    floats: torch.Tensor
    """What the float model has here for the photographs: NCHW, on the CPU."""


def choose_gains(*samples: torch.Tensor) -> torch.Tensor:
    """Under one scale, weak channels would round to nothing, so the filters before and after even them out.

    They do so only in part, since what an activation gains in precision the next filter loses.
    """
    peaks = torch.stack([sample.abs().amax((0, 2, 3)) for sample in samples]).amax(0) + TINY
    return (peaks / peaks.max()).clamp(min=0.03) ** 0.6


class Int8ResNet:
    """Calibrated on `photographs`, and bound to `batch`. Each is NCHW floats, and the model has no batch norms left."""

    def __init__(
        self, handle: ok.Handle, model: ResNetForImageClassification, photographs: torch.Tensor, batch: torch.Tensor
    ) -> None:
        self.handle, self.device, self.batch_size = handle, str(handle.device), len(batch)
        self.steps: list[Callable[[], None]] = []
        self.algorithms: Counter[str] = Counter()

        x = self.allocate(photographs, torch.ones(3))
        x.data.copy_((batch / x.scale).round().permute(0, 2, 3, 1))
        stem = self.convolve(model.resnet.embedder.embedder, x)
        x = self.allocate(model.resnet.embedder.pooler(stem.floats), stem.gains)
        x = replace(x, scale=stem.scale)
        pooling = handle.create_operator("PoolingForward", format="NHWC", window_h=3, window_w=3, pad_h=1, pad_w=1)
        images = [handle.tensor(each.data, ok.QuantizedS8(stem.scale)) for each in (stem, x)]
        self.steps.append(pooling.plan(*images).bind(*images))
        for stage in model.resnet.encoder.stages:
            x = self.add_stage(stage.layers, x)
        self.features, linear = x.data, model.classifier[1]
        self.weight, self.bias = (linear.weight * x.scale * x.gains).to(self.device), linear.bias.to(self.device)

    def __call__(self) -> torch.Tensor:
        for step in self.steps:
            step()
        return torch.nn.functional.linear(self.features.mean((1, 2), dtype=torch.float32), self.weight, self.bias)

    def allocate(self, floats: torch.Tensor, gains: torch.Tensor) -> Activation:
        _, channels, height, width = floats.shape
        data = torch.empty(self.batch_size, height, width, channels, dtype=torch.int8, device=self.device)
        return Activation(data, (floats.abs().amax((0, 2, 3)) / gains).max().item() / 127 + TINY, gains, floats)

    def add_stage(self, blocks: torch.nn.Sequential, x: Activation) -> Activation:
        z, shortcut = x, blocks[0].shortcut
        if not isinstance(shortcut, torch.nn.Identity):
            # A residual is added channel to channel, so all those of a stage share their gains.
            sums = [x.floats]
            for block in blocks:
                sums.append(block(sums[-1]))
            z = self.convolve(shortcut, x, gains=choose_gains(shortcut(x.floats), *sums[1:]), relu=False)
        for block in blocks:
            for layer in block.layer[:-1]:
                x = self.convolve(layer, x)
            x = z = self.convolve(block.layer[-1], x, z, z.gains)
        return x

    def convolve(
        self,
        layer: torch.nn.Module,
        x: Activation,
        z: Activation | None = None,
        gains: torch.Tensor | None = None,
        relu: bool = True,
    ) -> Activation:
        """Quantise a layer, and add the step for `relu(layer(x) + z)`."""
        conv = layer.convolution
        floats = conv(x.floats) + (z.floats if z else 0)
        floats = floats.relu() if relu else floats
        y = self.allocate(floats, choose_gains(floats) if gains is None else gains)

        weight, bias = conv.weight * x.gains[:, None, None] / y.gains[:, None, None, None], conv.bias / y.gains
        # The second bound keeps the bias within int32 where a channel's weights are nearly zero.
        scales = torch.maximum(weight.abs().amax((1, 2, 3)) / 127, bias.abs() / x.scale / 2**30) + TINY
        weight = weight / scales[:, None, None, None]
        # Inputs are positive, so rounding the weights shifts each channel's mean. The bias takes that back.
        means = x.floats.mean((0, 2, 3)) / x.gains
        bias = (bias / scales + (weight - weight.round()).sum((2, 3)) @ means) / x.scale

        def constant(values: torch.Tensor, storage: torch.dtype, dtype: ok.DType) -> ok.Tensor:
            return self.handle.tensor(values.round().to(self.device, storage).contiguous(), dtype)

        constants = {
            "filter": constant(weight.permute(0, 2, 3, 1), torch.int8, ok.QuantizedS8(1.0)),
            "bias": constant(bias.view(1, 1, 1, -1), torch.int32, ok.QuantizedS32(x.scale)),
            "filter_scale": scales.to(self.device),
        }
        tensors = {
            name: self.handle.tensor(each.data, ok.QuantizedS8(each.scale))
            for name, each in {"src": x, "z": z, "dst": y}.items()
            if each
        }
        operator = self.handle.create_operator(
            "ConvBiasForward",
            format="NHWC",
            nonline_mode="RELU" if relu else "IDENTITY",
            **dict(zip(("pad_h", "pad_w", "stride_h", "stride_w"), (*conv.padding, *conv.stride), strict=True)),
        )
        ready = operator.plan(**tensors, **constants).preprocess(**constants)
        plan = operator.plan(**tensors, preprocessed_filter=ready)
        workspace = torch.empty(plan.workspace_in_bytes, dtype=torch.uint8, device=self.device)
        self.steps.append(plan.bind(**tensors, preprocessed_filter=ready, workspace=workspace))
        self.algorithms[plan.algorithm] += 1
        return y


def fold_batch_norms(model: ResNetForImageClassification) -> None:
    for layer in [module for module in model.modules() if hasattr(module, "normalization")]:
        layer.convolution = torch.nn.utils.fuse_conv_bn_eval(layer.convolution, layer.normalization)
        layer.normalization = torch.nn.Identity()


def measure(handle: ok.Handle, forward: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, float]:
    """The logits, and the images a second."""
    if handle.device.kind == "cpu":
        start, logits = time.perf_counter(), forward()
        return logits, len(logits) / (time.perf_counter() - start)
    forward()  # cuDNN cannot try its algorithms during a capture
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = forward()
    for _ in range(2):  # the first round warms the GPU up
        handle.synchronize()
        start = time.perf_counter()
        for _ in range(GPU_REPEATS):
            graph.replay()
        handle.synchronize()
        seconds = time.perf_counter() - start
    return logits.cpu(), GPU_REPEATS * len(logits) / seconds


def load_model(name: str) -> ResNetForImageClassification:
    config = AutoConfig.from_pretrained(name)
    if not isinstance(config, ResNetConfig):
        raise ValueError(f"{name} is a {config.model_type} model; this example needs a ResNet")
    model, report = ResNetForImageClassification.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    if report["missing_keys"] or not config.num_labels or (config.hidden_act, config.num_channels) != ("relu", 3):
        raise ValueError(f"{name} does not fit; this example needs a ResNet with RGB input, ReLU and a classifier")
    return model


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="microsoft/resnet-50")
    parser.add_argument("--device", help="default: the GPU, if there is one")
    parser.add_argument("--images", nargs="+", type=Path, metavar="FILE", help="default: five from scikit-image")
    parser.add_argument("--batch", type=int, help=f"repeat the photographs to fill it (default on a GPU: {GPU_BATCH})")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        paths = options.images or bundled(FOR_TESTING)
        if options.batch is not None and options.batch < len(paths):
            raise ValueError(f"--batch must be at least {len(paths)}, the number of photographs")
        images = [load_photograph(path) for path in paths]
        handle, model = ok.create_handle(options.device), load_model(options.model)
        photographs = ConvNextImageProcessorPil.from_pretrained(options.model)(images, return_tensors="pt").pixel_values
    except (OSError, ValueError, ModuleNotFoundError, ok.OprkitError) as error:
        parser.exit(2, f"{parser.prog}: {' '.join(str(error).split())}\n")
    device, on_gpu = str(handle.device), handle.device.kind == "cuda"
    if on_gpu:
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    rows = torch.arange(options.batch or max(len(paths), GPU_BATCH if on_gpu else 1)) % len(paths)

    # The reference and the calibration stay on the CPU, so that every device runs the same int8 model.
    expected = model(photographs).logits
    fold_batch_norms(model)
    network = Int8ResNet(handle, model, photographs, photographs[rows])
    logits, our_speed = measure(handle, network)
    half = {"device": device, "dtype": torch.float16, "memory_format": torch.channels_last}
    model, batch = model.to(**half), photographs[rows].to(**half)
    _, their_speed = measure(handle, lambda: model(batch).logits)

    def top_class(row: torch.Tensor) -> str:
        return f"{model.config.id2label[row.argmax().item()].split(',')[0]} ({row.softmax(0).max():.0%})"

    print(f"{'Photograph':24} {'float32':28} {'int8':28} Correlation of the logits")
    for path, theirs, ours in zip(paths, expected, logits, strict=False):
        correlation = torch.stack([theirs, ours]).corrcoef()[0, 1]
        print(f"{path.name:24} {top_class(theirs):28} {top_class(ours):28} {correlation:.4f}")
    print("\nConvolutions:", ", ".join(f"{count} by {name}" for name, count in network.algorithms.items()))
    print(f"Images a second on {device}, at batch {len(rows)}:")
    print(f"{our_speed:12,.1f}  oprkit int8\n{their_speed:12,.1f}  PyTorch fp16 channels-last")
    if wrong := rows[logits.argmax(1) != expected.argmax(1)[rows]].unique().tolist():
        raise SystemExit(f"The top class differs for {', '.join(paths[row].name for row in wrong)}.")
    print("Every top class matches the float model's.")


if __name__ == "__main__":
    main()
