"""The host's time for one small attention call, and its memory over new shapes: python benchmarks/overhead.py"""

import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import cupy
import torch
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

import oprkit as ok
from oprkit.torch import attention as our_attention
from oprkit.torch import scaled_dot_product_attention as our_sdpa
from oprkit.torch.vllm_flash_attn import flash_attn_varlen_func

_CALLS, _ROUNDS = 300, 15  # few enough calls that the driver's queue never fills
_FRESH = _CALLS * _ROUNDS
_SHAPES_FOR_MEMORY = 20_000
_LAYERS = 32

Call = Callable[[], object]


def microseconds(calls: Iterator[Call]) -> float:
    chosen = list(itertools.islice(calls, _CALLS))
    torch.cuda.synchronize()
    start = time.perf_counter()
    for call in chosen:
        call()
    return 1e6 * (time.perf_counter() - start) / _CALLS


def tensors(batch: int = 1, tokens: int = 64) -> dict[str, torch.Tensor]:
    return {name: torch.randn(batch, tokens, 2, 64, device="cuda", dtype=torch.half) for name in ("q", "k", "v", "out")}


def heads_first(given: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    return [given[name].transpose(1, 2) for name in "qkv"]


def repeated(handle: ok.Handle) -> dict[str, Call]:
    attention, given = handle.create_operator("FusedAttnForward", causal=True), tensors()
    arrays, inputs = {name: cupy.from_dlpack(x) for name, x in given.items()}, [given[name] for name in "qkv"]
    plan, outs = (
        attention.plan(**given, lse=None),
        itertools.cycle([torch.empty_like(inputs[0]) for _ in range(_CALLS)]),
    )
    leaves, diff = [x.detach().requires_grad_() for x in heads_first(given)], given["out"].transpose(1, 2)

    def both_passes(attend: Callable[..., torch.Tensor]) -> object:
        return torch.autograd.grad(attend(*leaves, is_causal=True), leaves, diff)

    return {
        "bound step, torch": plan.bind(**given),
        "bound step, CuPy": plan.bind(**arrays),
        "repeated exec, torch": partial(attention.exec, **given),
        "repeated exec, CuPy": partial(attention.exec, **arrays),
        "exec at new addresses": lambda: attention.exec(*inputs, out=next(outs)),
        "short call": partial(attention, *inputs),
        "functional.attention": partial(ok.functional.attention, *inputs, causal=True),
        "oprkit's SDPA": partial(our_sdpa, *heads_first(given), is_causal=True),
        "torch's SDPA": partial(torch_sdpa, *heads_first(given), is_causal=True),
        "oprkit's SDPA and backward": partial(both_passes, our_sdpa),
        "torch's SDPA and backward": partial(both_passes, torch_sdpa),
    }


def never_seen(handle: ok.Handle) -> dict[str, Iterator[Call]]:
    """Each call of a row has a number that no earlier one had."""
    attention, numbers = partial(handle.create_operator, "FusedAttnForward", causal=True), list(range(2, 2 + _FRESH))
    random.Random(0).shuffle(numbers)
    small, pool, operator = tensors(), tensors(_FRESH + 2, 16), attention()

    def shaped(batch: int, tokens: int) -> dict[str, torch.Tensor]:
        return {name: x.view(-1, 2, 64)[: batch * tokens].view(batch, tokens, 2, 64) for name, x in pool.items()}

    def quantised(scale: float) -> dict[str, object]:
        return small | paging | dict.fromkeys("kv", handle.tensor(pages, ok.QuantizedS8(scale)))

    pages, table = torch.ones(4, 16, 2, 64, dtype=torch.int8, device="cuda"), torch.arange(4, device="cuda").int()
    paging = {"page_table": table[None], "seqlens_k": table.new_full((1,), 64)}
    sdpa = partial(our_sdpa, is_causal=True)
    return {
        "exec, new token count": (partial(operator.exec, **shaped(1, n)) for n in numbers),
        "exec, new batch size": (partial(operator.exec, **shaped(n, 16)) for n in numbers),
        "exec, new scale": (partial(attention(scale=1 / n).exec, **small) for n in numbers),
        "exec, new quantisation scale": (partial(operator.exec, **quantised(1 / n)) for n in numbers),
        "SDPA, new token count": (partial(sdpa, *heads_first(shaped(1, n))) for n in numbers),
        "SDPA, new batch size": (partial(sdpa, *heads_first(shaped(n, 16))) for n in numbers),
        "SDPA, new scale": (partial(sdpa, *heads_first(small), scale=1 / n) for n in numbers),
    }


def serving_layers() -> dict[str, Iterator[Call]]:
    """Each call has a token count that no earlier one had, and the fp8 pages and the scales of another layer."""
    counts, ints = list(range(2, 2 + _FRESH)), partial(torch.tensor, dtype=torch.int32, device="cuda")
    random.Random(1).shuffle(counts)
    queries = torch.randn(_FRESH + 2, 2, 64, device="cuda", dtype=torch.bfloat16)
    pages = torch.ones(_LAYERS, 2, 64, 16, 1, 64, device="cuda").to(torch.float8_e4m3fn)
    scales, table = torch.rand(_LAYERS, 2, device="cuda") + 0.5, ints([[*range(64)]] * 2)
    offsets, lengths = ints([0, 1, 2]), ints([20, 30])

    def ours(layer: int, count: int) -> Call:
        arrays = {"cu_seqlens_q": offsets, "seqlens_k": lengths, "page_table": table}
        arrays |= {"k_scale": scales[layer, 0], "v_scale": scales[layer, 1]}
        return partial(our_attention, queries[:count], *pages[layer], causal=True, max_seqlen_q=count, **arrays)

    def as_vllm(layer: int, count: int) -> Call:
        arrays = {"seqused_k": lengths, "block_table": table, "out": torch.empty_like(queries[:count])}
        arrays |= {"k_descale": scales[layer, 0].expand(2, 1), "v_descale": scales[layer, 1].expand(2, 1)}
        sizes = count, offsets, 1024
        return partial(flash_attn_varlen_func, queries[:count], *pages[layer], *sizes, causal=True, **arrays)

    rows = {"a serving layer": ours, "the same, as vLLM calls it": as_vllm}
    return {name: map(make, itertools.cycle(range(_LAYERS)), counts) for name, make in rows.items()}


def resident_mebibytes() -> float:
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmRSS"))
    return int(line.split()[1]) / 1024


def memory_growth(handle: ok.Handle) -> float:
    attention, given = handle.create_operator("FusedAttnForward", causal=True), tensors(1, 200)
    before = resident_mebibytes()
    for queries, keys in itertools.product(range(2, 2 + _SHAPES_FOR_MEMORY // 200), range(1, 201)):
        attention.exec(**{name: x[:, : keys if name in "kv" else queries] for name, x in given.items()})
    return resident_mebibytes() - before


def main() -> None:
    handle = ok.create_handle("cuda")
    calls = {name: itertools.repeat(call) for name, call in repeated(handle).items()} | never_seen(handle)
    calls |= serving_layers()
    print(f"{torch.cuda.get_device_name()}; µs a call, as the median and the mean of {_ROUNDS} rounds of {_CALLS}")
    rounds = [[microseconds(each) for each in calls.values()] for _ in range(_ROUNDS)]
    for name, times in zip(calls, zip(*rounds, strict=True), strict=True):
        # The first round loads and may compile the kernels.
        print(f"{name:32}{statistics.median(times):8.1f}{statistics.mean(times[1:]):8.1f}")
    print(f"{_SHAPES_FOR_MEMORY:,} new shapes add {memory_growth(handle):.1f} MiB to the host's memory")


if __name__ == "__main__":
    main()
