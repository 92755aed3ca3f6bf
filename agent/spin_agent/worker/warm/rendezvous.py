"""Holding a warm process back until the master listens.

Warm nodes reach the rendezvous within milliseconds of each other, and one that comes before the master would sleep
for about half a second in torch's TCPStore before it tried again.
"""

from __future__ import annotations

import functools
import os
import socket
import time
from typing import Any

from ..imports import harmlessly, when_imported

_TIMEOUT = 1.0  # after which torch's own retries take over
_PAUSE = 0.005


def start() -> None:
    when_imported("torch.distributed.elastic.rendezvous.api", _watch_torchrun)
    when_imported("torch.distributed.distributed_c10d", _watch_groups)


def _watch_torchrun(api: Any) -> None:
    initialise = api.RendezvousParameters.__init__

    @functools.wraps(initialise)
    def initialise_and_wait(parameters: Any, *args: Any, **options: Any) -> None:
        initialise(parameters, *args, **options)
        harmlessly(lambda: _await_master(parameters.endpoint))

    api.RendezvousParameters.__init__ = initialise_and_wait


def _watch_groups(c10d: Any) -> None:
    """For scripts without torchrun, such as Lightning's. torchrun's workers find its store listening."""
    rendezvous, env = c10d.rendezvous, os.environ

    @functools.wraps(rendezvous)
    def wait_first(url: str, *args: Any, **options: Any) -> Any:
        if url.startswith("env://") and "TORCHELASTIC_RUN_ID" not in env:
            harmlessly(lambda: _await_master(f"{env['MASTER_ADDR']}:{env['MASTER_PORT']}"))
        return rendezvous(url, *args, **options)

    c10d.rendezvous = wait_first


def _await_master(endpoint: str) -> None:
    """Only for the address and port that Spin has chosen, and only on the other nodes."""
    host, port = os.environ["SPIN_MASTER_ADDR"], os.environ["SPIN_MASTER_PORT"]
    if os.environ["SPIN_NODE_RANK"] == "0" or endpoint not in (f"{host}:{port}", f"[{host}]:{port}"):
        return
    deadline = time.monotonic() + _TIMEOUT
    while time.monotonic() < deadline:
        try:
            socket.create_connection((host, int(port)), _TIMEOUT).close()
            return
        except ConnectionRefusedError:
            time.sleep(_PAUSE)
