"""A GPU that poses as another. Most of these run on an H100 that is not there."""

import json
import threading
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
from helpers import qkv
from typer.testing import CliRunner

import oprkit as ok
from oprkit.cli import app
from oprkit.functional import calls
from oprkit.handle import create
from oprkit.handle.cuda import kernel, launch, nvrtc
from oprkit.handle.registry import registry
from oprkit.opr.core.tuning.cuda_rig import CudaRig
from oprkit.testing import Checker, OfflineHandle, PosingHandle, load_specs, posed_kernel, posing, posing_as
from oprkit.testing.gpus import GPUS
from oprkit.testing.run_case import check_availability

pytest_plugins = ["pytester"]

HEADS = ok.TensorLayout((1, 64, 2, 64), ok.float16)
STATIC_BYTES = 4096
SOURCE = f"""
struct Params {{
  int* arch;
}};
extern "C" __global__ void probe(const __grid_constant__ Params p) {{
  __shared__ volatile int words[{STATIC_BYTES // 4}];
  words[threadIdx.x] = __CUDA_ARCH__;
  __syncthreads();
  *p.arch = words[31 - threadIdx.x];
}}
"""


@pytest.fixture
def source(tmp_path):
    (tmp_path / "probe.cuh").write_text(SOURCE)
    return tmp_path / "probe.cuh"


@pytest.fixture
def machine(monkeypatch):
    """Handles open on its `gpu`, and load kernels that they cannot run."""
    found = SimpleNamespace(gpu=GPUS["sm_90"], cuda=13000)

    def open_handle(self, device, stream=None):
        ok.Handle.__init__(self, device, stream)
        self.gpu, self._context = found.gpu, MagicMock()

    driver = MagicMock(**{"cuFuncGetAttribute.return_value": (0, STATIC_BYTES)})
    for name in ("cuModuleLoadData", "cuModuleGetFunction", "cuFuncSetAttribute"):
        getattr(driver, name).return_value = (0, 1)
    monkeypatch.setattr(ok.CudaHandle, "__init__", open_handle)
    monkeypatch.setattr(ok.CudaHandle, "poll", lambda self: None)
    monkeypatch.setattr(nvrtc, "version", lambda: "13.0 (1 bytes)")
    monkeypatch.setattr(nvrtc, "compile_source", lambda source, name, arch: nvrtc.Binary(arch.encode(), ""))
    monkeypatch.setattr(kernel, "api", lambda: driver)
    monkeypatch.setattr(kernel, "context_of", lambda ordinal: MagicMock())
    monkeypatch.setattr(launch, "library", MagicMock())
    monkeypatch.setattr(posed_kernel, "_load", posed_kernel.PosedKernel)
    for module in (create, posing):
        monkeypatch.setattr(module, "driver_version", lambda: found.cuda)
    for name in ("_handles", "_dispatchers"):
        monkeypatch.setattr(calls, name, {})
    return found


@pytest.mark.usefixtures("machine")
def test_it_is_described_as_the_target_or_keeps_its_size():
    name = "H100 posing as sm_86"
    assert PosingHandle("sm_86").gpu == replace(GPUS["sm_86"], name=name)
    assert PosingHandle("sm_86", real_size=True).gpu == ok.Gpu(name, 86, 132, 99 << 10, 50 << 20, 128 << 10)
    for real_size in (False, True):
        offline = OfflineHandle("sm_86", posed_by="sm_90", real_size=real_size)
        assert offline.gpu == PosingHandle("sm_86", real_size=real_size).gpu


@pytest.mark.parametrize(
    ("real", "target", "words"),
    [
        ("sm_90", "sm_100", r"H100 \(sm_90\) cannot pose as sm_100: it cannot run the PTX of a newer GPU"),
        ("sm_100", "sm_90", "the PTX of sm_90a runs on no other GPU"),
        ("sm_120", "sm_80", "101376 bytes of shared memory, and would need 166912"),
        ("sm_89", "sm_86", "58 SMs, and would need 72; real_size=True"),
        ("sm_90", "A100", "unknown target 'A100'"),
    ],
)
def test_an_impossible_pose_is_refused_and_never_falls_to_the_cpu(machine, real, target, words):
    machine.gpu = GPUS[real]
    with pytest.raises(ValueError, match=words), posing_as(target):
        ok.create_handle()
    with pytest.raises(ValueError, match=words):
        OfflineHandle(target, posed_by=real)


def test_what_posing_needs_is_named(machine, monkeypatch):
    with pytest.raises(ok.ArgumentError, match="only a GPU can pose"):
        PosingHandle("sm_80", "cpu")
    with pytest.raises(ok.ArgumentTypeError, match="real_size is 132"):
        PosingHandle("sm_80", real_size=132)
    with pytest.raises(ok.ArgumentError, match="posed_by names none"):
        OfflineHandle("sm_80", real_size=True)
    monkeypatch.setattr(nvrtc, "version", lambda: "13.2 (1 bytes)")
    with pytest.raises(ok.DeviceError, match=r"no newer than the driver's CUDA 13\.0.*it is 13\.2"):
        PosingHandle("sm_80")
    machine.cuda = None
    with pytest.raises(ok.DeviceError, match="needs an NVIDIA driver"):
        PosingHandle("sm_80")


@pytest.mark.usefixtures("machine")
@pytest.mark.parametrize(("target", "ptx"), [("sm_86", b"compute_86"), ("sm_90", b"compute_90a")])
def test_a_launch_is_of_ptx_within_the_targets_shared_memory_and_does_not_start_early(source, target, ptx):
    probe, room = PosingHandle(target).load_kernel(source, "probe"), GPUS[target].shared_bytes - STATIC_BYTES
    assert probe._cubin == ptx
    assert not probe.bind(1, 32, shared_bytes=room, starts_early=True, arch=0)._starts_early
    with pytest.raises(ok.DeviceError, match=f"probe asks for {room + STATIC_BYTES + 1} bytes.*on {target}"):
        probe.bind(1, 32, shared_bytes=room + 1, arch=0)
    probe.bind(0, 32, shared_bytes=room + 1, arch=0)


@pytest.mark.usefixtures("machine")
def test_it_has_no_vendor_algorithms_and_its_own_tuned_results():
    handle = PosingHandle("sm_90")
    matrix = ok.TensorLayout((64, 64), ok.float16)
    assert "posing" in handle.create_operator("FusedAttn").explain(HEADS, HEADS, HEADS)["cudnn"].reason
    assert "posing" in handle.create_operator("MatrixMul").explain(matrix, matrix)["cublaslt"].reason
    handles = [ok.CudaHandle(handle.device), handle, PosingHandle("sm_80"), PosingHandle("sm_80", real_size=True)]
    assert len({CudaRig(each).device_name() for each in [*handles, OfflineHandle("sm_80")]}) == 5


@pytest.mark.usefixtures("machine")
def test_every_new_handle_poses_within_the_block_and_the_old_ones_return():
    def serving():
        like = ok.Tensor(256, HEADS, ok.Device("cuda"))
        assert calls.dispatcher_at(like, 0).handle is ok.functional.shared_handle("cuda")
        return ok.functional.shared_handle("cuda")

    real, cpu, seen = serving(), ok.functional.shared_handle("cpu"), []
    with posing_as("sm_80"):
        outer = serving()
        with pytest.raises(KeyError), posing_as("sm_86", real_size=True):
            (thread := threading.Thread(target=lambda: seen.extend([ok.create_handle(), serving()]))).start()
            thread.join()
            raise KeyError
        assert serving() is outer and ok.functional.shared_handle("cpu") is cpu
    assert [(each.gpu.sm, each.gpu.sm_count) for each in (outer, *seen)] == [(80, 108), (86, 132), (86, 132)]
    assert serving() is real and not ok.create_handle("cuda").is_posing


@pytest.mark.usefixtures("machine")
def test_pytest_skips_what_the_pose_rules_out_even_under_require_gpu(pytester):
    case = 'a: {q: &x "float16[1,8,1,64]", k: *x, v: *x, available: [wgmma, cudnn]}'
    pytester.makefile(".yaml", my=f"version: 1\nFusedAttn:\n  cases:\n    {case}")
    pytester.makepyfile(
        """
        from oprkit.testing import generate_tests
        test_specs = generate_tests("my.yaml", ["wgmma", "cudnn"])
        def test_fixture(cuda_handle):
            assert cuda_handle.gpu.sm == 86
        """
    )
    options = ("-p", "oprkit.testing.pytest_plugin", "--require-gpu", "--pose-as")
    result = pytester.runpytest_inprocess(*options, "sm_86")
    result.assert_outcomes(passed=1, skipped=2)
    result.stdout.fnmatch_lines(["oprkit: the GPU poses as sm_86"])
    pytester.runpytest_inprocess(*options, "sm_120").stderr.fnmatch_lines(["*--pose-as: *cannot pose as sm_120*"])


@pytest.mark.usefixtures("machine")
def test_oprkit_check_poses():
    words = ["check", "--match", "FusedAttnForward-float32-heads-4", "--algorithm", "wgmma", "--pose-as"]
    assert "1 skipped on cuda:0, posing as sm_89" in CliRunner().invoke(app, [*words, "sm_89"]).output
    assert json.loads(CliRunner().invoke(app, [*words, "sm_89", "--json"]).stdout)["pose_as"] == "sm_89"
    refused = CliRunner().invoke(app, [*words, "sm_89", "--device", "cpu"])
    assert refused.exit_code == 1 and "only a GPU can pose" in refused.output


@pytest.mark.parametrize("target", ["sm_80", "sm_86"])
def test_algorithms_are_available_as_the_specs_say_under_each_limit_of_shared_memory(target):
    handle = OfflineHandle(target, posed_by="sm_90")
    for case in (case for case in load_specs() if not case.refused):
        stated = {*case.available, *case.unavailable}
        for each in registry.algorithms(case.operator, "cuda"):
            if each.name in stated and each.is_supported(handle):
                check_availability(handle, case, each.name)


@pytest.mark.usefixtures("needs_nvrtc")
@pytest.mark.parametrize(("target", "ptx"), [("sm_80", b"sm_80"), ("sm_89", b"sm_89"), ("sm_90", b"sm_90a")])
def test_an_offline_handle_compiles_the_targets_ptx(source, target, ptx):
    assert b".target %s\n" % ptx in OfflineHandle(target, posed_by="sm_90").load_kernel(source, "probe")._cubin
    assert OfflineHandle(target).load_kernel(source, "probe")._cubin.startswith(b"\x7fELF")


@pytest.fixture
def can_pose(cuda_handle):
    if cuda_handle.gpu.sm < 89 and not cuda_handle.is_posing:
        pytest.skip("the PTX needs sm_89 or newer")


@pytest.mark.usefixtures("can_pose")
@pytest.mark.parametrize("target", ["sm_86", "sm_89"])
def test_the_gpu_runs_the_targets_code_up_to_its_limit(source, target):
    handle = PosingHandle(target, real_size=True)
    probe, arch = handle.load_kernel(source, "probe"), handle.tensor(np.zeros(1, np.int32))
    room = GPUS[target].shared_bytes - STATIC_BYTES
    with handle.activate():
        probe.bind(1, 32, shared_bytes=room, arch=arch)(0)
    handle.synchronize()
    assert arch.numpy().tolist() == [10 * GPUS[target].sm]
    with pytest.raises(ok.DeviceError, match="bytes of shared memory"):
        probe.bind(1, 32, shared_bytes=room + 1, arch=arch)


@pytest.mark.usefixtures("can_pose")
def test_the_functions_and_tuning_pose_on_the_gpu(cache):
    arrays = qkv()
    with posing_as("sm_86", real_size=True):
        handle = ok.functional.shared_handle("cuda")
        expected = Checker(handle, "FusedAttn").check("mma", **arrays)["mma"]["out"]
        tensors = {name: handle.tensor(array) for name, array in arrays.items()}
        assert np.array_equal(ok.functional.attention(**tensors).numpy(), expected)
        handle.create_operator("FusedAttn").tune(**tensors, algorithms=["mma"])
    assert ["posing as sm_86" in record.device for record in cache.records()] == [True]
