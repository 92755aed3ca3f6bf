"""What a supervisor leaves to its successor in memory: its secrets, and the descriptors that hold its GPUs.

They lie unread in a socket whose other end the watchdog holds. So they outlive the supervisor, and touch no disk.
"""

from __future__ import annotations

import array
import contextlib
import json
import socket
from typing import Any, Mapping, Sequence

from spin_agent.shared.jobs import NodeParams

_MOST_DESCRIPTORS = 250


class Handover:
    def __init__(self) -> None:
        self._writing, self.reading = socket.socketpair()

    def put(self, fields: Mapping[str, object], descriptors: Sequence[int] = ()) -> None:
        """What does not fit is lost, and the successor then gets it as it would after a reboot."""
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))] if descriptors else []
        with contextlib.suppress(OSError):
            self._writing.sendmsg([b"\n" + json.dumps(fields).encode()], rights, socket.MSG_DONTWAIT)

    def leave(self, params: NodeParams, claim: Sequence[int]) -> None:
        """Put the parameters that are not on disk, and a claim that has not been put before."""
        if claim:
            self.put({"devices": params["devices"], "gpu_env": params["gpu_env"]}, claim)
        self.put({"secrets": params["secrets"], "base_env": params["base_env"] if params["has_given_env"] else None})

    def close(self) -> None:
        self._writing.close()
        self.reading.close()


def take(descriptor: int) -> tuple[dict[str, Any], list[int]]:
    """Read all that was put, and close the socket."""
    text, descriptors = b"", array.array("i")
    with socket.socket(fileno=descriptor) as sock, contextlib.suppress(BlockingIOError):
        while True:
            data, ancillary, _, _ = sock.recvmsg(1 << 16, socket.CMSG_SPACE(4 * _MOST_DESCRIPTORS), socket.MSG_DONTWAIT)
            if not data:
                break
            text += data
            for _, _, numbers in ancillary:
                descriptors.frombytes(numbers)
    fields: dict[str, Any] = {}
    for line in text.split(b"\n"):
        with contextlib.suppress(ValueError):  # it was cut short
            fields.update(json.loads(line))
    return fields, descriptors.tolist()
