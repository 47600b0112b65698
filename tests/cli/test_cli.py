"""The `oprkit` command."""

import json

import pytest
from typer.testing import CliRunner

from oprkit.cli import app, inventory

pytestmark = pytest.mark.usefixtures("cache")
ATTENTION = ["FusedAttn", "q=float16[2,40,4,64]", "k=float16[2,40,2,64]", "v=float16[2,40,2,64]", "causal=true"]
SPEC = """version: 1
FusedAttn:
  cases:
    padded: {sweep: {N: [5, 70]}, param: {alignment: top_left, scale: 1e-1}, q: "float16[2,N,2,64]", k: "float16[2,9,2,64]", v: "float16[2,9,2,64]", seqlens_k: "int32[2] values(9,4)"}
    rank: {q: "float16[2]", k: "float16[2]", v: "float16[2]", refused: it must be}
"""  # noqa: E501


def oprkit(*words, status=0):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in words else result.output


@pytest.fixture
def spec(tmp_path):
    (tmp_path / "my specs.yaml").write_text(SPEC, "utf-8-sig", newline="\r\n")
    return tmp_path / "my specs.yaml"


def test_info_lists_the_device(handle):
    found = oprkit("info", "--json")
    assert str(handle.device) in [each["device"] for each in found["devices"]]
    assert ("NVRTC" in found["versions"]) >= (handle.device.kind == "cuda")
    assert found["versions"]["NumPy"] in oprkit("info")


@pytest.mark.parametrize(("driver", "extra"), [(12080, "cuda12"), (13000, "cuda13")])
def test_info_says_what_to_install(monkeypatch, driver, extra):
    monkeypatch.setattr(inventory, "driver_version", lambda: driver)
    monkeypatch.setattr(inventory, "_installed", lambda names: "2" if names == ("numpy",) else None)
    assert oprkit("info", "--json")["missing"]["CuPy"] == f"pip install 'oprkit[{extra}]'"


def test_list_has_operators_params_and_algorithms():
    conv = next(each for each in oprkit("list", "--json") if each["name"] == "ConvBiasForward")
    assert conv["algorithms"]["cuda"][:4] == ["sliding", "sliding_mma", "wgmma", "mma"]
    assert conv["param"]["pad_h"] == {"default": 0}
    assert "nonline_mode = IDENTITY  (IDENTITY, RELU" in oprkit("list", "ConvBias")
    assert "latent_mma, cudnn, simt, proxy" in oprkit("list")


def test_explain_works_for_a_gpu_that_is_not_here():
    (found,) = oprkit("explain", *ATTENTION, "--device", "sm_80", "--workspace-limit", 0, "--json")
    statuses = {each["name"]: each["status"] for each in found["algorithms"]}
    declining = ("step", "split_kv", "wgmma", "latent", "latent_mma", "padded", "simt", "cudnn")
    assert statuses == dict.fromkeys(declining, "unavailable") | {"mma": "chosen", "proxy": "excluded"}
    assert "it is NAIVE" in oprkit("explain", *ATTENTION, "--device", "cpu", "--exclude", "naive")


def test_bench_stores_nothing_and_tune_steers_explain(handle, spec, tmp_path):
    device = ("--device", handle.device)
    assert "the heuristic's choice" in oprkit("bench", *ATTENTION, *device)
    assert oprkit("cache", "show", "--json")["results"] == []
    tuned = oprkit("tune", spec, *device, "--json")
    assert [each["case"] for each in tuned] == ["FusedAttnForward-padded-5", "FusedAttnForward-padded-70"]
    assert tuned[0]["best"] in oprkit("cache", "show")

    assert "exported 2" in oprkit("cache", "export", tmp_path / "ship.json")
    oprkit("cache", "clear")
    assert not any(each["tuned"] for each in oprkit("explain", spec, *device, "--json"))
    assert "imported 2" in oprkit("cache", "import", tmp_path / "ship.json")
    (found,) = oprkit("explain", spec, *device, "--match", "70", "--json")
    assert (found["tuned"], found["chosen"]) == (True, tuned[1]["trials"][0]["policy"]["algo"])


def test_bench_passes_over_cases_that_have_nothing_to_time(spec):
    spec.write_text(f'{SPEC}Softmax:\n  cases:\n    empty: {{src: "float32[0]"}}\n    one: {{src: "float32[1]"}}')
    assert "skipped SoftmaxForward-empty" in oprkit("bench", spec, "--device", "cpu")
    assert len(oprkit("bench", spec, "--device", "cpu", "--algorithm", "proxy", "--json")) == 2


def test_check_runs_the_built_in_specs_or_a_file_and_fails_with_it(handle, spec):
    device = ("--device", handle.device)
    assert oprkit("check", "--match", "Fill", *device, "--json")["passed"] > 0
    assert " 0 failed" in oprkit("check", spec, *device, "--jobs", 2, "--algorithm", "proxy")
    spec.write_text(SPEC.replace("refused: it must be", "refused: other words"))
    assert "FAILED my specs.yaml: FusedAttnForward-rank" in oprkit("check", spec, *device, "--match", "rank", status=1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["explain", "FusedAtn"], "did you mean 'FusedAttn'"),
        (["explain", *ATTENTION, "casual=1"], "did you mean 'causal'"),
        (["explain", *ATTENTION, "causal=false"], "'causal' is given twice"),
        (["explain", *ATTENTION, "scale=big"], "scale is 'big'"),
        (["explain", *ATTENTION, "--require", "exakt"], "did you mean 'EXACT'"),
        (["bench", "Softmax", "src=float32[2]", "normal(0,1)"], "quote a tensor that has spaces"),
        (["tune", "Softmax"], "src is missing"),
        (["tune", "missing.yaml"], "missing.yaml: No such file"),
        (["check", "--match", "nothing-like-it"], "no case whose name contains"),
        (["check", "--match", "Fill", "--algorithm", "wgmma"], "algorithm of those cases 'wgmma'"),
        (["cache", "import", "missing.json"], "missing.json: No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_a_mistake_gets_a_message(words, message):
    assert message in oprkit(*words, status=1)


def test_a_mistake_that_shows_late_names_its_case_and_keeps_the_rest(spec):
    spec.write_text(SPEC.replace(", refused: it must be", ""))
    output = oprkit("explain", spec, "--device", "cpu", status=1)
    assert "padded-70: FusedAttnForward" in output
    assert "my specs.yaml: FusedAttnForward: case rank: q is float16[2]" in output
