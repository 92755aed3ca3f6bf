"""Looking at trees of files, and making content."""

import contextlib
import os
import random

MB = 1 << 20


def noise(size, seed=0):
    """Bytes that do not compress."""
    return random.Random(seed).randbytes(size)


def contents(root):
    """Each file's bytes and each link's target, without Spin's own folder."""
    found = {}
    for folder, inner, names in os.walk(root):
        for name in [*inner, *names]:
            path = os.path.join(folder, name)
            if os.path.islink(path):
                found[os.path.relpath(path, root)] = os.readlink(path)
            elif os.path.isfile(path):
                with open(path, "rb") as file:
                    found[os.path.relpath(path, root)] = file.read()
    return {path: value for path, value in found.items() if not path.startswith(".spin/")}


def put(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)


def everywhere(world):
    """What the workspaces hold, which must be the same."""
    first, *others = (contents(world.workspace(node)) for node in world.nodes)
    assert all(other == first for other in others), "the workspaces differ"
    return first


def size_on_disk(root):
    return sum(os.lstat(f"{folder}/{name}").st_blocks * 512 for folder, _, names in os.walk(root) for name in names)


def staged(world, node):
    return size_on_disk(world.workspace(node) / ".spin/stage")


def agents(world, node=None):
    """The lingering agents, and not the bridges to them, which stay in the home folder."""
    found = []
    for process in world.cluster.processes(node):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
            if "exec(sys.stdin" in " ".join(process.cmdline) and os.readlink(f"/proc/{process.pid}/cwd") == "/":
                found.append(process.pid)
    return found
