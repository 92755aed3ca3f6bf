"""Sweeps as people use them."""

import json
import signal

import pytest

from spin.errors import StillRunning
from tests.cluster import wait_until
from tests.jobs.support import Gate, sh


def counts(world, name):
    return world.json("jobs", name)["sweep"]


def await_counts(world, name, **expected):
    wait_until(lambda: expected.items() <= counts(world, name).items(), f"the sweep to have {expected}")


def test_a_sweep_from_start_to_clean(world):
    world.write({"train.sh": 'echo "loss=$1 on $SPIN_NODE_NAME <$2> <$SPIN_PARAM_TAG>"; echo $1 > out; [ $1 != 2 ]'})
    tag = "$(touch x) '$SPIN_NNODES' {lr}"
    line = ["--name", "lr", "--push", "-p", "lr=1..3", "-p", f"tag={tag}", "--", "sh", "train.sh", "{lr}", "{tag}"]
    done = world.spin("sweep", *line, code=1)
    assert "3 trials: 2 succeeded, 1 failed" in done.stderr and "--retry-failed" in done.stderr
    assert "lr.1 failed on node" in done.stderr

    lines = world.spin("logs", "lr").stdout.splitlines()
    assert [line.partition("] ")[2].partition(" on ")[0] for line in lines] == [
        f"[lr.{n}] loss={n + 1}" for n in range(3)
    ]
    assert all(line.endswith(f"<{tag}> <{tag}>") for line in lines)
    [row] = world.json("jobs")["jobs"]
    assert (row["name"], row["state"], row["sweep"]["total"]) == ("lr", "failed", 3)
    trial = world.json("jobs", "lr.1")
    assert (trial["state"], trial["isolated"], trial["command"][2]) == ("failed", True, "2")
    rest = world.json("sweep", "--rest-of", "lr", "--dry-run", *line[-5:])["trials"]
    assert [trial["params"] for trial in rest] == [{"lr": "2", "tag": tag}]
    assert "such as lr.0" in world.spin("stacks", "lr", code=2).stderr

    assert world.json("clean", "--older-than", "0s")["kept"] == [row["id"]]
    assert world.json("clean", "--job", "lr")["removed"] == [row["id"]]
    assert world.json("jobs")["jobs"] == []
    assert not [path for node in world.nodes for path in world.home(node).rglob(f"*{row['id']}*")]


def test_a_dry_run_contacts_no_node(local_world):
    local_world.configure(nodes=["nowhere.invalid"], transport="openssh")
    local_world.write({"t.csv": "a;b\r\nx y;1\r\n"})
    found = local_world.json("sweep", "--csv", "t.csv", "-p", "c=1..2", "--dry-run", "--", "f", "{a}", "{b}{c}")
    assert [trial["command"] for trial in found["trials"]] == [["f", "x y", "11"], ["f", "x y", "12"]]
    shuffled = local_world.json("sweep", "-p", "a=0..9", "--stop-early", "loss", "--dry-run", "--", "f", "{a}")
    order = [trial["params"]["a"] for trial in shuffled["trials"]]
    assert order != sorted(order) == list("0123456789")
    assert "1,000,000 trials" in local_world.spin("sweep", "-p", "a=1..1000000", "--", "f", "{a}", code=2).stderr


def test_trials_go_where_there_is_room_and_run_the_code_that_was_submitted(syncset, local_world):
    gate = Gate(local_world)
    local_world.write({"version": "old\n"})
    syncset.push()
    busy = syncset.run(["sleep", "600"])
    sweep = syncset.sweep(["sh", "-c", f"{gate.wait}; cat version # {{n}}"], {"n": range(5)}, per_node=2)
    wait_until(lambda: sweep.info().sweep.running == 3, "three trials")
    assert sorted(trial.nodes for trial in sweep.trials().trials) == [(), (), ("node0",), ("node1",), ("node1",)]
    with pytest.raises(StillRunning):
        sweep.wait(0)
    local_world.write({"version": "new\n"})
    syncset.push()
    gate.open()
    assert sorted(line.text[-3:] for line in sweep.logs(follow=True)) == ["old"] * 5
    assert sweep.wait().state == "succeeded"
    busy.stop()


def test_a_broken_sweep_pauses_and_goes_on_with_mended_code(local_world):
    local_world.write({"train.sh": "echo no such dataset >&2; exit 3"})
    line = ["--name", "s", "-p", "n=1..14", "--", "sh", "train.sh", "{n}"]
    assert "no such dataset" in local_world.spin("sweep", "--push", *line, code=1).stderr
    paused = local_world.json("jobs", "s")
    assert paused["state"] == "paused" and paused["sweep"]["queued"] >= 1
    local_world.write({"train.sh": "true"})
    assert "14 succeeded" in local_world.spin("sweep", "--retry-failed", "--push", *line).stderr


def test_ctrl_c_stops_a_sweep_and_a_retry_takes_it_up_again(local_world):
    gate = Gate(local_world)
    child = local_world.start("sweep", "--name", "s", "-p", "n=1..3", *sh(f"{gate.wait} # {{n}}"))
    wait_until(lambda: "2 running" in child.stderr.readline(), "two trials")
    child.send_signal(signal.SIGINT)
    assert child.wait(60) == 130 and not local_world.job_processes()
    assert counts(local_world, "s")["stopped"] == 3
    gate.open()
    assert "3 succeeded" in local_world.spin("sweep", "--retry-failed", "s").stderr


def test_trials_span_nodes_and_claim_free_gpus(local_world, gpus):
    gpus.set_users({0: 4242})
    script = "echo {n} $SPIN_NODE_RANK/$SPIN_NNODES $CUDA_VISIBLE_DEVICES"
    sweep = local_world.spin(
        "sweep", "-d", "--nodes", "any:2", "--gpus", "1", "-p", "n=a,b", *sh(script)
    ).stdout.strip()
    lines = local_world.spin("logs", sweep, "--follow").stdout.splitlines()
    assert sorted(line.rpartition("] ")[2][:5] for line in lines) == ["a 0/2", "a 1/2", "b 0/2", "b 1/2"]
    assert {line[-1] for line in lines if line.startswith("[node0]")} == {"1"}
    assert "it has 2 GPUs" in local_world.spin("sweep", "--gpus", "3", "-p", "n=1", "--", "true", code=125).stderr
    local_world.spin("sweep", "-p", "n=1", "--", "no-such-program", "{n}", code=127)
    assert len(local_world.json("jobs")["jobs"]) == 1


def test_trials_that_are_behind_are_stopped_early(syncset, local_world):
    script = "echo step=1 acc={acc}; echo step=2 acc={acc}; [ {acc} = 9 ] || exec sleep 600"
    sweep = syncset.sweep(["sh", "-c", script], rows=[{"acc": acc} for acc in "912"], stop_early="acc", maximize=True)
    assert sweep.wait(60).state == "succeeded"
    found = [(trial.stopped_early, trial.metrics["acc"]) for trial in sweep.trials().trials]
    assert found == [(False, 9), (True, 1), (True, 2)]


def test_a_metric_that_is_never_printed_is_pointed_out(local_world):
    done = local_world.spin("sweep", "-p", "x=1", "--stop-early", "acuracy", "--", "echo", "accuracy={x}")
    assert "2 values of acuracy, so none can be stopped early" in done.stderr


def test_the_foreground_ends_with_the_leaders(local_world):
    done = local_world.spin("sweep", "--json", "-p", "x=3,1,2", "--", "echo", "val_loss={x}")
    assert [trial["params"]["x"] for trial in json.loads(done.stdout)["trials"]] == ["1", "2", "3"]


@pytest.mark.slow
def test_a_trial_whose_gpu_is_taken_at_the_last_moment_is_not_a_failure(local_world, gpus):
    gate = Gate(local_world)
    local_world.spin(
        "sweep", "-d", "--name", "s", "--among", "0", "--gpus", "2", "-p", "n=1..3", *sh(f"{gate.wait} # {{n}}")
    )
    wait_until(local_world.job_processes, "the first trial")
    gpus.set_users({0: 4242})  # under the trial's claim, where the node does not look
    gate.open()
    await_counts(local_world, "s", succeeded=1, running=0)
    gpus.set_users({})
    assert local_world.json("wait", "s")["sweep"]["succeeded"] == 3
