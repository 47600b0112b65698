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
