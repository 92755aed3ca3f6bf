import os
import signal
import time

import pytest

from tests.cluster import wait_until
from tests.jobs.support import SLEEP, Gate, agents, await_text, kill, lines_of, sh
from tests.world import SPINCTL

COUNTER = """
import itertools, signal, sys, time
stopping = []
signal.signal(signal.SIGTERM, lambda *_: stopping.append(1))
print("up")
for number in itertools.count():
    sys.stdout.write(f"last {number}\\n" if (last := bool(stopping)) else f"{number}\\n")
    if last:
        break
    time.sleep(0.02)
"""


def assert_counted_to_the_last(output, node):
    first, *numbers, last = lines_of(node, output)
    assert (first, numbers, last) == ("up", [str(n) for n in range(len(numbers))], f"last {len(numbers)}")


def test_options_choose_nodes_and_lines(local_world):
    local_world.spin("run", "--all", *sh("seq 30 >&2"))

    def logs(*options, code=0):
        return local_world.spin("logs", *options, code=code).stdout.splitlines()

    assert sorted(logs("--tail", "2")) == ["[node0] 29", "[node0] 30", "[node1] 29", "[node1] 30"]
    assert logs("--nodes", "node1", "--grep", r"^\d5$") == ["[node1] 15", "[node1] 25"]
    assert logs("--tail", "0") == logs("--grep", "(", code=2) == logs("--raw", "--nodes", "0,1", code=2) == []


def test_nodes_are_merged_by_time_and_since_cuts_by_it(local_world):
    gate = Gate(local_world)
    script = f"if [ $SPIN_NODE_RANK = 1 ]; then echo early; else {gate.wait}; echo late; fi"
    job = local_world.detach("--all", *sh(script))
    local_world.await_log(job, "early")
    between = time.time()
    wait_until(lambda: time.time() > between + 6, "the lines to be further apart than a command takes to start")
    gate.open()
    local_world.spin("wait")
    assert local_world.spin("logs").stdout == "[node1] early\n[node0] late\n"
    assert local_world.spin("logs", "--since", f"{time.time() - between:.2f}").stdout == "[node0] late\n"


def test_raw_gives_the_stored_bytes_and_a_long_line_stays_whole(world):
    code = "import sys; sys.stdout.buffer.write(b'x' * 2**20 + b'\\n' + bytes(range(256)))"
    assert lines_of("node0", world.spin("run", "--", "python3", "-c", code).stdout)[0] == "x" * 2**20
    assert world.spin("logs", "--raw", encoding=None, errors=None).stdout == b"x" * 2**20 + b"\n" + bytes(range(256))


def test_unflushed_and_unfinished_output_is_seen_and_a_bar_does_not_flood(local_world):
    gate = Gate(local_world)
    code = f"""
import os, time
print("unflushed")
for step in range(5001):
    print(f"\\rstep {{step}}", end="")
while not os.path.exists("{gate.path}"):
    time.sleep(0.1)
"""
    run = local_world.start("run", "--", "python3", "-c", code)
    seen = await_text(run, "step 5000")
    gate.open()
    assert run.communicate(timeout=60)[0] == ""
    assert seen.startswith("[node0] unflushed\n")
    assert seen.count("\n") < 10


def test_escape_codes_and_markup_do_nothing_in_the_output_or_the_summary(local_world):
    script = r"printf '\033[31mred\033[0m \033]0;title\007\033[2J[bold]x[/]\n'; exit 1"
    result = local_world.spin("run", *sh(script), code=1)
    assert result.stdout == "[node0] \x1b[31mred\x1b[0m [bold]x[/]\n"
    assert "[bold]x[/]" in result.stderr
    assert "\x1b" not in result.stderr + local_world.spin("jobs").stdout


def test_a_closed_pipe_is_no_error(local_world):
    local_world.spin("wait", local_world.detach("--", "seq", "300000"))
    result = local_world.program(["sh", "-c", '"$0" logs myset | head -1', SPINCTL])
    assert (result.stdout, result.stderr) == ("[node0] 1\n", "")


def test_ctrl_c_in_logs_leaves_the_job_running_and_a_follower_exits_zero(local_world):
    job = local_world.detach(*sh(SLEEP))
    patient = local_world.start("logs", "--follow")
    # Tests that run in a shell's background inherit an ignored SIGINT.
    interrupted = local_world.start("logs", "--follow", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    await_text(interrupted, "up")
    interrupted.send_signal(signal.SIGINT)
    assert interrupted.wait(timeout=60) == 130
    assert local_world.json("jobs", job)["state"] == "running"
    local_world.spin("stop")
    assert patient.wait(timeout=60) == 0


def test_a_follower_that_does_not_read_never_slows_the_job(local_world):
    run = local_world.start("run", "--", "seq", "2000000")
    wait_until(lambda: local_world.json("jobs")["jobs"], "the job to start")
    local_world.spin("wait")
    assert run.poll() is None
    assert run.communicate(timeout=120)[0].count("\n") == 2000000


def test_past_the_cap_the_head_and_tail_are_kept_and_the_gap_is_named(local_world):
    local_world.configure(log_limit="64KB")
    local_world.spin("wait", local_world.detach("--", "seq", "200000"))
    output = local_world.spin("logs", "--raw").stdout
    assert output.startswith("1\n2\n")
    assert output.endswith("199999\n200000\n")
    assert 48_000 < len(output) <= 65_536
    assert local_world.spin("logs").stdout.count("of output was dropped here") == 1


def test_a_full_disk_neither_kills_the_job_nor_hides_its_cause(own_world):
    world = own_world(1)
    world.cluster.run_on("node0", "mount -t tmpfs -o size=8m tmpfs /srv")
    script = "echo before; cat /dev/zero > filler 2> /dev/null; seq 500000; echo why; exit 9"
    info = world.json("wait", world.detach(*sh(script)), code=9)
    assert info["cause"]["lines"][-2:] == ["500000", "why"]
    assert "the disk was full" in world.spin("logs").stdout


def test_a_follower_misses_and_repeats_nothing_when_connections_and_agents_die(own_world):
    world = own_world(2)
    world.detach("--all", "--", "python3", "-c", COUNTER)
    follower = world.start("logs", "--follow")
    output = await_text(follower, "] 10", 2)
    kill([process for process in world.cluster.processes("node0") if process.cmdline[0].startswith("sshd")])
    kill(agents(world, "node1"))
    output += await_text(follower, "00", 6)
    world.spin("stop")
    output += follower.communicate(timeout=120)[0]
    assert follower.returncode == 0
    for node in world.nodes:
        assert_counted_to_the_last(output, node)


@pytest.mark.slow
def test_a_follower_outlasts_its_own_outage_and_the_job_does_not_notice(own_world):
    world = own_world(2)
    world.detach("--all", "--", "python3", "-c", COUNTER)
    follower = world.start("logs", "--follow")
    output = await_text(follower, "] 10", 2)
    world.cluster.cut("controller")
    assert b"trying again" in os.read(follower.stderr.fileno(), 4096)
    world.cluster.heal("controller")
    assert world.json("stop")["state"] == "stopped"
    output += follower.communicate(timeout=120)[0]
    for node in world.nodes:
        assert_counted_to_the_last(output, node)


def test_tail_counts_the_lines_that_match(local_world):
    local_world.spin("run", "--all", "--", "printf", r"loss=1\nloss=2\nsaved\n")
    shown = local_world.spin("logs", "--grep", "loss", "--tail", "1").stdout
    assert sorted(shown.splitlines()) == ["[node0] loss=2", "[node1] loss=2"]
