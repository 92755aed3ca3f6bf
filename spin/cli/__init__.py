"""`spinctl`: a thin layer over spin.SyncSet, and the only part of Spin that prints."""

from __future__ import annotations

import gc
import os
import sys
from typing import NoReturn


def main() -> NoReturn:
    # A warm command is mostly start-up and shut-down. Nothing imported is garbage, and nothing needs finalising.
    gc.disable()
    from spin.cli.app import run

    gc.freeze()
    gc.set_threshold(100_000)
    gc.enable()
    code = run(sys.argv[1:])
    os._exit(code)
