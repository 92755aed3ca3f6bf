"""What a release stored opens whole in every later one, and what a later one stored is refused."""

import json
from pathlib import Path

import pytest

from spin_agent.shared import records
from tests.cluster import CONTROLLER
from tests.formats import interface, sample

SAMPLES = sorted(Path(__file__).parent.glob("format-*.tar.gz"))
LATER = ("ranked", "lone", "saved", "grid")  # the jobs that samples have from format 2 on


@pytest.fixture(params=SAMPLES, ids=lambda path: path.name.partition(".")[0])
def stored(request):
    with sample.empty_world() as world:
        sample.unpack(request.param, world)
        yield world


def make_newer(world, pattern):
    paths = list(world.cluster.home(CONTROLLER).rglob(pattern))
    assert paths
    for path in paths:
        path.write_text(json.dumps({"format": records.FORMAT + 1, "what": "only a later Spin knows"}))
    return {path: path.read_bytes() for path in paths}


def test_nothing_that_a_release_offered_is_gone():
    released = Path(interface.__file__).with_suffix(".txt").read_text().splitlines()
    assert "spinctl run --gpus VALUE" in released
    assert sorted(set(released) - set(interface.lines())) == []


def test_todays_format_has_a_sample():
    assert f"format-{records.FORMAT}.tar.gz" in [path.name for path in SAMPLES]


def test_jobs_their_logs_and_their_outputs_open(stored):
    jobs = {job["name"]: job for job in stored.json("jobs")["jobs"]}
    assert {name: (job["state"], job["exit_code"]) for name, job in jobs.items() if name not in LATER} == {
        "plain": ("succeeded", 0),
        "isolated": ("succeeded", 0),
        "crashed": ("failed", 7),
    }
    assert jobs["crashed"]["cause"]["node"] == "node0" and jobs["plain"]["command"] == ["sh", "work.sh"]
    expected = [f"[node{rank}] step=1 loss=2.5 on node{rank}" for rank in (0, 1)]
    assert sorted(stored.spin("logs", "plain").stdout.splitlines()) == expected
    assert [line for line in stored.spin("logs", "crashed").stdout.splitlines() if "spin:" not in line] == [
        "[node0] attempt 0",
        "[node0] attempt 1",
    ]
    stored.spin("pull", "--job", "isolated")
    pulled = stored.project / "spin-out" / jobs["isolated"]["id"] / "node1"
    assert {path.name: path.read_text() for path in pulled.iterdir()} == {"result": "result of node1\n"}


@pytest.mark.parametrize("stored", SAMPLES[1:], indirect=True, ids=lambda path: path.name.partition(".")[0])
def test_logs_open_by_rank_and_a_newer_layout_is_refused(stored):
    shown = stored.spin("logs", "ranked", "--show-ranks").stdout
    assert shown == "[node0] launching\n[node0 rank 0] rank 0\n[node0 rank 1] rank 1\n"
    assert stored.spin("logs", "lone", "--rank", "0").stdout == "[node1] alone\n"
    make_newer(stored, "streams.json")
    assert "Upgrade spinctl" in stored.spin("logs", "ranked", code=None).stderr


@pytest.mark.parametrize("stored", SAMPLES[1:], indirect=True, ids=lambda path: path.name.partition(".")[0])
def test_a_sweep_and_a_jobs_checkpoints_open(stored):
    trials = stored.json("results", "grid", "--by", "loss")["trials"]
    assert [(trial["params"], trial["metrics"]) for trial in trials] == [
        ({"loss": str(loss)}, {"loss": loss}) for loss in (1, 2, 3)
    ]
    assert "loss=2" in stored.spin("logs", "grid.2").stdout
    resumed = stored.spin("run", "--from", "saved", "--nodes", "1", "--", "cat", "saves/0", "saves/1")
    printed = [line for line in resumed.stdout.splitlines() if not line.startswith("[node1] spin: ")]
    assert printed == ["[node1] shard 0", "[node1] shard 1"]


def test_a_workspace_still_knows_what_spin_wrote_and_set_up(stored):
    workspace = stored.home("node1") / "spin/sample"
    assert stored.json("push")["changed"] == 0
    (stored.project / "crash.sh").unlink()
    stored.write({"work.sh": "cat setups data/set result\n", "data/set": "copied again\n"})
    stored.spin("copy", "data", "--from", "local")
    shown = stored.spin("run", "--push", "--nodes", "1", "--", "sh", "work.sh").stdout
    assert shown == "[node1] ran\n[node1] copied again\n[node1] result of node1\n"
    assert not (workspace / "crash.sh").exists()


def test_an_examples_checkpoint_is_resumed(stored):
    shown = stored.program([*sample.TRAIN, "--steps=4", "--log_every=1", "--resume"]).stdout
    assert "step=4 loss=" in shown and "step=3 loss=" not in shown


@pytest.mark.parametrize(
    ("pattern", "commands"),
    [
        ("pushed.json", [["push"], ["push", "--force"], ["run", "--", "true"], ["pull"]]),
        ("pushed.json.amendment", [["push"]]),
        ("copied.json", [["copy", "data", "--from", "local"]]),
        ("spec.json", [["logs", "plain"], ["wait", "plain"], ["clean", "--job", "plain"]]),
        ("state.json", [["logs", "plain"], ["logs", "plain", "--follow"], ["clean", "--job", "plain"]]),
        ("myset.yaml", [["push"]]),
    ],
)
def test_a_newer_record_is_refused_and_left_alone(stored, pattern, commands):
    newer = make_newer(stored, pattern)
    for command in commands:
        refused = stored.spin(*command, code=None)
        assert refused.returncode and pattern in refused.stderr and "Upgrade spinctl" in refused.stderr, command
    stored.spin("clean", "--older-than", "0s", code=None)
    assert {path: path.read_bytes() for path in newer} == newer
