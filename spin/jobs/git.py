"""Which commit a job was started from."""

from __future__ import annotations

from pathlib import Path


def git_state(root: Path) -> dict[str, object] | None:
    # From the top of the clone: a folder inside it could pose as a repository whose configuration runs programs.
    top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), None)
    if top is None:
        return None
    import subprocess

    argv = ["git", "--no-optional-locks", "-c", "core.fsmonitor=", "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        output = subprocess.run(argv, cwd=top, stdin=subprocess.DEVNULL, capture_output=True, timeout=5).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    lines = output.decode(errors="replace").splitlines()
    headers = dict(line[2:].partition(" ")[::2] for line in lines if line.startswith("# "))
    if headers.get("branch.oid", "(initial)") == "(initial)":
        return None
    return {"commit": headers["branch.oid"], "branch": headers["branch.head"], "dirty": len(lines) > len(headers)}
