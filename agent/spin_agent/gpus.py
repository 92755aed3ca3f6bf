"""What nvidia-smi says about this node's GPUs. The tool can hang, and any cell may be text."""

from __future__ import annotations

import contextlib
import csv
import math
import shutil
import subprocess
from typing import Mapping, TypedDict

_FIELDS = ("index", "uuid", "name", "utilization.gpu", "memory.used", "memory.total")
_TIMEOUT = 10.0
_FAILURES = {9: "the NVIDIA driver is not loaded", 15: "a GPU has fallen off the bus"}


class Gpu(TypedDict):
    index: int
    uuid: str
    name: str
    utilization: float | None  # per cent
    memory_used: float | None  # MiB
    memory_total: float | None


def query(env: Mapping[str, str]) -> tuple[list[Gpu], str | None]:
    """Return the GPUs, and what is wrong if nvidia-smi is there but does not work."""
    program = shutil.which("nvidia-smi", path=env.get("PATH"))
    if program is None:
        return [], None
    argv = [program, f"--query-gpu={','.join(_FIELDS)}", "--format=csv,noheader,nounits"]
    child = subprocess.Popen(argv, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    try:
        output, _ = child.communicate(timeout=_TIMEOUT)
    except subprocess.TimeoutExpired:
        child.kill()  # and no wait: in a stuck driver it may never die
        return [], f"nvidia-smi did not answer in {_TIMEOUT:.0f} s"
    problem = (
        _FAILURES.get(child.returncode, f"nvidia-smi exited with {child.returncode}") if child.returncode else None
    )
    return parse(output.decode(errors="replace")), problem


def parse(output: str) -> list[Gpu]:
    gpus: list[Gpu] = []
    for line in output.splitlines():
        with contextlib.suppress(ValueError, csv.Error):
            index, uuid, *name, utilization, used, total = next(csv.reader([line], skipinitialspace=True))
            gpus.append(
                Gpu(
                    index=int(index),
                    uuid=uuid,
                    name=", ".join(name),
                    utilization=_number(utilization),
                    memory_used=_number(used),
                    memory_total=_number(total),
                )
            )
    return gpus


def visible(env: Mapping[str, str]) -> list[str]:
    """The devices that a process with this environment may use."""
    chosen = env.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return [str(gpu["index"]) for gpu in query(env)[0]]
    return [device for device in map(str.strip, chosen.split(",")) if device not in ("", "-1", "NoDevFiles")]


def _number(cell: str) -> float | None:
    try:
        value = float(cell)
    except ValueError:
        return None
    return value if math.isfinite(value) else None
