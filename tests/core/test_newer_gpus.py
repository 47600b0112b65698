"""GPUs that the installed NVRTC has no target for."""

import re
from dataclasses import replace

import pytest

from oprkit.handle.cuda import nvrtc
from oprkit.testing import Checker, OfflineHandle, load_specs

NVRTC_12_6 = (75, 80, 86, 87, 89, 90)
NVRTC_12_8 = (*NVRTC_12_6, 100, 101, 120)
# No NVRTC knows it, so it gets the PTX of compute_90, which an H100 runs too.
UNKNOWN_SM = 99
SAMPLE = {
    "FusedAttnForward-everything-float16": "mma",
    "FusedAttnBackward-dbias-everything-float16": "mma",
    "DecodeAttn-plain-paged": "split_kv",
    "ConvBiasForward-nhwc-groups-48": "dp4a",
}


def first_case(prefix):
    return next(case for case in load_specs() if str(case).startswith(prefix))


@pytest.mark.parametrize(
    ("known", "arch", "target"),
    [
        (NVRTC_12_6, "sm_90a", "sm_90a"),
        (NVRTC_12_6, "sm_100", "compute_90"),
        (NVRTC_12_6, "sm_120", "compute_90"),
        (NVRTC_12_8, "sm_103", "compute_101"),
        (NVRTC_12_8, "sm_120", "sm_120"),
        (NVRTC_12_8, "sm_121", "compute_120"),
    ],
)
def test_the_target_is_the_gpu_or_the_newest_portable_one(monkeypatch, known, arch, target):
    monkeypatch.setattr(nvrtc, "known_targets", lambda: known)
    assert nvrtc.target_for(arch) == target


@pytest.mark.usefixtures("needs_nvrtc")
@pytest.mark.parametrize(("prefix", "algorithm"), SAMPLE.items())
def test_kernels_compile_to_portable_ptx(prefix, algorithm):
    handle, case = OfflineHandle(), first_case(prefix)
    handle.gpu = replace(handle.gpu, sm=UNKNOWN_SM)
    operator = handle.create_operator(case.operator, **case.param)
    operator.execution_policy = algorithm
    operator.plan(**case.layouts())
    assert {re.search(rb"^\.target (\w+)", kernel._cubin, re.MULTILINE)[1] for kernel in handle.kernels} == {b"sm_90"}


@pytest.mark.parametrize(("prefix", "algorithm"), SAMPLE.items())
def test_the_driver_compiles_and_runs_that_ptx(cuda_handle, monkeypatch, prefix, algorithm):
    if cuda_handle.gpu.sm < 90:
        pytest.skip("the PTX needs sm_90 or newer")
    case, kernels, load = first_case(prefix), [], cuda_handle.load_kernel

    def load_and_keep(*args, **constants):
        kernels.append(load(*args, **constants))
        return kernels[-1]

    cuda_handle.gpu = replace(cuda_handle.gpu, sm=UNKNOWN_SM)
    monkeypatch.setattr(cuda_handle, "load_kernel", load_and_keep)
    Checker(cuda_handle, case.operator, tolerance=case.tolerance, **case.param).check(algorithm, **case.arguments())
    assert {b".target sm_90\n" in kernel._cubin for kernel in kernels} == {True}
