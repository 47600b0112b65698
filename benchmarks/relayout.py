"""The `relayout` cases: RelayoutFormat, against a plain copy that moves as many bytes."""

from functools import partial

import torch
from checkout import library_of
from ours import run_step, selected_policy
from timing import Algorithms, Call, Workload, input_sets

import oprkit as ok

_STORAGE = {"qint8": torch.int8, "float16": torch.float16, "float32": torch.float32}


def _in_format(nchw: torch.Tensor, name: str) -> torch.Tensor:
    if name == "NCHW4":
        padded = torch.nn.functional.pad(nchw, (0, 0, 0, 0, 0, -nchw.shape[1] % 4))
        return padded.unflatten(1, (-1, 4)).movedim(2, -1).contiguous()
    return nchw.movedim(1, -1).contiguous() if name == "NHWC" else nchw


def workload(mode: str, dtype: str, batch: int, channels: int, size: int) -> Workload:
    storage = _STORAGE[dtype]
    nchw = torch.randint(-127, 128, (batch, channels, size, size), device="cuda", dtype=torch.int8).to(storage)
    src, expected = (_in_format(nchw, name) for name in mode.split("_"))
    work = src.nbytes + expected.nbytes
    sets = [(src.clone(), torch.empty_like(expected)) for _ in input_sets(work // 2)]
    plain = torch.randint(256, (work // 2,), device="cuda", dtype=torch.uint8)

    def ours(handle: ok.Handle) -> Algorithms:
        operator = handle.create_operator("RelayoutFormat", mode=mode, oc=channels)
        label = library_of(handle).QuantizedS8(1) if dtype == "qint8" else None
        arguments = [{"src": handle.tensor(x, label), "dst": handle.tensor(y, label)} for x, y in sets]

        def calls(name: str) -> list[Call]:
            operator.execution_policy = selected_policy(operator, arguments[0], name)
            steps = [operator.plan(**each).bind(**each) for each in arguments]
            return [partial(run_step, step, out.fill_(-128)) for step, (_, out) in zip(steps, sets, strict=True)]

        return Algorithms(lambda: [info.name for info in operator.get_all_algorithms_info(**arguments[0])], calls)

    def copies() -> list[Call]:
        return [partial(torch.empty_like(plain).copy_, plain.clone()) for _ in sets]

    def error(out: torch.Tensor) -> float:
        return float(not torch.equal(out, plain if out.ndim == 1 else expected))

    return Workload(work, error, ours, {"copy": copies})
