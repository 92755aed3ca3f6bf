"""Run by ssh as SSH_ASKPASS: ask on the user's terminal for a passphrase or a one-time code, one node at a time."""

from __future__ import annotations

import fcntl
import os
import select
import sys
import termios


def main(lock_path: str, terminal_path: str, controller: int, prompt: str) -> None:
    with open(lock_path) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        os.kill(controller, 0)
        terminal = os.open(terminal_path, os.O_RDWR | os.O_NOCTTY)
        before = termios.tcgetattr(terminal)
        silent = termios.tcgetattr(terminal)
        silent[3] &= ~termios.ECHO
        termios.tcsetattr(terminal, termios.TCSAFLUSH, silent)
        try:
            os.write(terminal, os.fsencode(prompt))
            while not select.select([terminal], [], [], 0.1)[0]:
                os.kill(controller, 0)  # raises once it has gone, and the terminal is the shell's again
            os.write(1, os.read(terminal, 4096))
        finally:
            termios.tcsetattr(terminal, termios.TCSANOW, before)
            os.write(terminal, b"\n")


if __name__ == "__main__":
    main(sys.argv[1], os.environ["SPIN_TERMINAL"], int(os.environ["SPIN_CONTROLLER"]), " ".join(sys.argv[2:]))
