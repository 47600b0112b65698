"""The layer against results from MegEngine and PyTorch."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import each_algorithm, on

import oprkit as ok

FILES = sorted((Path(__file__).parent / "vectors" / "multi_head_attn").glob("*.npz"))


def test_the_vectors_are_there():
    assert len(FILES) == 22


@pytest.mark.parametrize("weights", [True, False], ids=["weights", "no-weights"])
@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_forward(handle, file, weights):
    vector = dict(np.load(file))
    meta = json.loads(str(vector["meta"]))
    operator = handle.create_operator(meta["opr"], **meta["param"] | {"need_weights": weights})
    inputs = on(handle, {name: vector[name] for name in ok.MultiHeadAttnForward.inputs if name in vector})
    ran = []
    for algorithm in each_algorithm(operator, **inputs):
        result = operator(**inputs)
        assert (result.attn_weight is not None) == weights
        for name in ("out", "attn_weight")[: 1 + weights]:
            tolerance = 1e-5 * max(1, np.abs(vector[name]).max())
            np.testing.assert_allclose(getattr(result, name).numpy(), vector[name], 0, tolerance, err_msg=algorithm)
        ran.append(algorithm)
    assert "proxy" in ran
    assert ("fused" in ran) != weights
