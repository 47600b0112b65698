import pytest
from hypothesis import settings
from threadpoolctl import threadpool_limits

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def one_thread_a_worker():
    """The matrices here are small, and pytest-xdist already uses every core."""
    with threadpool_limits(1):
        yield
