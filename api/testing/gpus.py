"""The GPUs that a handle can answer for, or pose as."""

from dataclasses import replace

from ..handle.cuda.handle import Gpu
from ..handle.errors import ArgumentError, UnknownNameError, unknown_name

GPUS = {
    "sm_80": Gpu("A100", 80, 108, 163 << 10, 40 << 20),
    "sm_86": Gpu("A10", 86, 72, 99 << 10, 6 << 20),
    "sm_89": Gpu("L4", 89, 58, 99 << 10, 48 << 20),
    "sm_90": Gpu("H100", 90, 132, 227 << 10, 50 << 20),
    "sm_100": Gpu("B200", 100, 148, 227 << 10, 126 << 20),
    "sm_120": Gpu("RTX 5090", 120, 170, 99 << 10, 96 << 20),
}


def gpu_of(target: object) -> Gpu:
    if not isinstance(target, str) or target not in GPUS:
        raise UnknownNameError(unknown_name("target", target, GPUS))
    return GPUS[target]


def pose(real: Gpu, target: Gpu, real_size: bool) -> Gpu:
    """What algorithms are told. Tuned results are kept under its name, and so apart from those of either GPU."""
    if real_size:
        spare = real.shared_bytes - target.shared_bytes
        target = replace(target, sm_count=real.sm_count, l2_bytes=real.l2_bytes, unoffered_shared_bytes=spare)
    if obstacle := _obstacle(real, target):
        raise ArgumentError(f"the {real.name} (sm_{real.sm}) cannot pose as sm_{target.sm}: {obstacle}")
    return replace(target, name=f"{real.name} posing as sm_{target.sm}")


def _obstacle(real: Gpu, target: Gpu) -> str | None:
    if target.sm > real.sm:
        return "it cannot run the PTX of a newer GPU"
    if target.arch.endswith("a") and target.sm != real.sm:
        return f"the PTX of {target.arch} runs on no other GPU"
    if target.shared_bytes > real.shared_bytes:
        return f"a block has {real.shared_bytes} bytes of shared memory, and would need {target.shared_bytes}"
    # Blocks that wait for one another must all be running.
    if target.sm_count > real.sm_count:
        return f"it has {real.sm_count} SMs, and would need {target.sm_count}; real_size=True keeps its own count"
    return None
