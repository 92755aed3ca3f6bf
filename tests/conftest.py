"""Worlds to test in. Clusters are shared between tests, unless a test breaks its nodes; projects never are."""

import contextlib
import os
import shutil
import signal
import sys

import pytest

from spin.syncset import SyncSet
from tests.cluster import LocalCluster, LoopbackCluster, NamespaceCluster
from tests.cluster.kubernetes import SELECTOR
from tests.cluster.schedulers import KINDS, Schedulers
from tests.fake_gpus import FakeGpus
from tests.forked_spinctl import ForkedSpinctl
from tests.installed_agent import InstalledAgent
from tests.stand_ins import StandIns
from tests.untested import pytest_unconfigure  # noqa: F401
from tests.world import World

SHARED_NODES = 4
QUICK_LOGINS = "KexAlgorithms curve25519-sha256\n"  # OpenSSH's post-quantum default costs ten times as much

# A shell starts background commands with SIGINT ignored, and the tests of Ctrl-C would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def require(missing):
    """Skip, saying what is missing. CI has everything, so there it fails."""
    if missing and os.environ.get("CI"):
        pytest.fail(f"this test must not skip in CI: {missing}")
    if missing:
        pytest.skip(missing)


def new_cluster(kind, count, **options):
    if kind is not LocalCluster:
        options.setdefault("venv", sys.prefix)
    if kind is NamespaceCluster:
        options["sshd_options"] = QUICK_LOGINS + options.get("sshd_options", "")
    return kind(count, **options)


@pytest.fixture(autouse=True)
def own_folders(tmp_path_factory, monkeypatch):
    """Spin's code that is called in this process must not touch the user's state."""
    folder = tmp_path_factory.mktemp("xdg")
    for name in ("CONFIG", "STATE", "CACHE"):
        monkeypatch.setenv(f"XDG_{name}_HOME", str(folder / name))


@pytest.fixture(scope="session")
def open_world():
    """Takes the arguments of World, and returns a context manager for it."""
    with contextlib.closing(ForkedSpinctl()) as forked:
        yield lambda *arguments: contextlib.closing(World(*arguments, forked=forked))


@pytest.fixture(scope="session")
def shared_cluster():
    with contextlib.ExitStack() as stack:
        clusters = {}

        def get(kind):
            if kind not in clusters:
                clusters[kind] = stack.enter_context(new_cluster(kind, SHARED_NODES))
            return clusters[kind]

        yield get


@pytest.fixture(scope="session")
def scheduler():
    """`scheduler("slurm")` is a real one. It takes the place of the one before."""
    with contextlib.closing(Schedulers(SHARED_NODES)) as schedulers:

        def get(transport, **options):
            require(KINDS[transport].available())
            return schedulers.get(transport, **options)

        yield get


def pytest_collection_modifyitems(items):
    """Keep the tests of each scheduler together, so that it starts once."""

    def cluster_of(item):
        world = getattr(item, "callspec", None) and item.callspec.params.get("world")
        return (
            (world, 0) if world in KINDS else next(((kind, 1) for kind in KINDS if kind in item.fixturenames), ("", 0))
        )

    items.sort(key=cluster_of)


@pytest.fixture(
    params=[
        "local",
        "openssh",
        pytest.param("asyncssh", marks=pytest.mark.slow),
        *(pytest.param(kind, marks=pytest.mark.clusters) for kind in KINDS),
    ]
)
def world(request, open_world, shared_cluster, scheduler):
    """Two nodes (of four), over every transport. Without root or sshd, the ssh binary talks to asyncssh's server."""
    if request.param in KINDS:
        cluster = scheduler(request.param)
        with open_world(cluster, request.param) as world:
            world.configure(**{"job": cluster.whole_allocation} if request.param == "slurm" else {"selector": SELECTOR})
            yield world
        return
    kind = LocalCluster if request.param == "local" else LoopbackCluster
    if request.param == "openssh":
        require(not shutil.which("ssh") and "there is no ssh")
        if os.environ.get("CI") or not NamespaceCluster.available():
            kind = NamespaceCluster
    with open_world(shared_cluster(kind), request.param) as world:
        yield world


@pytest.fixture
def local_world(open_world, shared_cluster):
    """For what does not depend on the transport."""
    with open_world(shared_cluster(LocalCluster)) as world:
        yield world


@pytest.fixture
def syncset(local_world, monkeypatch):
    """The Python API on `local_world`, for tests that must act in the middle of a transfer or right after it."""
    for name, value in local_world.env.items():
        monkeypatch.setenv(name, value)
    with SyncSet.load("myset", local_world.project) as syncset:
        yield syncset


@pytest.fixture
def ssh_world(open_world, shared_cluster):
    """Stock OpenSSH hosts, which the test must leave as it found them."""
    require(NamespaceCluster.available())
    with open_world(shared_cluster(NamespaceCluster)) as world:
        yield world


@pytest.fixture(scope="session")
def installed_agent(tmp_path_factory):
    return InstalledAgent(tmp_path_factory.mktemp("agent"))


@pytest.fixture
def own_world(open_world, installed_agent):
    """Make a world on a cluster of the test's own: `own_world(3, shared_home=True)`. All nodes are in the set.

    The agent is installed but not running, unless the test says `installed=False` or logs in as another `user`.
    """
    with contextlib.ExitStack() as stack:

        def make(count=2, *, kind=NamespaceCluster, transport=None, installed=True, **options):
            if kind is NamespaceCluster:
                require(NamespaceCluster.available(delay=bool(options.get("delay"))))
            cluster = stack.enter_context(new_cluster(kind, count, **options))
            if installed and not options.get("user"):
                installed_agent.copy_to(cluster)
            return stack.enter_context(open_world(cluster, transport, count))

        yield make


@pytest.fixture
def gpus(local_world):
    """Two GPUs for each of `local_world`'s nodes, with a project that is pushed."""
    fake = FakeGpus(local_world.project.parent / f"{local_world.project.name}-gpus", count=4)
    local_world.env["PATH"] = f"{fake.folder}:{local_world.env['PATH']}"
    local_world.spin("push")
    return fake


@pytest.fixture
def stand_ins():
    return StandIns
