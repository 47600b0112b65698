"""Run a quantised ONNX model on oprkit, checked against ONNX Runtime.

    python examples/onnx_int8.py MODEL.onnx [--device cpu|cuda] [--images FILE...] [--batch N] [--no-fusion]

MODEL takes RGB images in NCHW, and is in QDQ form or has QLinearConv nodes; quantize_onnx.py makes one. Residual sums
and activations are fused into the convolutions, and on a GPU the model is one CUDA graph.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from int8.comparison import compare_layers, run_reference
from int8.fusion import fuse
from int8.layers import UnsupportedModelError
from int8.network import Network
from int8.photographs import FOR_TESTING, as_batch, bundled
from int8.reader import input_shape, read_model

import oprkit as ok

SIDE = 224
GPU_BATCH = 64
GPU_REPEATS = 100


def seconds_a_run(handle: ok.Handle, run: Callable[[], None]) -> float:
    for repeats in (1,) if handle.device.kind == "cpu" else (GPU_REPEATS, GPU_REPEATS):  # the first round warms up
        handle.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        handle.synchronize()
    return (time.perf_counter() - start) / repeats


def check_layers(network: Network, reference: dict[str, np.ndarray]) -> list[str]:
    """A complaint for each layer that is more than a step from ONNX Runtime's."""
    found = compare_layers(network, reference)
    print("Fed ONNX Runtime's inputs:")
    for kind, rounds_twice in (("layers", False), ("fused layers, which round twice,", True)):
        if some := [each for each in found if ("inner_scale" in each.layer.param) == rounds_twice]:
            steps, percent = max(each.steps for each in some), 100 * max(each.share for each in some)
            print(f"{len(some):6}  {kind} differ in up to {percent:.2g}% of their values, by {steps:.0f} at most")
    return [f"{x.layer.nodes[0]} is off by {x.steps:.0f} steps." for x in found if not x.steps <= x.allowed]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--device", help="default: the GPU, if there is one")
    parser.add_argument("--images", nargs="+", type=Path, metavar="FILE", help="default: five from scikit-image")
    parser.add_argument("--batch", type=int, help=f"repeat the photographs to fill it (default on a GPU: {GPU_BATCH})")
    parser.add_argument("--no-fusion", action="store_true", help="run each node by itself")
    options = parser.parse_args()
    if options.batch is not None and options.batch < 1:
        parser.error("--batch must be at least 1")
    try:
        handle, file, paths = (
            ok.create_handle(options.device),
            onnx.load(options.model),
            options.images or bundled(FOR_TESTING),
        )
        fixed_batch, channels, *sides = input_shape(file)[1]
        batch = options.batch or fixed_batch or max(len(paths), GPU_BATCH * (handle.device.kind == "cuda"))
        if channels not in (0, 3) or fixed_batch not in (0, batch):
            raise ValueError(f"it takes [{fixed_batch or 'N'}, {channels}, H, W], and not {batch} RGB images")
        paths = paths[:batch]
        photographs = as_batch(paths, *(side or SIDE for side in sides))
        images = photographs[np.arange(batch) % len(paths)]
        checked = images if fixed_batch else photographs
        model, small = (read_model(file, each.shape) for each in (images, checked))
        model, small = (model, small) if options.no_fusion else (fuse(model), fuse(small))
        if not model.layers:
            raise ValueError("it has no layers")
        reference = run_reference(file, small, checked)
    except UnsupportedModelError as error:
        parser.exit(2, f"{parser.prog}: {options.model}: {error}\n")
    except (OSError, ValueError, DecodeError, onnx.checker.ValidationError, ok.OprkitError) as error:
        parser.exit(2, f"{parser.prog}: {options.model}: {' '.join(str(error).split())}\n")

    complaints = check_layers(Network(handle, small), reference)
    network = Network(handle, model)
    network.write(model.input, images)
    seconds = seconds_a_run(handle, network.capture())
    print(f"\n{len(file.graph.node)} nodes run as {len(network.steps)} calls:")
    print("\n".join(f"{count:6}  {name}" for name, count in network.algorithms.items()))
    print(f"{batch / seconds:,.1f} images a second on {handle.device}, at batch {batch}.\n")

    print(f"{'Photograph':24} {'ONNX Runtime':>12} {'oprkit':>8}  Correlation of the outputs")
    name, results = next(iter(network.results().items()))
    for path, theirs, ours in zip(paths, reference[name], results, strict=False):
        theirs, ours = theirs.ravel(), ours.ravel()
        # int8 logits have ties, and a class that is top in both agrees.
        shared = np.flatnonzero((theirs == theirs.max()) & (ours == ours.max()))
        tops = (shared[0], shared[0]) if shared.size else (theirs.argmax(), ours.argmax())
        print(f"{path.name:24} {tops[0]:12} {tops[1]:8}  {np.corrcoef(theirs, ours)[0, 1]:.4f}")
        complaints += [f"The top class differs for {path.name}."] * (not shared.size)
    if complaints:
        raise SystemExit("\n".join(complaints))
    print("Every rounding is within one step, and every top class matches.")


if __name__ == "__main__":
    main()
