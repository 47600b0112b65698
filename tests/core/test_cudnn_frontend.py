"""The installed cuDNN and its frontend, without a GPU: real graphs and plans, up to the call that would launch.

stand_in_gpu.c takes the driver's place for the whole process, so these run alone, with `-m stand_in`.
"""

import ctypes
import json
import subprocess
import sysconfig
from functools import partial
from pathlib import Path

import pytest

import oprkit as ok
from oprkit.algos.toolkit import cudnn_library
from oprkit.opr.core.memos import memos_of
from oprkit.testing import OfflineHandle

pytestmark = pytest.mark.stand_in

H100 = {
    "deviceVer": 900,
    "deviceName": "NVIDIA H100",
    "driverVer": 13000,
    "multiProcessorCount": 132,
    "maxSharedMemoryPerBlock": 48 << 10,
    "maxSharedMemoryPerBlockOptin": 227 << 10,
    "reservedSharedMemoryPerBlock": 1 << 10,
    "maxRegistersPerSM": 1 << 16,
    "regsPerBlock": 1 << 16,
    "maxCtasPerSM": 32,
    "maxThreadsPerBlock": 1024,
    "maxThreadsPerSM": 2048,
    "maxBlockSize": [1024, 1024, 64],
    "maxGridSize": [2**31 - 1, 65535, 65535],
    "warpSize": 32,
    "totalGlobalMem": 80 << 30,
    "l2CacheSize": 50 << 20,
    "smClockRateKHz": 1_980_000,
    "memClockRateKHz": 2_619_000,
    "memoryBusWidth": 5120,
    "supportCoopLaunch": 1,
    **dict.fromkeys(("oversizedSharedMemoryPerBlock", "pciDeviceId", "isTccDriver", "cudaDeviceId"), 0),
}
STREAM, WORKSPACE = 0x5000, 0x7000_0000


def half(*shape):
    return ok.TensorLayout(shape, ok.float16)


def int32(*shape):
    return ok.TensorLayout(shape, ok.int32)


QKV = dict.fromkeys("qkv", half(2, 256, 4, 64))
PROBLEMS = {
    "causal": ("FusedAttn", {"causal": True}, QKV),
    "packed": (
        "FusedAttn",
        {"max_seqlen_q": 128, "max_seqlen_k": 128},
        dict.fromkeys("qkv", half(300, 4, 64)) | dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), int32(4)),
    ),
    "paged": (
        "FusedAttn",
        {},
        dict.fromkeys("kv", half(40, 16, 2, 64))
        | {"q": half(2, 1, 4, 64), "page_table": int32(2, 20), "seqlens_k": int32(2)},
    ),
    "backward": (
        "FusedAttnBackward",
        {"causal": True},
        QKV | {"diff": QKV["q"], "out": QKV["q"], "lse": ok.TensorLayout((2, 4, 256), ok.float32)},
    ),
    "convolution": ("ConvBias", {"format": "NHWC"}, {"src": half(2, 14, 14, 64), "filter": half(64, 3, 3, 64)}),
}


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    built = tmp_path_factory.mktemp("stand_in") / "libcuda.so.1"
    real = Path(sysconfig.get_path("purelib"), "nvidia/cudnn/lib/libcudnn.so.9")
    if not real.exists():
        pytest.skip("needs the cudnn12 or cudnn13 extra")
    source = Path(__file__).with_name("stand_in_gpu.c")
    linking = f"-Wl,-soname,{built.name},--no-as-needed,-Bsymbolic"
    subprocess.run(["cc", "-shared", "-fPIC", linking, source, real, "-o", built], check=True)
    cudnn = cudnn_library.frontend()
    library = ctypes.CDLL(built)
    cudnn._pybind_module._set_dlhandle_cudnn(library._handle)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDNN_FRONTEND_CUDART_LIB_NAME", str(built))
        device = cudnn.create_device_properties(json.dumps(H100))
        patch.setattr(cudnn, "pygraph", partial(cudnn.pygraph, device_property=device))
        yield library


@pytest.fixture
def plan(stand_in):
    """What `explain` says of cuDNN for one of PROBLEMS, and the graph that was built for it."""

    def explain(problem):
        name, param, layouts = PROBLEMS[problem]
        handle = OfflineHandle()
        handle.can_launch = True
        finding = handle.create_operator(name, **param).explain(**layouts)["cudnn"]
        (graph,) = (
            kept for key, kept in memos_of(handle).vendor_plans._entries.items() if "cudnn" in key[0].__module__
        )
        return finding, graph

    return explain


def made_up_addresses(graph):
    return {name: uid << 24 for name, uid in graph._uids.items()}


@pytest.mark.parametrize("problem", PROBLEMS)
def test_a_launch_reaches_cudnn_with_its_addresses_and_stream(stand_in, plan, problem):
    finding, graph = plan(problem)
    assert isinstance(graph, cudnn_library.BuiltGraph), finding.reason
    graph.bind(made_up_addresses(graph), WORKSPACE)(STREAM)

    count = ctypes.c_long.in_dll(stand_in, "pointer_count").value
    uids, pointers = ((ctypes.c_long * count).in_dll(stand_in, name) for name in ("uids", "pointers"))
    assert dict(zip(uids, pointers, strict=True)).items() >= {(uid, uid << 24) for uid in graph._uids.values()}
    assert ctypes.c_long.in_dll(stand_in, "stream").value == STREAM
    assert 0 <= ctypes.c_long.in_dll(stand_in, "workspace").value - WORKSPACE <= graph.workspace_bytes


def test_the_frontends_own_engines_are_all_excluded(stand_in):
    """The newest frontend ranks them first on some GPUs."""
    from cudnn.engines.manifest import MANIFEST

    families = [family for family in MANIFEST if "sdpa" in family.name or "conv_fprop" in family.name]
    names = [name for family in families for name in family.slots]
    assert names
    assert [name for name in names if not any(part in name for part in cudnn_library.FRONTEND_ENGINES)] == []


def test_the_backward_pass_of_one_query_is_declined_before_planning(stand_in):
    handle, (q, kv) = OfflineHandle(), (half(1, 1, 1, 64), half(1, 128, 1, 64))
    handle.can_launch = True
    saved = {"diff": q, "out": q, "lse": ok.TensorLayout((1, 1, 1), ok.float32)}
    assert (
        "single query" in handle.create_operator("FusedAttnBackward").explain(q=q, k=kv, v=kv, **saved)["cudnn"].reason
    )
    assert not any("cudnn" in key[0].__module__ for key in memos_of(handle).vendor_plans._entries)


@pytest.mark.parametrize("name", ["FusedAttn", "FusedAttnBackward"])
def test_on_a_b200_a_large_problem_gets_a_plan_that_repeats_its_bits(stand_in, monkeypatch, name):
    """It needs cuDNN 9.18."""
    cudnn, handle = cudnn_library.frontend(), OfflineHandle("sm_100")
    device = cudnn.create_device_properties(json.dumps(H100 | {"deviceVer": 1000, "multiProcessorCount": 148}))
    monkeypatch.setattr(cudnn, "pygraph", partial(cudnn.pygraph, device_property=device))
    monkeypatch.setattr(ctypes.c_int.in_dll(stand_in, "major"), "value", 10)
    handle.can_launch, heads = True, half(1, 8192, 32, 128)
    saved = {"diff": heads, "out": heads, "lse": ok.TensorLayout((1, 32, 8192), ok.float32)}
    layouts = dict.fromkeys("qkv", heads) | (saved if name == "FusedAttnBackward" else {})
    explanation = handle.create_operator(name, causal=True).explain(**layouts)
    assert explanation.chosen == "cudnn", explanation
    assert ok.Attribute.REPRODUCIBLE in explanation["cudnn"].info.attribute


def test_a_handle_that_cannot_be_made_leaves_cudnn_unavailable(stand_in, plan, monkeypatch):
    monkeypatch.setattr(ctypes.c_int.in_dll(stand_in, "create_status"), "value", 1001)
    finding, _ = plan("causal")
    assert "cudnnHandle Create failed" in finding.reason


def test_a_failed_launch_is_a_device_error(stand_in, plan, monkeypatch):
    _, graph = plan("causal")
    monkeypatch.setattr(ctypes.c_int.in_dll(stand_in, "execute_status"), "value", 5000)
    with pytest.raises(ok.DeviceError, match=r"cuDNN failed to run.*CUDNN_STATUS_EXECUTION_FAILED"):
        graph.bind(made_up_addresses(graph), WORKSPACE)(STREAM)
