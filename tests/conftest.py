import pytest
from hypothesis import settings
from threadpoolctl import threadpool_limits

from oprkit.handle.cuda import nvrtc
from oprkit.opr.core.tuning import store
from oprkit.testing.pytest_plugin import skip_unsupported

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def one_thread_a_worker():
    """The matrices here are small, and pytest-xdist already uses every core."""
    with threadpool_limits(1):
        yield


@pytest.fixture(scope="session", autouse=True)
def no_tuned_results(tmp_path_factory):
    """What this machine's user has tuned must not steer the tests."""
    folder = tmp_path_factory.mktemp("tuning")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "cache_folder", lambda: folder)
        yield


@pytest.fixture
def needs_nvrtc():
    try:
        nvrtc.version()
    except ImportError as error:
        pytest.skip(f"needs the cuda12 or cuda13 extra: {error}")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty tuning cache. Compiled kernels stay where they are."""
    monkeypatch.setattr(store, "cache_folder", lambda: tmp_path / "cache")
    return store.TuningCache()


@pytest.fixture
def make(handle):
    from torch_helpers import Maker  # here, so that the tests of a CUDA 12 install need no torch

    return Maker(handle.device)


@pytest.fixture
def hopper(cuda_handle):
    if cuda_handle.gpu.sm != 90:
        skip_unsupported(cuda_handle, "wgmma needs sm_90")
    return cuda_handle
