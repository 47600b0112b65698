"""The headers that kernels reach as <oprkit/name.cuh>. These need NVRTC, and no GPU."""

import re
from pathlib import Path

import pytest

import oprkit as ok
from oprkit.testing import OfflineHandle

pytestmark = pytest.mark.usefixtures("needs_nvrtc")

INCLUDE = Path(ok.algos.__file__).parent / "include"
HEADERS = sorted(path.name for path in INCLUDE.glob("*.cuh"))
KERNEL = """
#include <oprkit/{header}>
struct Params {{
  unsigned* words;
}};
extern "C" __global__ void probe(const __grid_constant__ Params p) {{
  {body}
}}
"""
# By the name in its message: each instruction's header, and a use of it on elements of type Elem.
INSTRUCTIONS = {
    "mma": ("mma.cuh", "float sum[4] = {}; ok::mma<Elem>(sum, p.words, 0, 0);"),
    "wgmma-shared": ("wgmma.cuh", "float sum[16] = {}; ok::Wgmma<32>::shared_a<Elem, true>(sum, 0, 0);"),
    "wgmma-registers": ("wgmma.cuh", "float sum[16] = {}; ok::Wgmma<32>::register_a<Elem>(sum, p.words, 0);"),
    "widen-int8": ("widen.cuh", "*p.words = ok::widen<Elem>(*p.words, ok::qint8_t{}).odd;"),
    "widen-fp8": ("widen.cuh", "*p.words = ok::widen<Elem>(*p.words, ok::qfloat8_t{}).odd;"),
    "pack_pair": ("numeric.cuh", "*p.words = ok::pack_pair<Elem>(1.f, 2.f);"),
}


@pytest.fixture
def compile_with(tmp_path):
    def load(header, body="", **constants):
        path = tmp_path / "probe.cuh"
        path.write_text(KERNEL.format(header=header, body=body))
        OfflineHandle("sm_90").load_kernel(path, "probe", **constants)

    return load


@pytest.mark.parametrize("header", HEADERS)
def test_a_header_compiles_alone_with_no_constants(compile_with, header):
    compile_with(header)


def test_the_headers_include_only_one_another_and_know_no_attention():
    assert {"numeric.cuh", "params.cuh", "early_start.cuh"} <= set(HEADERS)
    for header in HEADERS:
        text = (INCLUDE / header).read_text()
        assert set(re.findall(r'#include [<"](?:oprkit/)?(.+)[>"]', text)) <= set(HEADERS), header
        assert not re.search(r"attention|softmax|logit|quer(y|ies)|\blse\b", text, re.IGNORECASE), header


@pytest.mark.parametrize("dtype", [ok.float16, ok.bfloat16], ids=str)
@pytest.mark.parametrize("instruction", INSTRUCTIONS)
def test_half_floats_compile(compile_with, instruction, dtype):
    compile_with(*INSTRUCTIONS[instruction], Elem=dtype)


@pytest.mark.parametrize("dtype", [ok.QuantizedF8(1), ok.float32], ids=str)
@pytest.mark.parametrize("instruction", INSTRUCTIONS)
def test_other_elements_fail_to_compile(compile_with, instruction, dtype):
    message = rf'static assertion failed with "{instruction.partition("-")[0]} \w+ float16 or bfloat16'
    with pytest.raises(ok.CompileError, match=message):
        compile_with(*INSTRUCTIONS[instruction], Elem=dtype)


@pytest.mark.parametrize("header", ["dropout.cuh", "quantized.cuh", "elementwise.cuh"])
def test_a_plugin_reaches_the_headers_that_go_with_the_toolkit(compile_with, header):
    compile_with(header, DstElem=ok.float32, RUN=4, AT_ONCE=1)
