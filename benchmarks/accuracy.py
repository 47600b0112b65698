"""The error of attention and its gradients against float64, beside the peers': python benchmarks/accuracy.py"""

from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from prefill import torch_attention
from torch import Tensor
from torch.nn.attention import SDPBackend

import oprkit as ok

SHAPE = (1, 2048, 4, 128)
RESULTS = ("out", "dq", "dk", "dv")


def through_torch(backend: SDPBackend, diff: Tensor, *qkv: Tensor) -> list[Tensor]:
    q, k, v = (each.detach().requires_grad_() for each in qkv)
    out = torch_attention(backend, q, k, v, causal=False)
    return [out.detach(), *torch.autograd.grad(out, (q, k, v), diff)]


def through_oprkit(handle: ok.Handle, algorithm: str, diff: Tensor, *qkv: Tensor) -> list[Tensor]:
    forward, backward = handle.create_operator("FusedAttnForward"), handle.create_operator("FusedAttnBackward")
    forward.execution_policy = backward.execution_policy = algorithm
    result = forward(*qkv)
    gradients = backward(diff, *qkv, out=result.out, lse=result.lse)
    return [torch.from_dlpack(each) for each in (result.out, gradients.dq, gradients.dk, gradients.dv)]


def main() -> None:
    handle = ok.create_handle("cuda")
    contenders: dict[str, Callable[..., list[Tensor]]] = {
        "oprkit.wgmma": partial(through_oprkit, handle, "wgmma"),
        "oprkit.mma": partial(through_oprkit, handle, "mma"),
        "cudnn": partial(through_torch, SDPBackend.CUDNN_ATTENTION),
        "fa2": partial(through_torch, SDPBackend.FLASH_ATTENTION),
    }
    in_float32 = {
        "oprkit.mma": contenders["oprkit.mma"],
        "efficient": partial(through_torch, SDPBackend.EFFICIENT_ATTENTION),
        "unfused": partial(through_torch, SDPBackend.MATH),
    }
    torch.manual_seed(0)
    print(f"{'dtype':16}{'deviation':11}{'contender':14}" + "".join(f"{name:>10}" for name in RESULTS))
    for dtype, deviation in product((torch.bfloat16, torch.float16, torch.float32), (1, 3)):
        inputs = [(scale * torch.randn(SHAPE, device="cuda")).to(dtype) for scale in (1, deviation, 1, 1)]
        exact = through_torch(SDPBackend.MATH, *(each.double() for each in inputs))
        for name, contender in (in_float32 if dtype == torch.float32 else contenders).items():
            errors = ((x - y).norm() / y.norm() for x, y in zip(contender(*inputs), exact, strict=True))
            print(f"{dtype!s:16}{deviation:<11}{name:14}" + "".join(f"{error.item():10.3g}" for error in errors))


if __name__ == "__main__":
    main()
