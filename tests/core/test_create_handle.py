from unittest.mock import Mock

import pytest

import oprkit as ok
from oprkit.handle import create


@pytest.fixture
def driver_without_packages(monkeypatch):
    def missing(*_):
        raise ModuleNotFoundError("No module named 'cupy'")

    monkeypatch.setattr(create, "CudaHandle", missing)
    return lambda version: monkeypatch.setattr(create, "driver_version", lambda: version)


@pytest.mark.parametrize(("version", "extra"), [(12080, "cuda12"), (13000, "cuda13")])
def test_falling_back_beside_a_driver_warns_and_names_the_extra(driver_without_packages, version, extra):
    driver_without_packages(version)
    with pytest.warns(RuntimeWarning, match=rf"running on the CPU.*oprkit\[{extra}\].*cupy"):
        assert str(ok.create_handle().device) == "cpu"
    with pytest.raises(ok.DeviceError, match=extra):
        ok.create_handle("cuda")


@pytest.mark.parametrize("error", [RuntimeError, OSError, AttributeError])
def test_any_failure_of_a_gpu_package_is_a_device_error(monkeypatch, error):
    monkeypatch.setattr(create, "CudaHandle", Mock(side_effect=error("the driver is insufficient")))
    monkeypatch.setattr(create, "driver_version", lambda: 12080)
    with pytest.raises(ok.DeviceError, match=rf"oprkit\[cuda12\].*{error.__name__}: the driver is insufficient"):
        ok.create_handle("cuda")


def test_a_compiler_too_new_for_the_driver_is_reported_before_any_kernel(monkeypatch):
    monkeypatch.setattr(create, "CudaHandle", Mock())
    monkeypatch.setattr(create.nvrtc, "version", lambda: "13.5 (1 bytes)")
    monkeypatch.setattr(create, "driver_version", lambda: 13000)
    assert ok.create_handle("cuda") is create.CudaHandle.return_value
    monkeypatch.setattr(create, "driver_version", lambda: 12080)
    with pytest.raises(ok.DeviceError, match=r"oprkit\[cuda12\].*runs CUDA 12, and NVRTC is 13\.5"):
        ok.create_handle("cuda")


@pytest.mark.filterwarnings("error")
def test_without_a_driver_the_cpu_is_silent(driver_without_packages):
    driver_without_packages(None)
    assert str(ok.create_handle().device) == "cpu"
    with pytest.raises(ok.DeviceError, match="needs an NVIDIA driver"):
        ok.create_handle("cuda:0")


@pytest.mark.parametrize("device", ["gpu", "cuda:-1", "cuda:x", 0])
def test_an_unknown_device_is_refused(device):
    with pytest.raises(ValueError, match="must be 'cpu', 'cuda' or 'cuda:N'"):
        ok.create_handle(device)
