import pytest

from tests.fake_gpus import FakeGpus


@pytest.fixture
def gpus(local_world):
    """Two GPUs for each of `local_world`'s nodes, with a project that is pushed."""
    fake = FakeGpus(local_world.project.parent / f"{local_world.project.name}-gpus", count=4)
    local_world.env["PATH"] = f"{fake.folder}:{local_world.env['PATH']}"
    local_world.spin("push")
    return fake
