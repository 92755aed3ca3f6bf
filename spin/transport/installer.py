"""Runs on the node, sent as text: install the agent unless this version is there, then bridge to it.

It must parse on any Python 3, if only to say that the Python is too old.
"""

import errno
import hashlib
import json
import os
import stat
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _is_whole(folder: str, version: str, source_size: int) -> bool:
    """A power cut or a /tmp cleaner may have damaged the agent. Its version is its sources' hash, so check that."""
    paths = [os.path.join(at, name) for at, _, names in os.walk(folder) for name in names if name.endswith(".py")]
    if sum(map(os.path.getsize, paths)) > source_size:
        return False
    parts = []
    for path in sorted(paths):
        with open(path, "rb") as file:
            parts += [os.fsencode(path[len(folder) + 1 :]), file.read()]
    return hashlib.sha256(b"\0".join(parts)).hexdigest().startswith(version)


def _unpack(archive: bytes, folder: str, version: str, source_size: int) -> None:
    import shutil
    import zlib

    unfinished = folder + "." + os.urandom(4).hex()
    try:
        parts = iter(zlib.decompress(archive).split(b"\0"))
        for name in parts:
            path = os.path.join(unfinished, name.decode())
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "wb") as file:
                file.write(next(parts))
        if os.path.isdir(folder) and not _is_whole(folder, version, source_size):
            shutil.rmtree(folder)
        os.rename(unfinished, folder)
    except OSError:
        if not _is_whole(folder, version, source_size):  # else a node that shares this home was quicker
            raise
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def _install(archive: bytes, state: str, version: str, source_size: int) -> str:
    """Return the agent's folder. If home is full it is a temporary one, or `clean` could never free any space."""
    try:
        folder = os.path.join(state, "agents", version)
        os.makedirs(state, 0o700, exist_ok=True)
        _unpack(archive, folder, version, source_size)
        return folder
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        for parent in filter(None, (os.environ.get("TMPDIR"), "/tmp", "/var/tmp", "/dev/shm")):
            private = os.path.join(os.path.abspath(parent), "spin-" + str(os.getuid()))
            try:
                os.makedirs(private, 0o700, exist_ok=True)
                found = os.lstat(private)
                if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077:
                    folder = os.path.join(private, "agents", version)
                    _unpack(archive, folder, version, source_size)
                    return folder
            except OSError:
                continue
        raise


def install_and_bridge(
    marker: str,
    version: str,
    size: int,
    source_size: int,
    node: str,
    home: str,
    state: str,
    mux_arguments: "dict[str, Any] | None",
) -> None:
    def say(*words: str) -> None:
        os.write(1, ("\n" + marker + json.dumps(words) + "\n").encode())

    if sys.version_info < (3, 8):  # noqa: UP036
        say("error", "its Python is " + sys.version.split()[0], "Set `python:` to one that is 3.8 or later.")
        return
    home = home or os.path.expanduser("~")
    state = state or os.path.join(os.environ.get("XDG_STATE_HOME") or os.path.join(home, ".local", "state"), "spin")
    folder = os.path.join(state, "agents", version)
    try:
        if not _is_whole(folder, version, source_size):
            say("send")
            folder = _install(sys.stdin.buffer.read(size), state, version, source_size)
        if os.access(folder, os.W_OK):
            os.utime(folder)  # `clean`, on another node that shares this home, spares what was used of late
        sys.path.insert(0, folder)
        from spin_agent.server import bridge
        from spin_agent.shared import paths

        if mux_arguments is None:
            agent = bridge.connect(paths.NodePaths(node, home, state))
        else:
            from spin_agent.server import node_end

            agent = node_end.connect(paths.NodePaths(node, home, state), **mux_arguments)
    except OSError as error:
        say(
            "error",
            "the agent cannot be installed: " + str(error),
            "Spin needs a writable home folder with free space.",
        )
    except ImportError as error:
        say("error", "its Python lacks a standard module: " + str(error), "Set `python:` to a complete one.")
    except Exception as error:
        if not hasattr(error, "next_step"):  # not an AgentError, whose class comes with the agent
            raise
        say("error", str(error), error.next_step)
    else:
        say("ready")
        bridge.pump(agent)
