"""Whole networks in int8 from ONNX files, against PyTorch in float16, each as one CUDA graph.

    python benchmarks/networks.py [NAME ...] [--batch N]

Weights are random, with batch norms fitted to the photographs. The files are quantised by channel.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch
import transformers
from timing import Replay, alternate

import oprkit as ok

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from int8.fusion import fuse
from int8.network import Network
from int8.photographs import FOR_CALIBRATION, as_batch, bundled
from int8.quantising import export, quantise
from int8.reader import read_model

SIDE = 224
CONFIGS = {
    "mobilenet-v2": transformers.MobileNetV2Config(tf_padding=False, num_labels=1000),
    "resnet-18": transformers.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=1000
    ),
    "resnet-50": transformers.ResNetConfig(num_labels=1000),
}


def make_model(name: str, photographs: torch.Tensor) -> torch.nn.Module:
    """With its batch norms folded into the convolutions."""
    transformers.set_seed(0)
    model = transformers.AutoModelForImageClassification.from_config(CONFIGS[name]).train()
    layers = [module for module in model.modules() if hasattr(module, "normalization")]
    for layer in layers:
        layer.normalization.momentum = 1
    model(photographs)
    model.eval()
    for layer in layers:
        layer.convolution = torch.nn.utils.fuse_conv_bn_eval(layer.convolution, layer.normalization)
        layer.normalization = torch.nn.Identity()
    return model


def compare(name: str, batch: int) -> dict[str, float]:
    photographs = as_batch(bundled(FOR_CALIBRATION), SIDE, SIDE)
    model, images = make_model(name, torch.tensor(photographs)), photographs[np.arange(batch) % len(photographs)]
    with tempfile.TemporaryDirectory() as folder:
        export(model, SIDE, floats := Path(folder, "float.onnx"))
        quantise(floats, integers := Path(folder, "int8.onnx"), photographs, per_channel=True)
        layers = fuse(read_model(onnx.load(integers), images.shape))
    network = Network(ok.create_handle("cuda", stream=torch.cuda.current_stream()), layers)
    network.write(layers.input, images)
    half = {"device": "cuda", "dtype": torch.float16, "memory_format": torch.channels_last}
    model, halves = model.to(**half), torch.tensor(images).to(**half)
    return alternate({"oprkit": Replay([network.run]), "torch": Replay([lambda: model(halves)])})


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {', '.join(CONFIGS)}")
    parser.add_argument("--batch", type=int, default=64)
    options = parser.parse_args()
    if set(options.names) - CONFIGS.keys() or options.batch < 1:
        parser.error(f"the networks are {', '.join(CONFIGS)}, and --batch must be at least 1")
    torch.backends.cudnn.benchmark = True
    print(f"{torch.cuda.get_device_name()}, batch {options.batch}, µs")
    with torch.cuda.stream(torch.cuda.Stream()):
        for name in options.names or CONFIGS:
            ours, theirs = compare(name, options.batch).values()
            print(f"{name:14} oprkit int8 {ours:8.1f}   PyTorch float16 {theirs:8.1f}   {theirs / ours:.2f}x")


if __name__ == "__main__":
    main()
