"""The example plugin, installed by pip, and a broken one."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"
CLI = ("-c", "import oprkit.cli; oprkit.cli.app()")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(EXAMPLE, folder / "source")
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", folder / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    return folder / "site"


def python(folder, *words, cache=None):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])}
    environment |= {"OPRKIT_CACHE_DIR": str(cache)} if cache else {}
    result = subprocess.run(
        [sys.executable, *map(str, words)], env=environment, cwd=folder, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def test_both_additions_are_listed(site):
    listed = {each["name"]: each["algorithms"] for each in json.loads(python(site, *CLI, "list", "--json").stdout)}
    assert listed["RmsNorm"] == {"cpu": ["naive"], "cuda": ["block_rows"]}
    assert listed["SoftmaxForward"]["cuda"] == ["warp_rows", "short_rows"]


def test_both_take_part_in_selection(site, handle, tmp_path):
    def trials(*problem):
        words = (*CLI, "tune", *problem, "--device", handle.device, "--json")
        (result,) = json.loads(python(site, *words, cache=tmp_path).stdout)
        return {each["policy"]["algo"] for each in result["trials"] if each["microseconds"]}

    assert "short_rows" in trials("Softmax", "src=float32[20000,8]")
    assert trials("RmsNorm", "src=float16[64,900]", "weight=float16[900]") == {
        "naive" if handle.device.kind == "cpu" else "block_rows"
    }


def test_two_lines_generate_its_tests(site, handle):
    shutil.copy(EXAMPLE / "test_plugin.py", site / f"test_{handle.device.kind}.py")
    options = ("-v", "-p", "oprkit.testing.pytest_plugin", "--require-gpu", "-k", f"[{handle.device.kind}-")
    output = python(site, "-m", "pytest", f"test_{handle.device.kind}.py", *options).stdout
    assert "RmsNorm-strided" in output
    assert "test_built_in_cases" in output
    assert re.search(r"test_built_in_cases\S+ PASSED|test_own_cases\S+-short_rows\] PASSED", output)


def test_its_kernels_compile(site):
    pytest.importorskip("cuda.bindings.nvrtc")
    script = """
import oprkit_example, oprkit.testing as testing
handle = testing.OfflineHandle()
for case in testing.load_specs(oprkit_example.SPECS):
    for name in case.available:
        operator = handle.create_operator(case.operator)
        operator.execution_policy = name
        operator.plan(**case.layouts())
print(*sorted({kernel.entry for kernel in handle.kernels}))"""
    assert python(site, "-c", script).stdout.split() == ["rms_norm", "short_softmax"]


def test_a_plugin_that_fails_is_reported_and_leaves_nothing_behind(site, tmp_path):
    shutil.copytree(site, tmp_path, dirs_exist_ok=True)
    (tmp_path / "broken-1.dist-info").mkdir()
    (tmp_path / "broken-1.dist-info" / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (tmp_path / "broken-1.dist-info" / "entry_points.txt").write_text("[oprkit.plugins]\nbroken = broken\n")
    toy = (Path(__file__).parents[1] / "support" / "toy_operator.py").read_text()
    (tmp_path / "broken.py").write_text(
        f"{toy}\ndefine('Half')\nadd_algorithm('Softmax', 'half')\nimport oprkit_example, not_installed"
    )
    listed = python(tmp_path, *CLI, "list")
    assert (
        listed.stderr
        == "oprkit: warning: the oprkit plugin 'broken' is skipped: "
        + "ModuleNotFoundError: No module named 'not_installed'\n"
    )
    assert "short_rows" in listed.stdout
    assert "half" not in listed.stdout.lower()
    assert "skipped: ModuleNotFoundError" in python(tmp_path, *CLI, "info").stdout
