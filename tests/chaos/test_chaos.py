import collections

import pytest

from tests.chaos import campaign
from tests.chaos.faults import FAULTS
from tests.chaos.trial import NODES, Scenario, Trial
from tests.cluster import NamespaceCluster
from tests.conftest import require


def test_a_seed_gives_the_same_even_mix_every_time():
    scenarios = list(campaign.draw(100, seed=3))
    assert scenarios == list(campaign.draw(100, seed=3)) != list(campaign.draw(100, seed=4))
    assert min(collections.Counter(one.fault for one in scenarios).values()) >= 12
    ddp = [one.fault for one in scenarios if one.ddp]
    assert (len(ddp), set(ddp)) == (10, set(FAULTS))


@pytest.mark.slow
def test_every_kind_of_fault_meets_every_target():
    require(NamespaceCluster.available())
    results = campaign.run(campaign.draw(1 + len(FAULTS), seed=1), parallel=4, on_result=print)
    assert [one for one in results if one.misses] == []
    assert {one.scenario.fault for one in results} == set(FAULTS)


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
    assert Trial(shared_cluster(NamespaceCluster), scenario).run().misses.keys() == {"wrong verdict", "log line"}
