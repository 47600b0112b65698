"""The `between-convs` cases: PoolingForward, TypeCvt and Add, against a plain copy that moves as many bytes."""

from functools import partial
from typing import Any

import numpy as np
import torch
from ours import run_step, selected_policy
from timing import Algorithms, Call, Workload, input_sets

import oprkit as ok

_DTYPES = {
    "qint8": ok.QuantizedS8(0.05, -19),
    "quint8": ok.Quantized8Asymm(0.07, 120),
    "float16": ok.float16,
    "float32": ok.float32,
}


def _draw(shape: tuple[int, ...], dtype: ok.DType) -> torch.Tensor:
    values = torch.randint(-128, 128, shape, device="cuda", dtype=torch.int8)
    return (values if dtype.is_quantized else values / 16).to(getattr(torch, dtype.storage.name))


def workload(operator: str, shape: list[int], src: str, dst: str, **param: Any) -> Workload:
    kind, source, target = getattr(ok, operator), _DTYPES[src], _DTYPES[dst]
    reference = ok.create_handle("cpu").create_operator(kind, **param)
    result = reference.deduce_layout(*[ok.TensorLayout(shape, source)] * len(kind.inputs), dst=target)["dst"]
    work = len(kind.inputs) * ok.TensorLayout(shape, source).nbytes + result.nbytes
    sets = [
        [*(_draw(tuple(shape), source) for _ in kind.inputs), _draw(result.shape, target)] for _ in input_sets(work)
    ]
    plain = torch.randint(256, (work // 2,), device="cuda", dtype=torch.uint8)

    def ours(handle: ok.Handle) -> Algorithms:
        own, dtypes = handle.create_operator(kind, **param), [*[source] * len(kind.inputs), target]
        arguments = [dict(zip((*kind.inputs, "dst"), map(handle.tensor, each, dtypes), strict=True)) for each in sets]

        def calls(name: str) -> list[Call]:
            own.execution_policy = selected_policy(own, arguments[0], name)
            steps = [own.plan(**each).bind(**each) for each in arguments]
            return [partial(run_step, step, each[-1]) for step, each in zip(steps, sets, strict=True)]

        return Algorithms(lambda: [info.name for info in own.get_all_algorithms_info(**arguments[0])], calls)

    def copies() -> list[Call]:
        return [partial(torch.empty_like(plain).copy_, plain.clone()) for _ in sets]

    def error(out: torch.Tensor) -> float:
        """On the last image."""
        if out.ndim == 1:
            return float(not torch.equal(out, plain))
        last = (reference.handle.tensor(x[-1:].cpu().numpy(), source) for x in sets[0][:-1])
        expected = reference(*last, dst=target).dst.numpy()
        return float(np.abs(out[-1:].cpu().double().numpy() - expected).max())

    return Workload(work, error, ours, {"copy": copies})
