"""What a supervisor's process holds, and shares with its watchdog."""

from __future__ import annotations

import contextlib
import os
import signal

from spin_agent.jobs.supervise import watchdog
from spin_agent.jobs.supervise.rejoin.handover import Handover


class Resources:
    def __init__(self, folder: str, socket_path: str, listener: int, lifeline: int, claim: list[int]) -> None:
        """This forks, and returns only in the child. The listening control socket is then descriptor 0."""
        self.socket_path, self.claim = socket_path, claim
        os.dup2(listener, 0)  # the watchdog replaces descriptor 0, so it does not keep the socket open
        os.close(listener)
        for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)  # the job would inherit an ignored signal
        self.pipe, self.handover = os.pipe(), Handover()
        self.handover.put({}, [lifeline])  # in there, it stays open for as long as the watchdog lives
        self._dismiss = watchdog.fork_under_watchdog(folder, self.pipe[0], self.handover.reading.fileno())
        self.handover.reading.close()
        self._lifeline: int | None = lifeline
        for descriptor in (lifeline, *claim):
            os.set_inheritable(descriptor, False)  # under a low `ulimit -n`, Popen cannot find them to close them

    def dismiss_watchdog(self) -> None:
        """The agent then no longer waits for this supervisor either."""
        if self._lifeline is not None:
            os.close(self._lifeline)
            self._lifeline = None
            with contextlib.suppress(BrokenPipeError):  # the watchdog was killed
                self._dismiss()
