"""A failure in front of `tee` is a failure, and nothing else about a task's text changes."""

import shutil
import subprocess

import pytest

from spin.config import Task
from spin.jobs import tasks
from spin_agent.jobs.run import task_shell

PRELUDE = "fail() { echo out; return 7; }; echo a > f\n"
CODES = {
    "fail | tee log": 7,
    "fail|tee log;echo never": 7,
    "fail 2>&1 | tee -a log >/dev/null # the log": 7,
    "fail | /usr/bin/tee log": 7,
    "fail | LC_ALL=C stdbuf -o L 'tee' log": 7,
    "fail | cat": 7,
    "fail | grep -v out | tee log": 7,
    "fail | tee log | tail -1": 7,
    "fail \\\n  | # why\n  tee log": 7,
    "echo | fail | tee log | tee log2": 7,
    "true\nfail | tee log\ntrue": 7,
    "true && fail | tee log": 7,
    "fail | tee log || exit $(($? + 1))": 8,
    "if fail | tee log; then exit 1; else exit 2; fi": 2,
    "! fail | tee log": 0,
    "g() { fail | tee log; }; g": 7,
    "(fail | tee log)": 7,
    "{ fail; true; } | tee log": 7,
    "{ true; fail | tee log; } | cat": 7,
    "for n in 1 2; do fail; done | tee log": 7,
    "for n in 1 2; do fail | tee log; done": 7,
    "case tee in a|tee) fail | tee log;; esac": 7,
    'x="$(fail | tee log)"': 7,
    "fail | tee log & wait $!": 7,
    "sh <<'END' | tee log\nexit 7 # it's | tee\nEND\ntrue": 7,
    "exec 9>lock 8>other; sh -c 'echo >&9 && echo >&8 && exit 7' | tee log": 7,
    "set +e; fail | tee log; exit $(($? + 1))": 8,
    "sh -c 'kill -9 $$' | tee log": 137,
    "grep x missing | tee log": 2,
    "echo | tee missing/log": 1,
    'fail | tee "$@"': 7,
    "fail | wc -l": 0,
    "grep x f | wc -l": 0,
    "grep x f | tee log": 0,
    "grep x f | wc -l | tee log": 0,
    "yes | head -1": 0,
    "yes | head -1 | tee log": 0,
    "yes | sed 1q | tee log": 0,
    "yes | tee log | head -1": 0,
    "(trap '' PIPE; yes) | head -1 | tee log": 0,
    "fail | tee log || true": 0,
    "sh -c 'false | tee log'": 0,
}
BASH_CODES = {
    "fail |& tee -a log": 7,
    "fail > >(tee log)": 7,
    "time fail | tee log": 7,
    "function g { fail | tee log; }; g": 7,
    "a=(x 'y)'); [[ x =~ (x|tee) ]]; ((1 | 2)); for ((i = 0; i < 1; i++)); do fail | tee log; done": 7,
    "set -u; true | fail | tee log\nexit $((PIPESTATUS[1] + 1))": 8,
    "set -o pipefail; grep x f | tee log": 1,
}


def run(shell, script, folder):
    program = shutil.which(shell)
    argv = [program, "-ec", task_shell.checked(script, program), "task", "an argument"]
    return subprocess.run(argv, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(("shell", "codes"), [("bash", CODES | BASH_CODES), ("sh", CODES)])
def test_exit_codes(shell, codes, tmp_path):
    assert {script: run(shell, PRELUDE + script, tmp_path).returncode for script in codes} == codes


@pytest.mark.skipif(not shutil.which("busybox"), reason="there is no busybox")
def test_exit_codes_in_busybox(tmp_path):
    (tmp_path / "sh").symlink_to(shutil.which("busybox"))
    assert run(f"{tmp_path}/sh", PRELUDE + "fail | grep -v out | tee log", tmp_path).returncode == 7


@pytest.mark.parametrize("shell", ["bash", "sh"])
def test_output_arguments_and_text_that_only_looks_like_a_pipeline_are_kept(shell, tmp_path):
    script = """echo "$1 | tee" 'b | tee' c\\|tee ${x:-d|tee} | tee log\ncat <<-END\n\te | tee f\n\tEND\ncat log"""
    line = "an argument | tee b | tee c|tee d|tee\n"
    result = run(shell, script, tmp_path)
    assert (result.stdout, result.stderr) == (f"{line}e | tee f\n{line}", "")


@pytest.mark.parametrize("script", ["a | tee 'b", "a | tee $(", "if a | tee", "a | tee )", "a |", "| tee", "a | tee >"])
def test_a_syntax_error_stays_one(script, tmp_path):
    assert "syntax error" in (error := run("bash", script, tmp_path).stderr) or "unexpected EOF" in error


@pytest.mark.parametrize(
    ("script", "warns"),
    [
        ("python train.py 2>&1 | tee -a train.log\n", True),
        ("python train.py | tee", False),
        ("make | tee make.log\npython train.py", False),
        ("sh -c 'python train.py | tee log'", False),
        ('f() { python train.py "$@" | tee log; }; f', False),
    ],
)
def test_arguments_that_would_go_to_tee_get_a_warning(script, warns):
    assert bool(tasks.misplaced_arguments("train", Task(run=script))) == warns


def test_a_task_that_raises_in_front_of_tee_fails_and_its_dependant_does_not_run(local_world):
    chain = {"train": "python3 -c '1/0' 2>&1 | tee train.log", "report": {"run": "touch report", "needs": ["train"]}}
    local_world.configure({"tasks": chain})
    local_world.spin("task", "train", code=1)
    assert local_world.spin("task", "report", code=None).returncode != 0
    assert "ZeroDivisionError" in (local_world.workspace("node0") / "train.log").read_text()
    assert not (local_world.workspace("node0") / "report").exists()


def test_a_setup_that_fails_in_front_of_tee_fails(local_world):
    local_world.configure(setup="sh -c 'exit 3' | tee setup.log")
    assert "`setup` failed" in local_world.spin("run", "--push", "--", "touch", "ran", code=125).stderr
    assert (local_world.workspace("node0") / "setup.log").exists()
    assert not (local_world.workspace("node0") / "ran").exists()
