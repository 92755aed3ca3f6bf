import pytest

from spin.syncset import SyncSet


@pytest.fixture
def syncset(local_world, monkeypatch):
    """The Python API on `local_world`, for tests that must act in the middle of a transfer or right after it."""
    for name, value in local_world.env.items():
        monkeypatch.setenv(name, value)
    with SyncSet.load("myset", local_world.project) as syncset:
        yield syncset
