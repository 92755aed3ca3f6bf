"""`spinctl`: a thin layer over spin.SyncSet, and the only part of Spin that prints."""

from __future__ import annotations

import gc
import os
import sys
from typing import NoReturn


def main() -> NoReturn:
    # A warm command is mostly start-up and shut-down. Nothing imported is garbage, and nothing needs finalising.
    gc.set_threshold(100_000)
    from spin.transport.head_start import head_start

    argv = sys.argv[1:]
    head_start.begin(argv)
    code = _run(argv)
    head_start.remember()
    os._exit(code)


def _run(argv: list[str]) -> int:
    match argv:
        case ["push", name] if not name.startswith("-"):  # the most frequent command, and it has nothing to parse
            from spin.cli.errors import exit_code_of
            from spin.cli.push import run_push

            return exit_code_of(lambda: run_push(name))
    from spin.cli.app import run

    return run(argv)
