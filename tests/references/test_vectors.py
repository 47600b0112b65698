"""Operators against results from MegEngine and PyTorch."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import backward_arguments, each_algorithm, each_policy, on

import oprkit as ok

VECTORS = Path(__file__).parent / "vectors"
FILES = sorted(VECTORS.glob("multi_head_attn/*.npz"))
CONV_FILES = sorted([*VECTORS.glob("conv_bias/*.npz"), *VECTORS.glob("relayout_format/*.npz")])


def test_the_vectors_are_there():
    assert (len(FILES), len(CONV_FILES)) == (22, 33)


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


@pytest.mark.parametrize("weights", [True, False], ids=["weights", "no-weights"])
@pytest.mark.parametrize("file", [file for file in FILES if "inference" not in file.stem], ids=lambda file: file.stem)
def test_gradients_after_each_forward_algorithm(handle, file, weights):
    vector = dict(np.load(file))
    param = json.loads(str(vector["meta"]))["param"] | {"need_weights": weights}
    forward, backward = (handle.create_operator(f"MultiHeadAttn{way}", **param) for way in ("Forward", "Backward"))
    inputs = on(handle, {name: vector[name] for name in forward.inputs if name in vector})
    expected = {name: vector[name] for name in backward.outputs if name in vector and vector[name].size}
    ran = set()
    for first in each_algorithm(forward, **inputs):
        arguments = backward_arguments(backward, inputs, forward(**inputs), handle.tensor(vector["diff"]))
        for second in each_algorithm(backward, **arguments):
            found = backward(**arguments)._asdict()
            for name, gradient in expected.items():
                tolerance = 1e-5 * max(1, np.abs(gradient).max())
                np.testing.assert_allclose(found[name].numpy(), gradient, 0, tolerance, err_msg=f"{first}, {second}")
            ran.add(second)
    assert ran >= {"proxy", "fused"}
    assert expected.keys() >= {"dqueries", "dkeys", "dvalues"}


@pytest.mark.parametrize("file", CONV_FILES, ids=lambda file: file.stem)
def test_convolution_and_its_formats(handle, file):
    vector = dict(np.load(file))
    meta = json.loads(str(vector.pop("meta")))
    makers = {"int8": ok.QuantizedS8, "int32": ok.QuantizedS32}
    dtypes = {name: makers[vector[name].dtype.name](scale) for name, scale in meta["scales"].items() if name in vector}
    expected, operator = vector.pop("dst"), handle.create_operator(meta["opr"], **meta["param"])
    arguments = {name: handle.tensor(array, dtypes.get(name)) for name, array in vector.items()}
    arguments["dst"] = dtypes.get("dst", ok.float32)
    policies = []
    for policy in each_policy(operator, **arguments):
        is_exact = ok.Attribute.EXACT in operator.plan(**arguments).attribute
        tolerance = 1 - is_exact if "dst" in dtypes else 1e-5 * max(1, np.abs(expected).max())
        actual = operator(**arguments).dst.numpy().astype(np.float64)
        np.testing.assert_allclose(actual, expected, 0, tolerance, err_msg=str(policy))
        policies.append(policy.algo)
    assert "fallback_nchw_qs8" in policies if file.stem.startswith("q8_nchw_") else policies
