"""Whatever a vendor library raises, its algorithm is unavailable with the reason, and the others still serve."""

from unittest.mock import MagicMock, Mock

import pytest

import oprkit as ok
from oprkit.algos.basic.matrix_mul import cublaslt
from oprkit.algos.toolkit import cudnn_library
from oprkit.handle.registry import registry
from oprkit.testing import OfflineHandle

HALF = ok.TensorLayout((2, 64, 64, 64), ok.float16)
MATRIX = ok.TensorLayout((64, 64), ok.float16)
PROBLEMS = {
    "cudnn": [
        ("FusedAttn", (HALF, HALF, HALF)),
        ("ConvBias", (HALF, ok.TensorLayout((8, 64, 3, 3), ok.float16))),
    ],
    "cublaslt": [("MatrixMul", (MATRIX, MATRIX))],
}


@pytest.fixture
def libraries(monkeypatch):
    """Mocks that take every problem, by the name of their algorithms."""
    cudnn = MagicMock(__version__="1.35.1", **{"backend_version.return_value": 92900})
    cudnn.pygraph().sdpa.return_value = (Mock(), Mock())
    mocks = {"cudnn": Mock(return_value=cudnn), "cublaslt": Mock(return_value=MagicMock())}
    monkeypatch.setattr(cublaslt, "_lt", mocks["cublaslt"])
    for module in (cudnn_library, ok.algos.attention.forward.cudnn_graph, ok.algos.conv.conv_bias.cudnn):
        monkeypatch.setattr(module, "frontend", mocks["cudnn"])
    remembered = (cudnn_library.check_installation, cublaslt._version)
    for function in remembered:
        function.cache_clear()
    yield mocks
    for function in remembered:
        function.cache_clear()


def fail(loader, call, error):
    """Without a `call`, it is the import that fails."""
    loader.configure_mock(**{f"return_value.{call}.side_effect" if call else "side_effect": error("it broke")})


@pytest.mark.parametrize("error", [TypeError, OSError])
@pytest.mark.parametrize(
    ("algorithm", "call"),
    [
        *(("cudnn", call) for call in (None, "backend_version", "create_handle", "set_stream", "pygraph")),
        *(("cudnn", f"pygraph.return_value.{call}") for call in ("validate", "build_plans", "get_workspace_size")),
        *(("cublaslt", call) for call in (None, "get_version", "create", "matmul_desc_create")),
    ],
)
def test_a_failure_before_running_makes_the_algorithm_unavailable(libraries, algorithm, call, error):
    fail(libraries[algorithm], call, error)
    handle = OfflineHandle()
    handle.can_launch = True
    for operator, layouts in PROBLEMS[algorithm]:
        explanation = handle.create_operator(operator).explain(*layouts)
        assert f"{error.__name__}: it broke" in explanation[algorithm].reason
        assert explanation.chosen not in (None, algorithm)


@pytest.mark.parametrize(
    ("algorithm", "library", "call"),
    [("cudnn", "cuDNN", "backend_version_string"), ("cublaslt", "cuBLASLt", "get_version")],
)
def test_a_version_that_cannot_be_read_gives_the_reason(libraries, algorithm, library, call):
    fail(libraries[algorithm], call, KeyError)
    assert "it broke" in registry.libraries[library]().reason


def test_a_failure_of_cublaslt_while_running_is_a_device_error(libraries):
    fail(libraries["cublaslt"], "matmul", TypeError)
    product = MagicMock(_layouts=range(4))
    launch = cublaslt._Product.bind(product, dict.fromkeys("abc", Mock()), Mock())
    with pytest.raises(ok.DeviceError, match=r"cuBLASLt failed to run \(TypeError: it broke\)"):
        launch(0)
