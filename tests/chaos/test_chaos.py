import collections
import random

import pytest

from tests.chaos import campaign, endurance
from tests.chaos.faults import FAULTS
from tests.chaos.outages import OUTAGES
from tests.chaos.trial import NODES, Scenario, Trial
from tests.cluster import NamespaceCluster
from tests.conftest import require


def test_a_seed_gives_the_same_even_mix_every_time():
    scenarios = campaign.draw(300, seed=3)
    assert scenarios == campaign.draw(300, seed=3) != campaign.draw(300, seed=4)
    fatal = [one for one in scenarios if isinstance(one, Scenario)]
    rounds = [round_.faults for one in scenarios if one not in fatal for round_ in one.rounds]
    counts = collections.Counter(fault for faults in rounds for fault in faults)
    assert len(fatal) + counts.total() == 300
    assert min(counts[name] for name in OUTAGES) >= 15 and sum(len(faults) == 2 for faults in rounds) >= 30
    assert {one.fault for one in fatal if one.ddp} == set(FAULTS)


@pytest.mark.slow
def test_every_kind_of_fault_meets_every_target():
    require(NamespaceCluster.available())
    chance = random.Random(1)
    scenarios = [*campaign.draw_endurance(len(OUTAGES) + 4, chance), *campaign.draw_fatal(2 + len(FAULTS), chance)]
    results = campaign.run(scenarios, parallel=6, on_result=print)
    assert [str(one) for one in results if one.misses] == []
    assert {fault for one in results for fault in one.faults} == {*FAULTS, *OUTAGES}


@pytest.mark.slow
def test_a_lost_save_is_noticed(monkeypatch):
    require(NamespaceCluster.available())
    safe_step = endurance.Endurance._safe_step
    monkeypatch.setattr(endurance.Endurance, "_safe_step", lambda trial: safe_step(trial) + 1000)  # never saved
    scenario = endurance.Scenario(0, 2, 0, False, 20, (endurance.Round(("worker killed",), 0, 0),))
    [result] = campaign.run([scenario], parallel=1, on_result=print)
    assert "lost save" in result.misses


@pytest.mark.slow
def test_a_wrong_verdict_and_a_lost_line_are_noticed(shared_cluster, monkeypatch):
    def sabotage(trial):
        (trial.folder / "raise.node2").touch()
        for log in trial.world.home("node3").rglob("log.0"):
            with log.open("r+b") as file:
                file.write(b"\n")

    require(NamespaceCluster.available())
    monkeypatch.setitem(FAULTS, "sabotage", FAULTS["worker exception"]._replace(inject=sabotage))
    scenario = Scenario(0, "sabotage", f"node{NODES - 1}", ddp=False, attached=False, after=1)
    [result] = Trial(shared_cluster(NamespaceCluster), scenario).run()
    assert result.misses.keys() == {"wrong verdict", "log line"}
