"""examples/resnet_int8.py. Most tests call its `main`, as a new process spends seconds on imports."""

import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "resnet_int8.py"


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLE.parent)
        return SimpleNamespace(**runpy.run_path(str(EXAMPLE)))


@pytest.fixture
def run(example, monkeypatch, capsys):
    """Gives the exit code or message, and what was printed."""

    def run(handle, *arguments):
        monkeypatch.setattr(sys, "argv", [EXAMPLE.name, *map(str, arguments), "--device", str(handle.device)])
        capsys.readouterr()
        try:
            example.main()
        except SystemExit as stop:
            return stop.code, capsys.readouterr()
        return 0, capsys.readouterr()

    return run


def save_resnet(folder, head=True, **settings):
    import torch
    import transformers

    transformers.set_seed(0)
    sizes = {"embedding_size": 32, "hidden_sizes": [32, 64], "depths": [2, 2], "num_labels": 20}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes, **settings))
    for norm in (module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        for values in (norm.weight.data, norm.running_var):
            values.uniform_(0.3, 1.5)
        for values in (norm.bias.data, norm.running_mean):
            values.normal_(0, 0.2)
        # Trained models have channels that are all bias, which would overflow int32.
        norm.weight.data[0], norm.bias.data[0] = 1e-9, 1
    (model if head else model.resnet).save_pretrained(folder)
    transformers.ConvNextImageProcessorPil(size={"shortest_edge": 50}).save_pretrained(folder)
    return folder


def correlations(output):
    return [float(value) for value in re.findall(r"%\) +(\S+)$", output, re.MULTILINE)]


@pytest.mark.parametrize(("layer_type", "convolutions"), [("bottleneck", 14), ("basic", 10)])
def test_a_random_resnet_in_a_folder(handle, run, tmp_path, layer_type, convolutions):
    code, printed = run(handle, save_resnet(tmp_path, layer_type=layer_type), "--batch", 7)
    assert code == 0, printed
    assert len(correlations(printed.out)) == 5 and min(correlations(printed.out)) > 0.999
    assert sum(map(int, re.findall(r"(\d+) by \w+", printed.out))) == convolutions
    assert re.search(r"batch 7:\n +[\d,.]+  oprkit int8\n +[\d,.]+  PyTorch fp16 channels-last", printed.out)


@pytest.mark.download
def test_resnet_50(handle):
    result = subprocess.run([sys.executable, EXAMPLE, "--device", str(handle.device)], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert all(result.stdout.count(name) == 2 for name in ("tripod", "Egyptian cat", "espresso"))
    assert min(correlations(result.stdout)) > 0.96


def test_a_different_top_class_is_a_failure(cpu_handle, example, run, tmp_path, monkeypatch):
    forward = example.Int8ResNet.__call__

    def spoil_a_repeat(network):
        logits = forward(network)
        logits[6] *= -1
        return logits

    monkeypatch.setattr(example.Int8ResNet, "__call__", spoil_a_repeat)
    assert run(cpu_handle, save_resnet(tmp_path), "--batch", 7)[0] == "The top class differs for camera.png."


def test_photographs_in_other_modes_and_orientations(cpu_handle, example, run, tmp_path):
    from PIL import ExifTags, Image

    pixels = np.random.default_rng(0).integers(256, size=(30, 40), dtype=np.uint8)
    grey, exif = Image.fromarray(pixels), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    grey.save(tmp_path / "grey.png")
    grey.convert("RGBA").save(tmp_path / "alpha.png")
    grey.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(pixels.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(pixels.astype(np.int32) * 257).save(tmp_path / "deep.pgm")
    grey.convert("I").save(tmp_path / "int32.tif")
    paths = sorted(tmp_path.iterdir())
    for path in paths:
        np.testing.assert_array_equal(example.load_photograph(path), grey.convert("RGB"), path.name)
    assert run(cpu_handle, save_resnet(tmp_path / "model"), "--images", *paths)[0] == 0


def test_bad_input_gets_one_line(cpu_handle, run, tmp_path):
    import transformers

    model = save_resnet(tmp_path / "model")
    transformers.BertConfig().save_pretrained(tmp_path / "bert")
    for arguments, words in [
        ((model, "--images", tmp_path / "absent.png"), "absent.png: No such file"),
        ((model, "--images", model / "config.json"), "cannot identify image"),
        ((model, "--batch", 4), "at least 5"),
        ((tmp_path,), str(tmp_path)),
        ((tmp_path / "bert",), "needs a ResNet"),
        ((save_resnet(tmp_path / "gelu", hidden_act="gelu"),), "ReLU"),
        ((save_resnet(tmp_path / "headless", head=False),), "classifier"),
    ]:
        code, printed = run(cpu_handle, *arguments)
        assert code == 2 and words in printed.err and printed.err.count("\n") == 1, printed.err
