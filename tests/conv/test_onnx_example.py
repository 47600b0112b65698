"""examples/onnx_int8.py and quantize_onnx.py, on small networks with each kind of node that they take."""

import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from torch import nn

EXAMPLES, SIDE = Path(__file__).parents[2] / "examples", 32
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning", "ignore:Constant folding"
)


@pytest.fixture(autouse=True)
def on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


@pytest.fixture
def run(monkeypatch, capsys):
    """Gives the exit code or message, and what was printed."""

    def run(program, *arguments):
        monkeypatch.setattr(sys, "argv", [program, *map(str, arguments)])
        capsys.readouterr()
        try:
            runpy.run_path(str(EXAMPLES / program), run_name="__main__")
        except SystemExit as stop:
            return stop.code, capsys.readouterr()
        return 0, capsys.readouterr()

    return run


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Ends(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def resnet():
    block = Residual(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1))
    stem = nn.Conv2d(3, 16, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    return [*stem, block, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)]


def mobilenet():
    stem = nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(3, 8, 3, 2), nn.ReLU6()
    block = Residual(
        nn.Conv2d(8, 24, 1), nn.ReLU6(), nn.Conv2d(24, 24, 3, padding=1, groups=24), nn.ReLU6(), nn.Conv2d(24, 8, 1)
    )
    return [*stem, block, nn.AdaptiveAvgPool2d(1), Ends(lambda x: x.view(x.size(0), -1)), nn.Linear(8, 10)]


def oddities():
    first = nn.Conv2d(3, 8, 3, padding=2, dilation=2), nn.SiLU(), nn.MaxPool2d(3, 2, ceil_mode=True), nn.Hardswish()
    second = nn.Conv2d(8, 16, (1, 3), groups=2), nn.Hardswish(), nn.AvgPool2d(3, 3, 1, count_include_pad=False)
    return [*first, *second, nn.Flatten(), nn.Linear(16 * 6 * 5, 10)]


def save(folder, layers, **settings):
    from int8 import photographs, quantising

    torch.manual_seed(0)
    quantising.export(nn.Sequential(*layers()), SIDE, folder / "float.onnx")
    images = photographs.as_batch(photographs.bundled(photographs.FOR_CALIBRATION[-3:]), SIDE, SIDE)
    quantising.quantise(folder / "float.onnx", folder / "int8.onnx", images, **settings)
    return folder / "int8.onnx"


def count_calls(printed):
    return int(re.search(r"run as (\d+) calls", printed.out)[1])


def assert_agrees(code, printed):
    assert code == 0, (code, printed)
    correlations = [float(value) for value in re.findall(r"\d +(\d\.\d{4})$", printed.out, re.MULTILINE)]
    assert len(correlations) == 5 and min(correlations) > 0.999


FORMS = {
    "defaults": {},
    "per-channel": {"per_channel": True},
    "qlinear": {"quant_format": QuantFormat.QOperator, "per_channel": True},
    "unsigned": {"activation_type": QuantType.QUInt8},
    "symmetric": {"extra_options": {"ActivationSymmetric": True}},
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("layers", "calls"), [(resnet, 7), (mobilenet, 7)])
def test_sums_and_activations_are_fused_and_agree(handle, run, tmp_path, layers, calls, form):
    code, printed = run("onnx_int8.py", save(tmp_path, layers, **FORMS[form]), "--device", handle.device, "--batch", 7)
    assert_agrees(code, printed)
    assert "Add on" not in printed.out and re.search(r"1 +fused layers", printed.out)
    assert count_calls(printed) == calls or form == "symmetric"


@pytest.mark.parametrize("form", ["defaults", "qlinear"])
def test_other_nodes_with_and_without_fusion(handle, run, tmp_path, form):
    path = save(tmp_path, oddities, **FORMS[form])
    fused, apart = (run("onnx_int8.py", path, "--device", handle.device, *more) for more in ([], ["--no-fusion"]))
    for result in (fused, apart):
        assert_agrees(*result)
    assert count_calls(fused[1]) < count_calls(apart[1])


@pytest.mark.parametrize("form", ["defaults", "qlinear"])
def test_a_file_that_was_not_tidied_before_it_was_quantised(run, tmp_path, monkeypatch, form):
    """It keeps its Pad nodes. The mean is as torch's default exporter writes a global average."""

    def layers():
        pad, mean = nn.ZeroPad2d((0, 1, 0, 1)), Ends(lambda x: x.mean((2, 3), keepdim=True))
        convolutions = pad, nn.Conv2d(3, 8, 3, 2), nn.ReLU(), pad, nn.Conv2d(8, 16, 3, 2)
        return [*convolutions, mean, Ends(lambda x: x.reshape(-1, 16)), nn.Linear(16, 10)]

    monkeypatch.setattr(quantization, "quant_pre_process", lambda source, target, **_: shutil.copy(source, target))
    path = save(tmp_path, layers, **FORMS[form])
    assert "Pad" in {node.op_type for node in onnx.load(path).graph.node}
    assert_agrees(*run("onnx_int8.py", path, "--device", "cpu"))


def test_a_squeeze_and_a_softmax_may_end_it(run, tmp_path):
    def layers():
        return [nn.Conv2d(3, 10, 3), nn.MaxPool2d(30), Ends(lambda x: x.flatten(1)), nn.Softmax(1)]

    file = onnx.load(path := save(tmp_path, layers))
    (flatten,) = (node for node in file.graph.node if node.op_type == "Flatten")
    file.graph.initializer.append(onnx.numpy_helper.from_array(np.int64([2, 3]), "pixels"))
    flatten.CopyFrom(onnx.helper.make_node("Squeeze", [flatten.input[0], "pixels"], flatten.output))
    onnx.save(file, path)
    assert_agrees(*run("onnx_int8.py", path, "--device", "cpu"))


def test_a_product_of_two_tensors_is_named(run, tmp_path):
    def layers():
        return [nn.Conv2d(3, 4, 3), Ends(lambda x: nn.functional.hardsigmoid(nn.functional.max_pool2d(x, 30)) * x)]

    code, printed = run("onnx_int8.py", save(tmp_path, layers, **FORMS["qlinear"]), "--device", "cpu")
    assert code == 2 and "the only products" in printed.err


def test_weights_in_a_file_of_their_own(run, tmp_path):
    save(tmp_path, resnet)
    onnx.save(
        onnx.load(tmp_path / "float.onnx"), path := tmp_path / "split.onnx", save_as_external_data=True, location="data"
    )
    assert run("quantize_onnx.py", path, tmp_path / "new.onnx")[0] == 0
    (tmp_path / "data").unlink()
    assert run("quantize_onnx.py", path, tmp_path / "new.onnx")[0] == run("onnx_int8.py", path)[0] == 2


def test_a_fused_sum_saturates_where_the_file_does(cpu_handle, tmp_path):
    """The images are far brighter than those that calibrated it."""
    from int8 import comparison, fusion, network, reader

    file, images = (
        onnx.load(save(tmp_path, resnet)),
        np.random.default_rng(0).normal(0, 9, (2, 3, SIDE, SIDE)).astype(np.float32),
    )
    model = fusion.fuse(reader.read_model(file, images.shape))
    expected = comparison.run_reference(file, model, images)

    def worst():
        return max(each.steps for each in comparison.compare_layers(network.Network(cpu_handle, model), expected))

    assert worst() <= 1
    for layer in model.layers:
        layer.param = {name: value for name, value in layer.param.items() if not name.startswith("inner")}
    assert worst() > 1


def test_every_node_that_cannot_run_is_named(run, tmp_path):
    def layers():
        branches = Ends(lambda x: torch.cat([x, x], 1))
        return [nn.Conv2d(3, 4, 3), nn.LeakyReLU(), nn.Conv2d(4, 4, 3), branches, nn.Conv2d(8, 4, 3), nn.Tanh()]

    code, printed = run("onnx_int8.py", save(tmp_path, layers), "--device", "cpu")
    assert code == 2 and "cannot run 3 of its nodes" in printed.err
    assert re.findall(r"^  /\S+ \((\w+)\): oprkit has no such", printed.err, re.MULTILINE) == [
        "LeakyRelu",
        "Concat",
        "Tanh",
    ]


def test_bad_input_gets_its_cause(run, tmp_path):
    path = save(tmp_path, resnet, weight_type=QuantType.QUInt8, activation_type=QuantType.QUInt8)
    (tmp_path / "text.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    for arguments, words in [
        ((path,), "its weights have a zero point"),
        ((tmp_path / "float.onnx",), "its weights are not quantised"),
        ((tmp_path / "absent.onnx",), "No such file"),
        ((tmp_path / "text.onnx",), "text.onnx"),
        ((path, "--batch", 0), "--batch"),
        ((path, "--images", path), "cannot identify image"),
    ]:
        code, printed = run("onnx_int8.py", *arguments, "--device", "cpu")
        assert code == 2 and words in printed.err, printed.err


def test_a_wrong_layer_is_a_failure(run, tmp_path, monkeypatch):
    from int8 import reader

    path, make = save(tmp_path, resnet), reader.conv_constants
    monkeypatch.setattr(reader, "conv_constants", lambda weights, bias, *rest: make(weights, None, *rest))
    assert re.search(r"\(Conv\) is off by \d+ steps", run("onnx_int8.py", path, "--device", "cpu")[0])


def test_the_quantiser_writes_a_file_that_runs_and_keeps_its_source(run, tmp_path):
    save(tmp_path, resnet)
    floats, before = tmp_path / "float.onnx", (tmp_path / "float.onnx").read_bytes()
    assert run("quantize_onnx.py", floats, tmp_path / "new.onnx", "--per-channel")[0] == 0
    assert_agrees(*run("onnx_int8.py", tmp_path / "new.onnx", "--device", "cpu"))
    assert run("quantize_onnx.py", floats, floats)[0] == 2 and floats.read_bytes() == before


@pytest.mark.download
@pytest.mark.parametrize("options", [[], ["--per-channel"]], ids=str)
@pytest.mark.parametrize("name", ["microsoft/resnet-18", "microsoft/resnet-50"])
def test_real_weights(handle, tmp_path, name, options):
    path = tmp_path / "model.onnx"
    for command in (["quantize_onnx.py", name, path, *options], ["onnx_int8.py", path, "--device", str(handle.device)]):
        result = subprocess.run([sys.executable, EXAMPLES / command[0], *command[1:]], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
