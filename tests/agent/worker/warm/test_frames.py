"""A warm worker runs below frames of Spin's own, which nothing may show."""

import subprocess

import pytest

from tests.cluster import wait_until

HEAD = "import ctypes, heavy, os, time\nassert heavy.imported_by != os.getpid()\n"


@pytest.fixture
def start(environment):
    environment.warm_up("python", "probe.py")

    def run(line):
        environment.world.write({"train.py": HEAD + line})
        return environment.world.detach("--push", "--warm", "--", "env", "RANK=0", "python", "train.py")

    return run


@pytest.mark.parametrize(("line", "code"), [("[][0]", 1), ("ctypes.PyDLL(None).abort()", 134)])
def test_a_cause_has_only_the_scripts_frames(environment, start, line, code):
    cause = environment.world.json("wait", start(line), code=code)["cause"]
    assert (cause["worker"], cause["file"], cause["line"]) == (0, "train.py", 3)
    (frame,) = [text for text in cause["lines"] if text.startswith('  File "')]
    assert "train.py" in frame


def test_so_have_ranks_and_pdb(environment, start):
    world, job = environment.world, start("breakpoint()\ntime.sleep(600)")
    world.await_log(job, "is paused at train.py:3")
    shown, _ = world.start("attach", stdin=subprocess.PIPE).communicate("where\ncontinue\n", timeout=120)
    assert shown.count("train.py(4)") == 2 and "spin_agent" not in shown
    wait_until(lambda: world.json("ranks")["ranks"][0]["where"] == "train.py:4", "its line")
    world.spin("stop", job)
