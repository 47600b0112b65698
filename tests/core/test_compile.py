"""Kernels and the NVRTC loader. These need NVRTC, and no GPU."""

import logging
import re
from pathlib import Path

import numpy as np
import pytest

import oprkit as ok
from oprkit.algos.attention.shared.fields import score_constants
from oprkit.algos.toolkit.divisor import divisor_fields
from oprkit.handle.cuda import kernel, nvrtc
from oprkit.testing import OfflineHandle, load_specs
from oprkit.testing.run_case import check_availability

pytestmark = pytest.mark.usefixtures("needs_nvrtc")

ALGOS = Path(ok.algos.__file__).parent
TARGETS = ["sm_80", "sm_86", "sm_90"]
SAMPLED_TARGETS = ["sm_89", "sm_100", "sm_120"]
"""They run the code of sm_80 and sm_86, but for fp8's conversions and the functions' steps."""
CASES = [case for case in load_specs() if not case.refused]
KERNEL_NAMES = {
    name for path in ALGOS.rglob("*.cuh") for name in re.findall(r"(\w+)\(\s*const __grid_constant__", path.read_text())
}
STREAM_BY_ROWS = ("decode_split_kv", "attention_step")
SOURCE = """
#include "factor.cuh"
#include <oprkit/numeric.cuh>
struct Params {
  Elem* data;
  bool negate;
  double unused;
  float addend;
  int count;
};
extern "C" __global__ void scale(const __grid_constant__ Params p) {
  if (threadIdx.x < p.count) p.data[threadIdx.x] = (p.negate ? -1 : 1) * FACTOR * TIMES * int(threadIdx.x) + p.addend;
}
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("OPRKIT_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "factor.cuh").write_text("#pragma once\nconstexpr int FACTOR = 2;\n")
    (tmp_path / "scale.cuh").write_text(SOURCE)
    return tmp_path / "scale.cuh"


@pytest.fixture
def compiles(source, caplog):
    """Loads the kernel as a new process would, and says whether NVRTC ran."""

    def load(target="sm_90", **constants):
        kernel.load_kernel.cache_clear()
        caplog.clear()
        with caplog.at_level(logging.INFO, "oprkit"):
            OfflineHandle(target).load_kernel(source, "scale", **{"Elem": ok.float32, "TIMES": 3} | constants)
        return bool(caplog.records)

    return load


def test_the_cache_key_covers_all_that_the_compiler_sees(source, compiles, monkeypatch):
    assert [compiles(), compiles()] == [True, False]
    assert compiles(TIMES=4)
    assert compiles(Elem=ok.int32)
    assert compiles("sm_80")
    source.with_name("factor.cuh").write_text("constexpr int FACTOR = 5;\n")
    assert [compiles(), compiles()] == [True, False]
    monkeypatch.setattr(nvrtc, "version", lambda: "another")
    assert compiles()


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-100], lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_a_miss_and_is_replaced(source, compiles, damage):
    compiles()
    (entry,) = (source.parent / "cache" / "kernels").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


def test_a_cache_that_cannot_be_written_only_warns(source, compiles):
    (source.parent / "cache").write_text("a file is in the way")
    with pytest.warns(RuntimeWarning, match="not being cached"):
        assert compiles()


def test_source_saved_with_crlf_and_a_byte_order_mark_is_the_same_source(source, compiles):
    compiles()
    source.write_bytes(SOURCE.replace("\n", "\r\n").encode("utf-8-sig"))
    assert not compiles()


def test_a_compile_error_names_the_file_and_line(source, compiles):
    source.write_text(SOURCE.replace("p.addend;", "p.nothing;"))
    with pytest.raises(ok.CompileError, match=r"scale\.cuh\(12\): error.*nothing"):
        compiles()


def test_text_is_not_taken_as_a_constant(compiles):
    with pytest.raises(TypeError, match="must be an int, a bool or a dtype"):
        compiles(TIMES="1; int injected")


def test_fields_are_converted_to_their_declared_types(cuda_handle, source):
    scale, data = cuda_handle.load_kernel(source, "scale", Elem=ok.float32, TIMES=3), np.zeros(4, np.float32)
    fields = {"data": cuda_handle.tensor(data), "negate": True, "unused": None, "addend": 1, "count": np.int64(3)}
    with cuda_handle.activate():
        scale.bind(1, 32, **fields)(0)
    assert fields["data"].numpy().tolist() == [1, -5, -11, 0]
    with pytest.raises(ok.ArgumentError, match=r"Params\.count cannot hold 2147483648"):
        scale.bind(1, 32, **fields | {"count": 2**31})


def test_no_kernel_needs_a_cuda_header():
    """So pip's NVRTC works alone, and cannot meet the headers of another CUDA."""
    for path in ALGOS.rglob("*.cuh"):
        assert "#include" not in nvrtc.read_source(path)


def test_own_algorithms_are_available_as_the_specs_say():
    handle = OfflineHandle("sm_90")
    pairs = [(case, name) for case in CASES for name in (*case.available, *case.unavailable)]
    for case, name in pairs:
        if name not in ("cudnn", "cublaslt"):
            assert (check_availability(handle, case, name) is True) == (name in case.available)


def test_before_hopper_the_heuristic_falls_to_mma_and_says_why():
    layout = ok.TensorLayout((1, 64, 2, 64), ok.float16)
    explanation = OfflineHandle("sm_80").create_operator("FusedAttn").explain(layout, layout, layout)
    assert (explanation.chosen, explanation["wgmma"].reason) == ("mma", "the GPU is sm_80; wgmma exists only on sm_90")


def compile_all_configs(operator, **layouts):
    for info in operator.get_all_algorithms_info(**layouts):
        operator.execution_policy = info.name
        for config in operator.plan(**layouts).all_configs:
            operator.execution_policy = ok.ExecutionPolicy(info.name, config=config)
            operator.plan(**layouts)


class SamplingHandle(OfflineHandle):
    """Of each kernel it compiles the first variant, the first with fp8, and the first with a function."""

    def __init__(self, target):
        super().__init__(target)
        self._samples = {}

    def load_kernel(self, path, entry, **constants):
        assert constants.get("SHARED_BYTES", 0) <= self.gpu.shared_bytes, (entry, constants)
        kinds = {getattr(each, "name", type(each).__name__) for each in constants.values()}
        missing = [
            kind for kind in (kinds & {"qfloat8", "GeneratedSource"}) | {None} if (entry, kind) not in self._samples
        ]
        for kind in missing:
            self._samples[entry, kind] = super().load_kernel(path, entry, **constants)
        return self._samples[entry, None]


@pytest.mark.parametrize("target", [*TARGETS, *(pytest.param(x, id=f"sampled-{x}") for x in SAMPLED_TARGETS)])
def test_every_kernel_family_compiles(target):
    if nvrtc.sm_of(target) not in nvrtc.known_targets():
        pytest.skip(f"NVRTC {nvrtc.version()} has no {target}")
    handle = (SamplingHandle if target in SAMPLED_TARGETS else OfflineHandle)(target)
    wanted = r"Forward-(everything-float16|paged-int8|paged-fp8|boolean-mask-2,1|packed-float32)|Add-broadcast"
    wanted += r"|Backward-(dbias-everything-float16|shared-pages|many-queries-float16)"
    wanted += r"|AttnWeights-band|Dropout\w+-planes-float16|ReduceSum-.*float16"
    wanted += r"|MatrixMul-shared-b-float16|Softmax\w+-large|DecodeAttn-(everything-float32|mixed-caches)"
    wanted += r"|ConvBias\w+-(depthwise-1|rgb-stem|nhwc-groups-48)|RelayoutFormat-(weight|tiles-unaligned-dst)"
    wanted += r"|ConvBias\w+-(zero-point-groups|sliding-groups-any)|PoolingForward-channels-last|TypeCvt-scalar"
    wanted += r"|Forward-freed-pages|KVCacheAppend-slots-(skipped|strided)|MergeAttn-no-lse"
    wanted += r"|FusedAttnBackward-(function-dense|wide-dropout|float32-True)|FusedAttnForward-slots-latent-5"
    for case in CASES:
        if re.search(wanted, str(case)):
            compile_all_configs(handle.create_operator(case.operator, **case.param), **case.layouts())
    constants = {"Elem": ok.float16, "HEAD_SIZE": 64, "VALUE_SIZE": 64, **score_constants({})}
    for entry in ("cudnn_prepare_lengths", "cudnn_clear_rows", "cudnn_redo_rows"):
        handle.load_kernel(ALGOS / "attention" / "forward" / "cudnn.cuh", entry, **constants)
    constants = dict.fromkeys(("Elem", "BiasElem", "ZElem", "DstElem", "StoredSum"), ok.float16) | {"LANES": 1}
    for entry in ("conv_sign_bytes", "conv_finish_sums"):
        handle.load_kernel(ALGOS / "conv" / "conv_bias" / "cudnn.cuh", entry, **constants)
    for_hopper = {
        "attention_wgmma",
        "attention_step",
        "attention_latent",
        "attention_backward_wgmma",
        "attention_backward_one_pass",
        "conv_wgmma",
        "conv_stage_image",
        "matrix_mul_wgmma",
    }
    expected = KERNEL_NAMES - (for_hopper if target != "sm_90" else set())
    assert {compiled.entry for compiled in handle.kernels} == expected
    assert not any(has_illegal_copy(each._cubin) for each in handle.kernels if each.entry in STREAM_BY_ROWS)


def assert_tuned(handle):
    for compiled, constants in handle.kernels.items():
        spilled = re.search(r"(\d+) bytes stack frame, (\d+) bytes spill stores", compiled.log).groups()
        assert spilled == ("0", "0"), (constants, compiled.log)
        assert "Performance Loss" not in compiled.log, (constants, compiled.log)
        assert constants.get("SHARED_BYTES", 0) <= handle.gpu.shared_bytes


@pytest.mark.parametrize("size", [32, 64, 96, 128, 256])
@pytest.mark.parametrize("target", TARGETS)
def test_tuned_variants_neither_spill_nor_serialise(target, size):
    handle, layout = OfflineHandle(target), ok.TensorLayout((1, 1024, 2, size), ok.bfloat16)
    compile_all_configs(handle.create_operator("FusedAttn"), q=layout, k=layout, v=layout)
    if target == "sm_90":
        lse = ok.TensorLayout((1, 2, 1024), ok.float32)
        handle.create_operator("FusedAttnBackward").plan(layout, layout, layout, layout, out=layout, lse=lse)
    assert_tuned(handle)


@pytest.mark.parametrize("target", TARGETS)
def test_keys_wider_than_their_values_do_not_spill(target):
    handle = OfflineHandle(target)
    keys, values = (ok.TensorLayout((1, 1024, 2, size), ok.bfloat16) for size in (192, 128))
    handle.create_operator("FusedAttn").plan(keys, keys, values)
    assert_tuned(handle)


def has_illegal_copy(cubin):
    """A cp.async with a cache hint, to an address with a uniform register in it. NVRTC before 13.4 can emit one, which
    lacks its descriptor."""
    return any(found.start() % 16 == 0 for found in re.finditer(rb"\xae\x7d......\x40", cubin, re.DOTALL))


@pytest.mark.parametrize(
    ("size", "kv_heads", "stored"),
    [
        (64, 8, ok.bfloat16),
        (80, 32, ok.bfloat16),
        (128, 8, ok.bfloat16),
        (128, 2, ok.bfloat16),
        (128, 8, ok.QuantizedF8(1)),
    ],
    ids=str,
)
def test_tuned_decode_variants_do_not_spill_and_serve_every_length(size, kv_heads, stored):
    handle, counts = OfflineHandle(), set()
    for batch, capacity in [(1, 7), (3, 4096), (200, 50_000)]:
        q = ok.TensorLayout((batch, 1, 32, size), ok.bfloat16)
        cache = ok.TensorLayout((batch, capacity, kv_heads, size), stored)
        handle.create_operator("DecodeAttn").plan(q, cache, cache, ok.TensorLayout((batch,), ok.int32))
        counts.add(len(handle.kernels))
    assert counts in ({1}, {2})
    for compiled in handle.kernels:
        assert " 0 bytes stack frame, 0 bytes spill stores" in compiled.log
        assert not has_illegal_copy(compiled._cubin)


@pytest.mark.parametrize(("size", "dtype", "rank"), [(128, ok.bfloat16, 3), (64, ok.float16, 3), (128, ok.float16, 1)])
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_variants_with_scales_do_not_spill(target, size, dtype, rank):
    handle, cache = OfflineHandle(target), ok.TensorLayout((64, 16, 8, size), ok.QuantizedF8(1))
    q, new = (ok.TensorLayout((3, 1, heads, size), dtype) for heads in (32, 8))
    lengths, table = ok.TensorLayout((3,), ok.int32), ok.TensorLayout((3, 20), ok.int32)
    scales = dict.fromkeys(("k_scale", "v_scale"), ok.TensorLayout(cache.shape[3 - rank : 3], ok.float32))
    handle.create_operator("DecodeAttn").plan(q, cache, cache, lengths, new, new, table, **scales)
    handle.create_operator("KVCacheAppend").plan(None, cache, cache, k=new, v=new, slots=lengths, **scales)
    forward = handle.create_operator("FusedAttn")
    forward.execution_policy = "mma"
    forward.plan(q, cache, cache, seqlens_k=lengths, page_table=table, **scales)
    for compiled, constants in handle.kernels.items():
        assert " 0 bytes stack frame, 0 bytes spill stores" in compiled.log, (constants, compiled.log)
        assert not has_illegal_copy(compiled._cubin)


@pytest.mark.parametrize("heads", [16, 128])
def test_latent_variants_are_not_serialised_and_serve_every_step(heads):
    handle, counts, pool = OfflineHandle(), set(), ok.TensorLayout((99, 64, 1, 576), ok.bfloat16)
    values = ok.TensorLayout((99, 64, 1, 512), pool.dtype, pool.strides)
    for batch, queries in [(64, 8), (3, 4), (200, 3), (1, 1)]:
        q, lengths = ok.TensorLayout((batch, queries, heads, 576), pool.dtype), ok.TensorLayout((batch,), ok.int32)
        table = ok.TensorLayout((batch, 50), ok.int32)
        assert (
            handle.create_operator("DecodeAttn").plan(q, pool, values, lengths, page_table=table).algorithm == "latent"
        )
        counts.add(len(handle.kernels))
    assert len(counts) == 1
    assert not any("Performance Loss" in compiled.log for compiled in handle.kernels)


@pytest.mark.parametrize("dtype", [ok.QuantizedS8(1), ok.QuantizedS8(1, 19), ok.float16], ids=str)
def test_convolution_tilings_neither_spill_nor_serialise(dtype):
    handle, weights = OfflineHandle(), ok.QuantizedS8(1) if dtype.is_quantized else dtype
    src, filter = ok.TensorLayout((64, 14, 14, 256), dtype), ok.TensorLayout((256, 3, 3, 256), weights)
    operator = handle.create_operator("ConvBias", format="NHWC", nonline_mode="RELU", pad_h=1, pad_w=1)
    compile_all_configs(operator, src=src, filter=filter, z=src, dst=src)
    for compiled, constants in handle.kernels.items():
        assert " 0 bytes spill stores" in compiled.log, (constants, compiled.log)
        assert "Performance Loss" not in compiled.log, (constants, compiled.log)


def test_the_first_convolution_in_floats_neither_spills_nor_serialises():
    handle = OfflineHandle()
    src, filter = ok.TensorLayout((64, 224, 224, 3), ok.float16), ok.TensorLayout((64, 7, 7, 3), ok.float16)
    operator = handle.create_operator("ConvBias", format="NHWC", stride_h=2, stride_w=2, pad_h=3, pad_w=3)
    compile_all_configs(operator, src=src, filter=filter)
    assert any(constants.get("IN_STRIPS") for constants in handle.kernels.values())
    assert_tuned(handle)


@pytest.mark.parametrize(
    ("target", "format", "dtype"),
    [("sm_80", "NHWC", ok.QuantizedS8(1)), ("sm_86", "NCHW4", ok.QuantizedS8(1)), ("sm_90", "NHWC", ok.bfloat16)],
    ids=str,
)
def test_mma_convolution_tilings_do_not_spill(target, format, dtype):
    handle, shape = OfflineHandle(target), ok.Format[format].shape
    src, filter = ok.TensorLayout(shape(64, 256, 14, 14), dtype), ok.TensorLayout(shape(256, 256, 3, 3), dtype)
    operator = handle.create_operator("ConvBias", format=format, nonline_mode="RELU", pad_h=1, pad_w=1)
    operator.execution_policy = "mma"
    for config in operator.plan(src, filter, z=src, dst=src).all_configs:
        operator.execution_policy = ok.ExecutionPolicy("mma", config=config)
        operator.plan(src, filter, z=src, dst=src)
    assert_tuned(handle)


@pytest.mark.parametrize(("inputs", "taps", "stride"), [(1, 3, 1), (1, 3, 2), (1, 5, 1), (1, 7, 1), (8, 3, 1)])
@pytest.mark.parametrize("dtype", [ok.QuantizedS8(1, 19), ok.float16], ids=str)
def test_the_usual_sliding_convolutions_do_not_spill(dtype, inputs, taps, stride):
    handle, src = OfflineHandle(), ok.TensorLayout((64, 28, 28, 96), dtype)
    filter = ok.TensorLayout(
        (96 // inputs, inputs, taps, taps, inputs), ok.QuantizedS8(1) if dtype.is_quantized else dtype
    )
    operator = handle.create_operator("ConvBias", format="NHWC", sparse="GROUP", stride_h=stride, stride_w=stride)
    assert operator.plan(src, filter, dst=dtype).algorithm.startswith("sliding")
    assert_tuned(handle)


def test_a_divisor_is_exact_for_every_index():
    for value in (1, 2, 3, 7, 57, 115, 65535, 2**30 - 1, 2**30):
        fields, last = divisor_fields(value), (2**31 - 1) // value * value
        assert fields["multiplier"] < 2**32
        for index in (0, value - 1, value, last - 1, last, 2**31 - 1):
            assert index * fields["multiplier"] >> fields["shift"] == index // value


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize(("name", "causal"), [("FusedAttn", True), *(("FusedAttnBackward", c) for c in (False, True))])
def test_new_lengths_and_batch_sizes_compile_nothing(name, causal, size):
    handle = OfflineHandle()
    operator = handle.create_operator(name, causal=causal)

    def compile_for(batch, length):
        q, k = (ok.TensorLayout((batch, length, heads, size), ok.float16) for heads in (8, 2))
        saved = {"diff": q, "out": q, "lse": ok.TensorLayout((batch, 8, length), ok.float32)}
        for algorithm in ("wgmma", "mma", "proxy"):
            operator.execution_policy = algorithm
            operator.plan(q=q, k=k, v=k, **(saved if name == "FusedAttnBackward" else {}))

    compile_for(2, 100)
    before = len(handle.kernels)
    for batch, length in [(1, 1), (3, 17), (64, 197), (64, 384), (1, 3001), (1, 8192)]:
        compile_for(batch, length)
    assert len(handle.kernels) == before
