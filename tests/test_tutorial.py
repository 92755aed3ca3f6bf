"""The tutorial's commands, run on two SSH hosts that have only Python, print what the tutorial shows."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.jobs import wheels
from tests.world import SPINCTL

DOCS = Path(__file__).parents[1] / "docs"


def transcript():
    """Each command of the console blocks, with the lines shown under it."""
    text = "".join(re.findall(r"(?s)```console\n(.*?)```", (DOCS / "tutorial.md").read_text()))
    return [(command, shown) for command, *shown in map(str.splitlines, re.split(r"(?m)^\$ ", text)[1:])]


def pattern(line):
    """A shown line, with any job id, measurement or version in place of its own, and anything in place of `...`."""
    varying = r"\b[0-9a-f]{8,12}\b|[\d.]+ [kMG]B|\b\d+[.m][\w.+]+"
    words = [
        ".*" if word == "..." else ".+".join(map(re.escape, word.split("\0")))
        for word in re.sub(varying, "\0", line).split()
    ]
    return r"(?m)^ *" + " +".join(words) + "$"


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_tutorial_leads_to_a_checkpoint(own_world):
    world = own_world(2, venv=None, user="ubuntu")
    project = shutil.copytree(DOCS / "tutorial", world.project.parent / "myproject")
    wheels.repack((project / "requirements.txt").read_text().split(), folder := world.cluster.root / "wheels")
    for node in world.nodes:  # they have no internet, and share this machine's cores
        (world.home(node) / ".profile").write_text(
            f"export PATH={Path(sys.executable).resolve().parent}:$PATH\n"
            f"export PIP_NO_INDEX=1 PIP_FIND_LINKS={folder} PIP_NO_COMPILE=0\n"
            "export OMP_NUM_THREADS=1\n"
        )
    aliases = "".join(f"Host gpu{rank}\n  HostName {world.cluster.address(f'node{rank}')}\n" for rank in (0, 1))
    world.cluster.ssh_config.write_text(aliases + world.cluster.ssh_config.read_text())
    commit = "git init && git add . && git -c user.name=test -c user.email=test@example.org commit -m Start"
    world.program(["sh", "-c", commit], cwd=project)

    terminal = {"cwd": project, "env": {"PATH": f"{SPINCTL.parent}:{world.env['PATH']}"}, "stderr": subprocess.STDOUT}
    for command, shown in transcript():
        code = int(any(" failed after " in line for line in shown))
        printed = world.program(["sh", "-c", command], code=code, timeout=600, **terminal).stdout
        print(f"$ {command}\n{printed}", end="")  # `pytest -s` gives the output to paste into the tutorial
        assert [line for line in shown if line != "..." and not re.search(pattern(line), printed)] == []

    assert not world.job_processes()
    load = "import torch; print(*torch.load('spin-out/gpu0/ckpt/model.pt', weights_only=True))"
    assert "0.weight" in subprocess.check_output([sys.executable, "-c", load], cwd=project, text=True)
