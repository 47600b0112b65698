"""The time to compile each large kernel, and to load it in a later process: python benchmarks/compiling.py"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import oprkit as ok
from oprkit.handle.cuda.handle import CudaHandle

HALF, INT8 = ok.bfloat16, ok.QuantizedS8(1)


def problems() -> dict[str, tuple[str, dict[str, Any], dict[str, Any]]]:
    q, lse = ok.TensorLayout((2, 1024, 8, 128), HALF), ok.TensorLayout((2, 8, 1024), ok.float32)
    qkv, bias = dict.fromkeys("qkv", q), {"bias": ok.TensorLayout((1024, 1024), HALF)}
    gradients = qkv | {"diff": q, "out": q, "lse": lse}
    step = {"q": ok.TensorLayout((2, 1, 32, 128), HALF), "cache_seqlens": ok.TensorLayout((2,), ok.int32)}
    serving = qkv | {"q": ok.TensorLayout((100, 32, 128), HALF), "cu_seqlens_q": ok.TensorLayout((3,), ok.int32)}
    serving |= {"seqlens_k": step["cache_seqlens"], "page_table": ok.TensorLayout((2, 1), ok.int32)}
    image = {"src": ok.TensorLayout((64, 14, 14, 256), INT8), "filter": ok.TensorLayout((256, 3, 3, 256), INT8)}
    functions = {"score_mod": lambda s, b, h, i, j, by_distance: 30 * np.tanh(s / 30) + by_distance[h, i - j]}
    functions["mask_mod"] = lambda b, h, i, j, ids: (ids[b, i] == ids[b, j]) & (j <= i)
    tables = {"by_distance": ok.TensorLayout((8, 2048), ok.float32), "ids": ok.TensorLayout((2, 1024), ok.int32)}
    return {
        "prefill": ("FusedAttn", {}, qkv),
        "prefill with a bias": ("FusedAttn", {}, qkv | bias),
        "prefill with a bias and dropout": ("FusedAttn", {"dropout_prob": 0.1}, qkv | bias),
        "backward": ("FusedAttnBackward", {}, gradients),
        "backward with a bias": ("FusedAttnBackward", {}, gradients | bias),
        "prefill with functions": ("FusedAttn", functions, qkv | {"tables": tables}),
        "backward with functions": ("FusedAttnBackward", functions, gradients | {"tables": tables}),
        "decode": ("DecodeAttn", {}, step | {"k_cache": q, "v_cache": q}),
        "serving step": ("FusedAttn", {"causal": True}, serving),
        "conv": ("ConvBias", {"format": "NHWC"}, image | {"dst": INT8}),
    }


def time_kernels(heading: str) -> None:
    """Each from its source, or from the cache on disk, to a function on the GPU."""
    load, times = CudaHandle.load_kernel, []

    def timed(handle: CudaHandle, path: Path, entry: str, **constants: Any) -> Any:
        start = time.perf_counter()
        kernel = load(handle, path, entry, **constants)
        assert kernel._function
        times.append(1e3 * (time.perf_counter() - start))
        return kernel

    CudaHandle.load_kernel = timed
    handle = ok.create_handle("cuda")
    print(f"{heading:34}{'kernels':>8}{'slowest, ms':>13}{'all, ms':>10}")
    for label, (name, param, layouts) in problems().items():
        times.clear()
        handle.create_operator(name, **param).plan(**layouts)
        print(f"{label:34}{len(times):8}{max(times):13.0f}{sum(times):10.0f}", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        # NVRTC has a cache of its own, which would hide the first compile.
        environment = os.environ | {"OPRKIT_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
        for heading in ("First process", "Later process"):
            subprocess.run([sys.executable, __file__, heading], env=environment, check=True)


if __name__ == "__main__":
    time_kernels(sys.argv[1]) if sys.argv[1:] else main()
