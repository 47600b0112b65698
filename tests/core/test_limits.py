"""Absurd sizes and arguments get a message from queries, tuning, oprkit.testing and the command line."""

import numpy as np
import pytest
from toy_operator import define
from typer.testing import CliRunner

import oprkit as ok
from oprkit.cli import app
from oprkit.opr.core import composed
from oprkit.testing import Checker, OfflineHandle, generate_tests, load_specs

pytestmark = pytest.mark.usefixtures("cache")
SRC = np.ones((2, 3), np.float32)


def attention_layouts(name, shape):
    batch, tokens, heads, _ = shape
    x = ok.TensorLayout(shape, ok.float16)
    return {
        "FusedAttn": dict.fromkeys("qkv", x),
        "AttnWeights": dict.fromkeys("qk", x),
        "FusedAttnBackward": dict.fromkeys((*"qkv", "diff", "out"), x)
        | {"lse": ok.TensorLayout((batch, heads, tokens), ok.float32)},
        "DecodeAttn": dict.fromkeys(("q", "k_cache", "v_cache"), x)
        | {"cache_seqlens": ok.TensorLayout((batch,), ok.int32)},
    }[name]


@pytest.mark.parametrize("name", ["FusedAttn", "AttnWeights", "FusedAttnBackward", "DecodeAttn"])
@pytest.mark.parametrize(
    ("shape", "words"), [((10**9, 1, 1, 8), "at most 268,435,456"), ((10**7, 64, 8, 64), "at most 256 GiB")]
)
def test_a_huge_batch_is_declined_with_the_limit(cpu_handle, name, shape, words):
    explanation = cpu_handle.create_operator(name).explain(**attention_layouts(name, shape))
    assert explanation.chosen == "naive"
    assert words in explanation["proxy"].reason


def test_too_many_chunks_are_declined_and_the_kernels_stay():
    explanation = (
        OfflineHandle().create_operator("FusedAttn").explain(**attention_layouts("FusedAttn", (200, 2**17, 1, 64)))
    )
    assert explanation.chosen == "wgmma"
    assert "over 100,000 calls" in explanation["proxy"].reason


def test_a_plugins_endless_recipe_is_declined(cpu_handle, monkeypatch):
    monkeypatch.setattr(composed, "MAX_CALLS", 50)

    @ok.register_algorithm(operator := define("EndlessCopy"), device="cpu")
    class Endless(ok.ComposedAlgorithm):
        name = "endless"

        def compose(self, args, recipe):
            while True:
                recipe.call("copy", ok.Relayout, **recipe.arguments)

    assert "over 50 calls" in cpu_handle.create_operator(operator).explain(SRC)["endless"].reason


@pytest.mark.parametrize("command", ["explain", "bench", "tune", "check"])
def test_every_command_refuses_a_batch_of_a_billion(tmp_path, command):
    tensors = ", ".join(f'{name}: "float16[1e9,128,8,64] normal(0,1)"' for name in "qkv")
    (file := tmp_path / "big.yaml").write_text(f"version: 1\nFusedAttn: {{cases: {{big: {{{tensors}}}}}}}")
    result = CliRunner().invoke(app, [command, str(file), "--device", "cpu"], catch_exceptions=False)
    assert result.exit_code == 1
    assert "the limit is" in result.output


def test_tuning_refuses_what_memory_cannot_hold(handle):
    with pytest.raises(MemoryError, match="GiB of host memory") as caught:
        handle.create_operator("Softmax").tune(ok.TensorLayout((10**9, 10**4), ok.float32))
    assert isinstance(caught.value, ok.OprkitError)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"algorithms": 1}, "algorithms is 1"),
        ({"algorithms": [["naive"]]}, "list of names"),
        ({"algorithms": []}, "algorithms is empty"),
        ({"remember": SRC}, "remember is"),
    ],
)
def test_a_bad_argument_of_tune_is_named(cpu_handle, keywords, words):
    with pytest.raises(ok.OprkitError, match=words):
        cpu_handle.create_operator("Softmax").tune(SRC, **keywords)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda cpu: Checker("cpu", "Softmax"), "handle is 'cpu'"),
        (lambda cpu: Checker(cpu, "Softmax", tolerance=np.nan), "tolerance is nan"),
        (lambda cpu: Checker(cpu, "Softmax").check(SRC), "algorithm is array"),
        (lambda cpu: Checker(cpu, "Softmax").check(src=cpu.tensor(SRC).layout), "needs an input's values"),
        (lambda cpu: load_specs(1), "path is 1"),
        (lambda cpu: generate_tests(algorithms=1), "algorithms is 1"),
        (lambda cpu: OfflineHandle([90]), "unknown target"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_argument_of_the_testing_tools_is_named(cpu_handle, call, words):
    with pytest.raises(ok.OprkitError, match=words):
        call(cpu_handle)
