"""Small pieces that the tests of jobs share."""

import contextlib
import os
import shlex
import signal
from pathlib import Path

from tests.cluster import wait_until

SLEEP = "echo up; exec sleep 600"


def sh(script):
    return ["--", "sh", "-c", script]


def until(path):
    """Shell text that blocks until the test creates a file."""
    return f"until [ -e {shlex.quote(str(path))} ]; do sleep 0.05; done"


class Gate:
    """A file that jobs wait for. Every node of a test cluster can see the folder that projects are in."""

    def __init__(self, world, name="gate"):
        self.path = world.project.with_suffix(f".{name}")
        self.wait = until(self.path)

    def open(self):
        self.path.touch()


def start(world, *arguments):
    """Start a job on all nodes, and return its id once each has printed `up`."""
    job = world.detach("--all", *arguments)
    await_text(world.start("logs", job, "--follow"), "] up", len(world.nodes), then_kill=True)
    return job


def await_text(child, text, count=1, then_kill=False):
    """Read a command's stdout until `text` has been on `count` lines, and return what was read."""
    read = b""
    while sum(text.encode() in line for line in read.splitlines()) < count or not read.endswith(b"\n"):
        piece = os.read(child.stdout.fileno(), 65536)  # unbuffered, so that `communicate` gets all the rest
        assert piece, f"the output ended without {text!r}:\n{read.decode()}\n{child.stderr.read()}"
        read += piece
    if then_kill:
        child.kill()
    return read.decode()


def lines_of(node, output):
    return [line.removeprefix(f"[{node}] ") for line in output.split("\n") if line.startswith(f"[{node}] ")]


def states(info):
    return {node["name"]: node["state"] for node in info["nodes"]}


def blamed(info):
    return info["cause"]["node"], info["cause"]["kind"]


def kill(processes):
    assert processes
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGKILL)


def agents(world, node):
    """On a node with namespaces of its own, any Python that is neither a job's nor a supervisor."""
    pythons = [process for process in world.cluster.processes(node) if "python" in "".join(process.cmdline[:1])]
    return [
        one
        for one in pythons
        if "SPIN_MARKER" not in one.environ and "jobs.supervise.supervisor" not in " ".join(one.cmdline)
    ]


def await_no_processes(world, node=None, timeout=60):
    wait_until(lambda: not world.job_processes(node), "the job's processes to end", timeout)


def job_folder(world, job):
    """A job's record on one of the nodes of a local world."""
    return next(Path(world.env["XDG_STATE_HOME"]).rglob(f"jobs/{job}"))
