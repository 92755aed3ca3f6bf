"""Sweeps on real SSH hosts, with the controller's cable out, agents killed and nodes losing power."""

import collections
import sys

import pytest

from tests.cluster import wait_until
from tests.jobs.support import agents, kill

# A lock on the disk that all test nodes see shows two runs of a trial at once. `pace` makes the nodes unequal.
TRIAL = """
exec 9>"$1/lock-$2"; flock -n 9 || echo $2 >> "$1/twice"
echo "$2 $SPIN_NODE_NAME ${#TOKEN}" >> "$1/started"
sleep $(cat ~/pace)
echo "val_loss=$(( ($2 - 137) * ($2 - 137) ))"
echo "$2 $SPIN_NODE_NAME" >> "$1/finished"
"""


class Bench:
    def __init__(self, world, paces, trials, **settings):
        self.world, self.trials, self.folder = world, trials, world.project.with_suffix(".trials")
        self.folder.mkdir()
        for node, pace in zip(world.nodes, paces, strict=True):
            self.set_pace(node, pace)
        world.write({"trial.sh": TRIAL, ".env": "TOKEN=hunter2hunter2\n"})
        world.configure(**{"lost_after": "6s", **settings})
        options = ["--name", "s", "--push", "-d", "--grace", "1", "--secret", "TOKEN", "-p", f"x=0..{trials - 1}"]
        world.spin("sweep", *options, "--", "sh", "trial.sh", self.folder, "{x}")

    def set_pace(self, node, pace):
        (self.world.home(node) / "pace").write_text(str(pace))

    def lines(self, name):
        path = self.folder / name
        return [line.split() for line in path.read_text().splitlines()] if path.exists() else []

    def await_finished(self, count):
        wait_until(lambda: len({trial for trial, _ in self.lines("finished")}) >= count, f"{count} trials", 400)

    def results(self):
        self.world.spin("wait", "s")
        trials = self.world.json("results", "s", "--by", "val_loss")["trials"]
        assert not self.lines("twice") and {length for *_, length in self.lines("started")} == {"14"}
        assert sorted(int(trial["params"]["x"]) for trial in trials) == list(range(self.trials))
        assert all(trial["metrics"]["val_loss"] == (int(trial["params"]["x"]) - 137) ** 2 for trial in trials)
        return trials


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_200_trials_with_the_cable_out_an_agent_killed_and_a_node_rebooted(own_world):
    world = own_world(4)
    bench = Bench(world, [0.2, 0.2, 0.4, 1.5], 200)
    world.spin("disconnect")
    world.cluster.cut("controller")
    bench.await_finished(30)
    kill(agents(world, "node1"))
    bench.await_finished(60)
    world.cluster.crash("node0")  # the first, which decides
    world.cluster.boot("node0")
    before = len(bench.lines("finished"))
    bench.await_finished(200)
    assert "node1" in {node for _, node in bench.lines("finished")[before:]}

    world.cluster.heal("controller")
    assert bench.results()[0]["params"] == {"x": "137"}
    shares = collections.Counter(node for _, node in bench.lines("finished"))
    assert shares["node1"] > 1.5 * shares["node3"] > 0 and len(bench.lines("started")) <= 204


@pytest.mark.slow
def test_a_node_that_is_cut_off_ends_its_trial_before_another_runs_it(own_world):
    world = own_world(3)
    bench = Bench(world, [600, 0.1, 0.1], 6)
    wait_until(lambda: "node0" in [line[1] for line in bench.lines("started")], "a trial on node0")
    world.cluster.cut("node0")
    bench.await_finished(6)
    assert not world.job_processes("node0")
    world.cluster.heal("node0")
    bench.results()
    assert len(bench.lines("started")) == 7


@pytest.mark.slow
def test_after_all_nodes_have_rebooted_one_command_lets_the_sweep_go_on(own_world):
    world = own_world(2)
    bench = Bench(world, [600, 600], 5)
    wait_until(lambda: len(bench.lines("started")) == 2, "two trials")
    for node in world.nodes:
        world.cluster.crash(node)
        bench.set_pace(node, 0.1)
        world.cluster.boot(node)
    bench.results()
    assert len(bench.lines("started")) == 7


@pytest.mark.slow
def test_a_sweep_without_its_majority_says_so_and_another_runs_the_rest(own_world):
    world = own_world(2)
    bench = Bench(world, [600, 600], 5, lost_after="60s")
    wait_until(lambda: len(bench.lines("started")) == 2, "two trials")
    world.cluster.crash("node0")
    wait_until(lambda: "it waits for node0;" in world.spin("jobs", "s").stdout, "the lack to be named")
    rest = ["--name", "rest", "--rest-of", "s", "--", "echo", "val_loss={x}"]
    assert "Stop it first" in world.spin("sweep", *rest, code=2).stderr
    stopped = world.json("stop", "s")
    assert stopped["state"] == "stopped" and not world.job_processes()
    assert (stopped["sweep"]["running"], stopped["sweep"]["stopped"]) == (0, 5)
    states = "import spin; print(*{one.state for one in spin.SyncSet.load('myset').job('s').trials().trials})"
    assert world.program([sys.executable, "-c", states]).stdout == "stopped\n"
    assert [trial["metrics"]["val_loss"] for trial in world.json("sweep", *rest)["trials"]] == [0, 1, 2, 3, 4]
    world.cluster.boot("node0")
    world.spin("wait", "s", code=130)
