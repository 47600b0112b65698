"""The `relayout` cases: RelayoutFormat, against a plain copy that moves as many bytes."""

from functools import partial

import torch
from ours import run_step
from timing import Call, Workload, input_sets

import oprkit as ok

_DTYPES = {
    "qint8": (torch.int8, ok.QuantizedS8(1)),
    "float16": (torch.float16, ok.float16),
    "float32": (torch.float32, ok.float32),
}


def _in_format(nchw: torch.Tensor, name: str) -> torch.Tensor:
    if name == "NCHW4":
        padded = torch.nn.functional.pad(nchw, (0, 0, 0, 0, 0, -nchw.shape[1] % 4))
        return padded.unflatten(1, (-1, 4)).movedim(2, -1).contiguous()
    return nchw.movedim(1, -1).contiguous() if name == "NHWC" else nchw


def workload(handle: ok.Handle, mode: str, dtype: str, batch: int, channels: int, size: int) -> Workload:
    storage, label = _DTYPES[dtype]
    nchw = torch.randint(-127, 128, (batch, channels, size, size), device="cuda", dtype=torch.int8).to(storage)
    src, expected = (_in_format(nchw, name) for name in mode.split("_"))
    work = src.nbytes + expected.nbytes
    sets = [(src.clone(), torch.empty_like(expected)) for _ in input_sets(work // 2)]
    plain = torch.randint(256, (work // 2,), device="cuda", dtype=torch.uint8)

    operator = handle.create_operator("RelayoutFormat", mode=mode, oc=channels)
    arguments = [{"src": handle.tensor(x, label), "dst": handle.tensor(y, label)} for x, y in sets]

    def ours(name: str) -> list[Call]:
        operator.execution_policy = name
        steps = [operator.plan(**each).bind(**each) for each in arguments]
        return [partial(run_step, step, out.fill_(-128)) for step, (_, out) in zip(steps, sets, strict=True)]

    def copies() -> list[Call]:
        return [partial(torch.empty_like(plain).copy_, plain.clone()) for _ in sets]

    def error(out: torch.Tensor) -> float:
        return float(not torch.equal(out, plain if out.ndim == 1 else expected))

    names = [finding.name for finding in operator.explain(**arguments[0]) if finding.info]
    return Workload(work, error, {name: partial(ours, name) for name in names}, {"copy": copies})
