"""`spinctl`: a thin layer over spin.SyncSet, and the only part of Spin that prints."""

from __future__ import annotations

import gc
import os
import sys
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from spin.jobs.options import RunSettings

_USUAL_FLAGS: dict[str, RunSettings] = {"--all": {"nodes": "all"}, "--push": {"push": True}, "--warm": {"warm": True}}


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
    """The two commands of every edit, in their plainest forms, have nothing to parse and do not wait for click."""
    end = argv.index("--") if "--" in argv else len(argv)
    match argv[:end], argv[end:]:
        case ["push", name], [] if not name.startswith("-"):
            from spin.cli.errors import exit_code_of
            from spin.cli.push import run_push

            return exit_code_of(lambda: run_push(name))
        case ["run", name, *flags], [_, *command] if not name.startswith("-") and _USUAL_FLAGS.keys() >= set(flags):
            from spin.cli.errors import exit_code_of
            from spin.cli.launch import run_job

            settings: RunSettings = {}
            for flag in flags:
                settings.update(_USUAL_FLAGS[flag])
            return exit_code_of(lambda: run_job(name, command, settings))
    from spin.cli.app import run

    return run(argv)
