"""The demo and the examples."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from oprkit.cli import app

ROOT = Path(__file__).parents[2]


def test_demo_runs_every_algorithm(handle):
    result = CliRunner().invoke(app, ["demo", "--device", str(handle.device)])
    assert result.exit_code == 0, result.output
    errors = dict(re.findall(r"^ (\w+) +[\d,]+ +(\S+e\S+) +[\d,]+", result.output, re.MULTILINE))
    assert set(errors) == set(re.findall(r"^  (\w+) +(?:chosen|available)", result.output, re.MULTILINE)) > {"proxy"}
    assert all(float(error) < 0.03 for error in errors.values())


def test_demo_reports_a_bad_device_in_one_line():
    result = CliRunner().invoke(app, ["demo", "--device", "tpu"])
    assert (result.exit_code, result.output) == (1, "oprkit: device is 'tpu'; it must be 'cpu', 'cuda' or 'cuda:N'\n")


def run_example(name, handle, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *arguments, "--device", str(handle.device)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_bert(handle, *arguments):
    assert "Largest difference from Transformers" in run_example("bert.py", handle, *arguments)


def test_bert_example_on_a_random_model_in_a_folder(handle, tmp_path):
    import transformers

    letters = "abcdefghijklmnopqrstuvwxyz"
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 64}
    transformers.set_seed(0)
    transformers.BertModel(transformers.BertConfig(**sizes, vocab_size=64, initializer_range=0.2)).save_pretrained(
        tmp_path
    )
    vocabulary = {word: index for index, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary, model_max_length=300).save_pretrained(tmp_path)
    run_bert(handle, tmp_path)


@pytest.mark.download
def test_bert_example_on_minilm(handle):
    run_bert(handle)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("model", ["random", "random-deepseek"])
def test_generation_example_on_a_random_model(handle, model, dtype):
    output = run_example("generate.py", handle, model, "--dtype", dtype)
    assert "The results match" in output
    counts = re.search(r"(\d+) of them mixed and (\d+) with a shared prefix; (\d+) prompt tokens reused", output)
    assert all(map(int, counts.groups()))


def test_generation_example_stops_at_an_end_token_of_zero(cpu_handle, tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 16}
    transformers.set_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=6, eos_token_id=0))
    # Token 0 always wins.
    model.model.embed_tokens.weight.data[:] = 1
    model.lm_head.weight.data[0] = 1
    model.save_pretrained(tmp_path)
    words = ["end", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "[PAD]"]
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(tmp_path)
    assert run_example("generate.py", cpu_handle, tmp_path).count(": 'end'\n") == 3


@pytest.mark.download
def test_generation_example_on_smollm(handle):
    assert "Paris" in run_example("generate.py", handle)


def test_training_example_learns_as_pytorch_does(handle):
    output = run_example("train.py", handle, "--steps", "30" if handle.device.kind == "cpu" else "300")
    first, *_, last = map(float, re.findall(r"^ +\d+ +(\S+)", output, re.MULTILINE))
    assert last < 0.7 * first
    assert "The curves agree" in output
