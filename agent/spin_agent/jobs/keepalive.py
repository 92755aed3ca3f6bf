"""Bringing the agent back while work waits in it: after it is killed, and at boot.

The agent leaves a sleeping `sh` behind, which starts another if this one dies. What the waiting work keeps only in
memory, such as secrets, lies in a file that is in memory too, and that the two share.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import threading

from spin_agent.shared import records
from spin_agent.shared.operations.outages import Supplies
from spin_agent.shared.paths import NodePaths, agent_command
from spin_agent.shared.rpc import write_all


class Keepalive:
    def __init__(self, node_paths: NodePaths) -> None:
        self._node_paths = node_paths
        self._lock = threading.Lock()
        self._held: set[str] = set()
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._memory = -1

    def hold(self, work: str, supplies: Supplies | None) -> None:
        """`work` is the id of a job or a sweep. It goes on waiting even if there are no means to watch over it."""
        with self._lock, contextlib.suppress(OSError):
            self._held.add(work)
            if not has_held(self._node_paths):
                records.write_atomically(_flag(self._node_paths), b"")
            if self._watchdog is None or self._watchdog.poll() is not None:
                self._start()
            if supplies and (supplies["secrets"] or supplies["base_env"]):
                write_all(self._memory, json.dumps([work, supplies]).encode() + b"\n")

    def release(self, work: str) -> None:
        with self._lock:
            self._held.discard(work)
            if self._watchdog and not self._held:
                self._watchdog.communicate(b"\n")
                os.close(self._memory)
                self._watchdog, self._memory = None, -1

    def _start(self) -> None:
        if self._memory < 0:  # only Linux has files in memory; elsewhere a controller must bring the secrets again
            self._memory = os.memfd_create("spin") if hasattr(os, "memfd_create") else os.open(os.devnull, os.O_RDWR)
        script = 'read -r _ || exec "$@"'  # the pipe closes without a line only if the agent dies
        argv = ["/bin/sh", "-c", script, "spin-keepalive", *_revival(self._node_paths), str(self._memory)]
        self._watchdog = subprocess.Popen(argv, stdin=subprocess.PIPE, pass_fds=[self._memory], start_new_session=True)


def left_behind(memory: int) -> dict[str, Supplies]:
    """What a dead agent held, by the id of its work."""
    supplies: dict[str, Supplies] = {}
    with open(memory, "rb") as file:
        file.seek(0)
        for line in file:
            with contextlib.suppress(ValueError):  # it was cut short
                supplies.update([json.loads(line)])
    return supplies


def at_boot(node_paths: NodePaths) -> None:
    """Start an agent if work has ever waited here. One that finds none leaves after ten minutes."""
    if has_held(node_paths):
        subprocess.run(_revival(node_paths), check=False)


def has_held(node_paths: NodePaths) -> bool:
    return os.path.exists(_flag(node_paths))


def _revival(node_paths: NodePaths) -> list[str]:
    return agent_command("server.revival", *node_paths)


def _flag(node_paths: NodePaths) -> str:
    return f"{node_paths.folder}/has-queued"
