"""results, and plot and pull for a sweep."""

import csv
import io
import math
import sys

import pytest

from spin.cli import results as shown
from spin.jobs.sweeps.trials import Trial
from spin.monitor.results import Results, TrialResult, _obvious, _options
from spin.monitor.winners import folder_names
from tests.cluster import wait_until
from tests.formats.test_formats import SAMPLES, stored  # noqa: F401
from tests.jobs.support import Gate, sh

TRAIN = """
echo "lr=$1"; echo "$1" > model.pt
echo "iter 1: loss 9, time 900ms"; echo "step 2: train loss 5, val loss $1"
"""


def test_a_sweep_is_ranked_drawn_and_fetched(local_world):
    world = local_world
    world.write({"train.sh": TRAIN})
    world.spin("sweep", "--push", "--name", "s", "-p", "lr=3,nan,1e-1", "--", "sh", "train.sh", "{lr}")
    found = world.json("results", "s")
    assert (found["by"], [trial["params"]["lr"] for trial in found["trials"]]) == ("val_loss", ["1e-1", "3", "nan"])
    assert found["trials"][0]["metrics"] == {"loss": 9, "train_loss": 5, "val_loss": 0.1, "time": 0.9}
    assert found["trials"][2]["metrics"]["val_loss"] is None
    header, *rows = map(str.split, world.spin("results", "--by", "Val Loss", "--max").stdout.splitlines())
    assert header[:5] == ["TRIAL", "lr", "STATE", "TIME", "val_loss"]
    assert [(row[0], row[4]) for row in rows] == [("s.0", "3"), ("s.2", "0.1"), ("s.1", "nan")]
    assert "Did you mean 'val_loss'?" in world.spin("results", "s", "--by", "val_los", code=2).stderr

    world.spin("pull", "--job", "s", "--best", "--to", "best")
    assert {str(path.relative_to(world.project)): path.read_text() for path in world.project.glob("best/*/*.pt")} == {
        "best/lr=1e-1/model.pt": "1e-1\n"
    }
    world.spin("pull", "--job", "s")
    assert sorted(path.parent.name for path in world.project.glob("spin-out/*/*/model.pt")) == [
        "lr=1e-1",
        "lr=3",
        "lr=nan",
    ]
    code = "import spin; print(*(one.params['lr'] for one in spin.SyncSet.load('myset').metrics('s')))"
    assert world.program([sys.executable, "-c", code]).stdout == "1e-1 3 nan\n"


def test_jobs_are_compared_by_what_differs_and_a_pattern_may_come_afterwards(local_world):
    world, script = local_world, sh('[ $SPIN_NODE_RANK = 0 ] && echo step=1 mem=1 || echo "loss=$2 mem=2 B<$2>"')
    for name, rate in (("a", "2"), ("b", "1")):
        world.spin("run", "--push", "--all", "--name", name, *script, "sh", "--rate", rate, "--same", "x")
    world.configure({"metrics": {"BLEU": r"B<(\d+)>"}})
    found = world.json("results", "a", "b", "--by", "bleu", "--max")["trials"]
    assert [(one["name"], one["params"], one["metrics"]) for one in found] == [
        ("a", {"rate": "2"}, {"loss": 2, "mem": 1, "bleu": 2}),
        ("b", {"rate": "1"}, {"loss": 1, "mem": 1, "bleu": 1}),
    ]
    assert "is a job, and --best is for a sweep" in world.spin("pull", "--job", "a", "--best", code=2).stderr


def test_a_running_trial_on_two_nodes_is_in_top_and_results_and_can_be_fetched(local_world):
    world, gate = local_world, Gate(local_world)
    script = f"echo $SPIN_NODE_RANK > out; [ $SPIN_NODE_RANK = 0 ] || echo step=1 loss=$1; {gate.wait}"
    world.spin("sweep", "-d", "--push", "--all", "--name", "s", "-p", "lr=7,8", *sh(script), "sh", "{lr}")
    wait_until(lambda: ["loss", "7"] in [line.split()[:2] for line in world.spin("top", "s").stdout.splitlines()], "it")
    found = world.json("results")["trials"]
    assert [(one["state"], one["metrics"]) for one in found] == [("running", {"loss": 7}), ("queued", {})]
    assert "no trial has printed 'val_loss' yet" in world.spin("results", "--by", "val_loss").stderr
    gate.open()
    world.spin("wait", "s")
    world.spin("pull", "s", "--best", "--by", "loss", "--max")
    pulled = {"/".join(path.parts[-3:]): path.read_text() for path in world.project.glob("spin-out/**/out")}
    assert pulled == {"lr=8/node0/out": "0\n", "lr=8/node1/out": "1\n"}


def test_jobs_shows_the_latest_loss(local_world):
    gate = Gate(local_world)
    job = local_world.detach("--push", *sh(f"echo step=1 loss=2.5; {gate.wait}; echo step=2 loss=nan"))
    wait_until(lambda: "loss 2.5" in local_world.spin("jobs").stdout.partition("#")[2], "the loss in the list")
    gate.open()
    local_world.spin("wait", job)
    assert local_world.json("jobs", job)["metrics"] == {"loss": None}


@pytest.mark.parametrize(
    ("pattern", "complaint"),
    [({"a": "x("}, "not a regular expression"), ({"a": "x"}, "no group for"), ([r"(\d)"], "no group that names")],
)
def test_a_pattern_that_cannot_work_is_refused_with_its_line(local_world, pattern, complaint):
    local_world.configure({"metrics": pattern})
    said = local_world.spin("results", code=2).stderr
    assert "spin.yaml:2" in said and complaint in said


def result(params, metrics):
    return TrialResult("s.0", "id", params, "succeeded", False, ["n"], 1.5, 0, None, metrics)


def test_in_csv_text_is_never_a_formula_and_columns_never_share_a_name(capsys):
    texts = ["=1+1", "+SUM(A1)", "-2+3", "@cmd", "\t=1", " =1", "-1e-3", "007", 'a,"b"\nc', "é"]
    trials = [result({"lr": text, "state": "x", "=A": ""}, {"lr": -0.5, "loss": math.nan}) for text in texts]
    shown.print_csv(Results(trials, "loss", False))
    header, *rows = csv.reader(io.StringIO(capsys.readouterr().out, newline=""))
    assert header == ["trial", "lr", "state", "'=A", "spin_state", "seconds", "job", "loss", "last_lr"]
    assert [row[1] for row in rows] == [*(f"'{text}" for text in texts[:6]), *texts[6:]]
    assert rows[0][-2:] == ["nan", "-0.5"]


def test_in_the_table_text_is_neither_markup_nor_control(capsys):
    shown.print_table(Results([result({"p": "[red]\x1b[2J\n"}, {"loss": 1e308})], "loss", False))
    assert capsys.readouterr().out.splitlines()[1].split() == ["s.0", r"[red]\x1b[2J\n", "succeeded", "1.5s", "1e+308"]


@pytest.mark.parametrize(
    ("names", "maximize", "expected"),
    [
        (["loss", "eval_loss", "loss_scale"], False, "eval_loss"),
        (["loss", "acc", "val_acc"], True, "val_acc"),
        (["answer", "epoch"], False, "answer"),
        (["a", "b"], False, None),
    ],
)
def test_without_by_the_obvious_metric_counts(names, maximize, expected):
    assert _obvious(names, maximize) == expected


def test_options_are_read_from_a_command():
    command = ["python", "a.py", "--lr", "-0.1", "--amp", "--seed=1", "model.size=big", "-c", "x=1 y"]
    assert _options(command) == {"lr": "-0.1", "amp": "yes", "seed": "1", "model.size": "big"}


def test_folders_are_named_by_parameters_and_never_collide_or_lead_elsewhere():
    values = ["1e-4", "../../x", "A", "a", "é" * 300]
    names = folder_names([Trial(index, {"p": value, "q": "1"}, "succeeded") for index, value in enumerate(values)])
    assert list(names.values())[:4] == ["p=1e-4,q=1", "p=.._.._x,q=1", "p=A,q=1,trial=2", "p=a,q=1,trial=3"]
    assert len(names[4].encode()) <= 200


@pytest.mark.parametrize("stored", SAMPLES[:1], indirect=True, ids=["format-1"])
def test_the_logs_of_the_first_format_are_read(stored):  # noqa: F811
    assert stored.json("results", "plain")["trials"][0]["metrics"] == {"loss": 2.5}
