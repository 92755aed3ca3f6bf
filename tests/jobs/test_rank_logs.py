"""Logs by rank, as a user sees them."""

import json
import os
import pickle
import pty
import sys
from pathlib import Path

import pytest

from spin import LogLine
from spin.errors import UsageError
from tests.cluster import wait_until
from tests.jobs.support import Gate, agents, await_text, kill, sh

LAUNCHER = Path(__file__).with_name("launcher.py").read_text()
LAUNCH = "python3 launcher.py 2 worker.py"
PRELUDE = """
import os, signal, subprocess, sys, time
rank = int(os.environ["RANK"])

def meet(name):
    "Wait until both ranks of the node have come here."
    open(f"{name}.{rank}", "w").close()
    while not os.path.exists(f"{name}.{rank ^ 1}"):
        time.sleep(0.01)
"""


def prepare(world, code):
    world.write({"launcher.py": LAUNCHER, "worker.py": PRELUDE + code})


def logs(world, *options):
    return world.spin("logs", *options).stdout.splitlines()


def by_rank(world, *options):
    found = {}
    for line in map(json.loads, logs(world, "--json", *options)):
        found.setdefault(line["rank"], []).append(line["text"])
    return found


def test_options_choose_ranks_across_nodes(local_world):
    world = local_world
    prepare(world, "for step in range(3): print(f'step {step} of {rank}')")
    shown = world.spin("run", "--all", "--push", "--show-ranks", *sh(LAUNCH)).stdout.splitlines()
    labelled = [f"[node{rank // 2} rank {rank}] step {step} of {rank}" for rank in range(4) for step in range(3)]
    assert sorted(line for line in shown if "step" in line) == labelled
    assert sorted(logs(world, "--show-ranks")) == sorted([*labelled, "[node0] launching", "[node1] launching"])
    assert logs(world, "--rank", "3", "--follow") == [f"[node1] step {step} of 3" for step in range(3)]
    assert by_rank(world, "--rank", "1-2", "--rank", "0", "--tail", "1") == {n: [f"step 2 of {n}"] for n in range(3)}
    assert by_rank(world, "--rank", "0,1", "--grep", "[01] of", "--tail", "1") == {
        n: [f"step 1 of {n}"] for n in (0, 1)
    }
    assert len(logs(world, "--tail", "4")) == 8
    assert "Choose among ranks 0-3" in world.spin("logs", "--rank", "4-9", code=2).stderr


@pytest.mark.parametrize("tee", ["", " 2>&1 | tee kept"], ids=["direct", "tee"])
def test_lines_of_two_ranks_never_mix(local_world, tee):
    code = """
os.write(1, b"half ")
meet("half")
os.write(2, b"of %d\\n" % rank)
for turn in range(3):
    os.write(1, b"%d" % rank * 100000)
    meet(f"long{turn}")
print()
for percent in (0, 50, 100):
    print(f"\\r{percent}% of {rank}", end="")
    meet(f"bar{percent}")
subprocess.run(["printf", f"\\nchild of {rank}\\nhunter"])
meet("secret")
print("2hunter2 and last words", end="")
sys.exit(1)
"""
    prepare(local_world, code)
    secret = {"env": {"TOKEN": "hunter2hunter2"}}
    local_world.spin("wait", local_world.detach("--push", "--secret", "TOKEN", *sh(LAUNCH + tee), **secret), code=None)
    expected = {
        rank: [f"half of {rank}", str(rank) * 300000, f"100% of {rank}", f"child of {rank}", "*** and last words"]
        for rank in (0, 1)
    }
    assert by_rank(local_world) == {**expected, None: ["launching", "a worker failed"]}
    raw = local_world.spin("logs", "--raw").stdout.splitlines()
    assert "half of 0" in raw and "1" * 300000 in raw
    if tee:
        kept = (local_world.workspace("node0") / "kept").read_text()
        assert len(kept) > 600000 and kept.count("last words") == 2
    else:
        assert logs(local_world, "--tail", "2") == ["[node0] *** and last words", "[node0] a worker failed"]


def test_the_users_own_redirections_hold(local_world):
    prepare(local_world, "print('out', rank); print('err', rank, file=sys.stderr)")
    local_world.spin("run", "--push", *sh(f"{LAUNCH} >file; {LAUNCH} 2>/dev/null | tr -d 0-9 | wc -c"))
    assert by_rank(local_world) == {0: ["err 0"], 1: ["err 1"], None: ["20"]}
    assert (local_world.workspace("node0") / "file").read_text().count("out") == 2


def test_a_flood_from_one_rank_costs_another_nothing(local_world):
    local_world.configure(log_limit="64KB")
    code = """
for half in range(2):
    subprocess.run(["seq", "50000"]) if rank else print("quiet", half)
    meet(f"half{half}")
"""
    prepare(local_world, code)
    job = local_world.detach("--push", *sh(LAUNCH))
    local_world.spin("wait", job)
    found = by_rank(local_world)
    assert (found[0], found[1][0], found[1][-1]) == (["quiet 0", "quiet 1"], "1", "50000")
    assert sum("of output was dropped here" in line for line in found[1]) == 1
    stored = Path(local_world.env["XDG_STATE_HOME"]).glob(f"spin/nodes/*/jobs/{job}/**/log.*")
    assert 48_000 < sum(path.stat().st_size for path in stored) <= 65_536


def test_a_lone_script_is_its_nodes_rank_and_without_the_hook_nothing_is(local_world):
    hello = ["--", "python3", "-c", "import sys; print('_spin_worker' in sys.modules, end='')"]
    local_world.spin("run", "--all", *hello)
    assert local_world.spin("logs", "--rank", "1", "--raw").stdout == "True"
    local_world.configure(worker_hook=False)
    assert local_world.spin("run", "--show-ranks", *hello).stdout == "[node0] False\n"
    assert "no log of rank 0" in local_world.spin("logs", "--rank", "0", code=2).stderr


def test_a_rank_can_print_and_save_after_its_supervisor_is_killed(local_world):
    code = """
def save(*_):
    os.write(1, b"x" * 1000000 + b"\\nsaved\\n")
    sys.exit()
signal.signal(signal.SIGTERM, save)
print("up")
time.sleep(600)
"""
    prepare(local_world, code)
    job = local_world.detach("--push", *sh(LAUNCH))
    local_world.await_log(job, "up", 2)
    kill(local_world.supervisors())
    local_world.spin("wait", job, code=125)
    assert by_rank(local_world, "--rank", "0-1") == {rank: ["up", "x" * 1000000, "saved"] for rank in (0, 1)}


def test_so_it_can_if_its_output_goes_nowhere(local_world):
    code = """
def save(*_):
    os.write(2, b"saving\\n")
    open(f"saved{rank}", "w")
    sys.exit()
signal.signal(signal.SIGTERM, save)
open(f"up{rank}", "w")
time.sleep(600)
"""
    prepare(local_world, code)
    job, workspace = local_world.detach("--push", *sh(f"{LAUNCH} > /dev/null 2>&1")), local_world.workspace("node0")
    wait_until(lambda: len(list(workspace.glob("up?"))) == 2, "both ranks")
    kill(local_world.supervisors())
    local_world.spin("wait", job, code=125)
    assert len(list(workspace.glob("saved?"))) == 2


def test_a_follower_of_ranks_misses_and_repeats_nothing_when_its_agent_dies(own_world):
    world = own_world(1)
    gate = Gate(world)
    code = f"""
for number in range(10**9):
    print(number)
    if os.path.exists("{gate.path}"):
        break
    time.sleep(0.01)
"""
    prepare(world, code)
    world.detach("--push", *sh(LAUNCH))
    follower = world.start("logs", "--follow", "--rank", "0-1", "--show-ranks")
    output = await_text(follower, "] 10", 2)
    kill(agents(world, "node0"))
    output += await_text(follower, "00", 2)
    gate.open()
    output += follower.communicate(timeout=120)[0]
    for rank, stored in by_rank(world, "--rank", "0-1").items():
        followed = [line.split()[-1] for line in output.splitlines() if f"rank {rank}]" in line]
        assert followed == stored == [str(number) for number in range(len(stored))]


def test_the_api_gives_each_line_its_rank_beside_its_three_fields(local_world, syncset):
    prepare(local_world, "print('from', rank)")
    syncset.run(LAUNCH.split(), nodes="all", push=True).wait()
    lines = sorted(syncset.logs(ranks=range(1, 3)), key=lambda line: line.rank)
    assert [(node, text) for node, _, text in lines] == [("node0", "from 1"), ("node1", "from 2")]
    assert [pickle.loads(pickle.dumps(line)).rank for line in lines] == [1, 2]
    assert LogLine("node0", 0.0, "text") == ("node0", 0.0, "text")
    assert {(len(block), block._replace(data=b"").rank) for block in syncset.job().log_blocks(ranks=1)} == {(4, 1)}
    for wrong in ("", "3-1", "-1", "a", "1,,2", -1, 1.5, True, []):
        with pytest.raises(UsageError):
            list(syncset.logs(ranks=wrong))


def on_a_terminal(world, *arguments):
    ours, theirs = pty.openpty()
    child = world.start(*arguments, stdout=theirs, env={"NO_COLOR": "1"})
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as screen, pytest.raises(OSError):  # how a terminal says that it is closed
        while True:
            shown += screen.read(65536)
    wait_until(lambda: child.poll() is not None, "spinctl to end")
    return shown.decode()


def test_a_repeated_traceback_is_folded_only_on_a_terminal(local_world):
    prepare(local_world, "raise ValueError(rank)")
    shown = on_a_terminal(local_world, "run", "--push", *sh(LAUNCH))
    assert (shown.count("Traceback"), shown.count("ValueError: "), shown.count("[folded: the same")) == (1, 2, 1)
    assert on_a_terminal(local_world, "logs", "--no-fold").count("Traceback") == 2
    assert local_world.spin("logs").stdout.count("Traceback") == 2


TRAINER = """
import os, sys, torch, torch.distributed as dist

def train(local_rank):
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("gloo", rank=2 * int(os.environ["NODE_RANK"]) + local_rank, world_size=4)
    list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: print("loading for", dist.get_rank()),
                                     multiprocessing_context="fork"))
    dist.barrier()
    dist.destroy_process_group()

if __name__ == "__main__":
    train(None) if "RANK" in os.environ else torch.multiprocessing.spawn(train, nprocs=2)
"""


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["-m torch.distributed.run", "-m torch.distributed.run --tee 3", ""])
def test_real_launchers(local_world, launcher):
    local_world.write({"train.py": TRAINER})
    command = [sys.executable, *launcher.split(), *(["--nproc-per-node=2"] if launcher else []), "train.py"]
    local_world.spin("run", "--all", "--push", "--", *command)
    found = by_rank(local_world, "--grep", "loading")
    assert {rank: [line[-13:] for line in found[rank]] for rank in found} == {n: [f"loading for {n}"] for n in range(4)}
