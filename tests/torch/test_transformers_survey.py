"""Every model type that Transformers lists: it equals eager, or it is refused and the manual says so."""

import re
from pathlib import Path

import pytest
from survey.compare import NotBuiltError, compare
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

import oprkit.torch as okt

okt.register_with_transformers()

TESTS = Path(__file__).parents[1]
QUICK = ("bloom", "deepseek_v32", "deepseek_v4", "gpt_neo", "lfm2", "phi4_multimodal_vision", "qwen2_vl", "wav2vec2")
NOT_BUILT = set(re.sub("#.*", "", (TESTS / "support" / "survey" / "not_built.txt").read_text()).split())


def refusals_in_the_manual():
    """For each type, the row of the table that names it, and whether that holds for only some releases."""
    section = (TESTS.parent / "docs/reference/transformers.md").read_text().split("## Refused models")[1]
    rows = re.findall(r"^\| (.+?) \| (.+) \|$", section, re.MULTILINE)
    return {name: (what, bool(mark)) for what, names in rows for name, mark in re.findall(r"`([\w.-]+)`(†?)", names)}


def what_is_refused(outcomes):
    refused = {name for name, outcome in outcomes.items() if outcome.startswith("refused")}
    if any("packed" not in name for name in refused):
        return "Any input"
    if "packed by a collator" in refused:
        return "Packed batches"
    if "packed by positions" in refused:
        return "Packed batches without `cu_seq_lens_*`"
    return "Packed batches without `position_ids`" if refused else None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "model_type", [pytest.param(x, marks=() if x in QUICK else pytest.mark.survey) for x in CONFIG_MAPPING_NAMES]
)
def test_a_model_type_equals_eager_or_is_refused(monkeypatch, model_type):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # EdgeTAM's default config would download
    try:
        outcomes = compare(model_type)
    except NotBuiltError as reason:
        assert model_type in NOT_BUILT and model_type not in QUICK, reason
        pytest.skip(f"not built: {reason}")
    assert not {name: outcome for name, outcome in outcomes.items() if outcome.startswith("WRONG")}
    assert set(outcomes.values()) != {"eager cannot"}
    documented, depends_on_release = refusals_in_the_manual().get(model_type, (None, False))
    assert what_is_refused(outcomes) == documented or (depends_on_release and what_is_refused(outcomes) is None)
