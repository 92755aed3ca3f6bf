"""Where projects and nodes keep their files: in memory, since one disk that all the nodes share would set the pace."""

import contextlib
import subprocess
import tempfile
from pathlib import Path


@contextlib.contextmanager
def folder(on_disk=False):
    with tempfile.TemporaryDirectory(prefix="bench-", dir="/var/tmp") as path, contextlib.ExitStack() as stack:
        Path(path).chmod(0o755)
        if not on_disk:
            subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", path], check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", path], check=True)
        yield Path(path)
