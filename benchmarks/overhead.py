"""The host's time for one call of a single-kernel algorithm: python benchmarks/overhead.py"""

import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial

import cupy
import torch

import oprkit as ok
import oprkit.torch

_CALLS, _ROUNDS = 300, 15  # few enough calls that the driver's queue never fills


def microseconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(_CALLS):
        call()
    return 1e6 * (time.perf_counter() - start) / _CALLS


def main() -> None:
    handle = ok.create_handle("cuda")
    attention = handle.create_operator("FusedAttnForward", causal=True)
    tensors = {name: torch.randn(1, 64, 2, 64, device="cuda", dtype=torch.half) for name in ("q", "k", "v", "out")}
    arrays = {name: cupy.from_dlpack(tensor) for name, tensor in tensors.items()}
    plan, inputs = attention.plan(**tensors, lse=None), [tensors[name] for name in "qkv"]
    outs = itertools.cycle([torch.empty_like(tensors["out"]) for _ in range(_CALLS)])
    heads_first = [tensor.transpose(1, 2) for tensor in inputs]
    calls = {
        "bound step, torch": plan.bind(**tensors),
        "bound step, CuPy": plan.bind(**arrays),
        "repeated exec, torch": partial(attention.exec, **tensors),
        "repeated exec, CuPy": partial(attention.exec, **arrays),
        "exec at new addresses, torch": lambda: attention.exec(*inputs, out=next(outs)),
        "short call, torch": partial(attention, *inputs, lse=None),
        "functional.attention, torch": partial(ok.functional.attention, *inputs, causal=True),
        "oprkit's SDPA": partial(oprkit.torch.scaled_dot_product_attention, *heads_first, is_causal=True),
        "torch's SDPA": partial(torch.nn.functional.scaled_dot_product_attention, *heads_first, is_causal=True),
    }
    print(f"{torch.cuda.get_device_name()}, FusedAttnForward on {plan.algorithm}; µs a call")
    rounds = [[microseconds(call) for call in calls.values()] for _ in range(_ROUNDS)]
    for name, times in zip(calls, zip(*rounds, strict=True), strict=True):
        print(f"{name:30}{statistics.median(times):8.1f}")


if __name__ == "__main__":
    main()
