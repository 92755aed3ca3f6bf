"""A link through the standard streams of a local program, such as ssh."""

from __future__ import annotations

import contextlib
import socket
import subprocess
import tempfile
from collections.abc import Mapping, Sequence

from spin.transport import bootstrap
from spin.transport.link import Link
from spin_agent.channel import in_background


class PipeFailure(Exception):
    def __init__(self, exit_code: int | None, stderr: str) -> None:
        super().__init__(stderr)
        self.exit_code = exit_code  # None if it was still running, and silent
        self.stderr = stderr


def open_link(
    node: str,
    argv: Sequence[str],
    *,
    env: Mapping[str, str] | None = None,
    timeout: float = bootstrap.TIMEOUT,
    home: str = "",
    state: str = "",
) -> tuple[Link, str]:
    """Return the link, and what the program has said on stderr."""
    ours, theirs = socket.socketpair()
    ours.settimeout(timeout)
    # A file, because ssh's lingering children hold stderr open. A session, so that Ctrl-C reaches us alone.
    with tempfile.TemporaryFile() as stderr:
        with theirs:
            child = subprocess.Popen(
                argv, stdin=theirs.fileno(), stdout=theirs.fileno(), stderr=stderr, env=env, start_new_session=True
            )

        def said() -> str:
            stderr.seek(0)
            return stderr.read(1 << 16).decode(errors="replace")

        try:
            return bootstrap.greet(node, ours, home, state), said()
        except OSError:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(2)
            failure = PipeFailure(child.returncode, said())
            child.kill()
            raise failure from None
        finally:
            in_background(child.wait)
