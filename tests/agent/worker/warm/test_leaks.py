import psutil
import pytest

from tests.cluster import wait_until

MB = 1 << 20


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_200_runs_leak_no_process_descriptor_or_memory(environment):
    def run(times):
        for _ in range(times):
            assert environment.run("python", "probe.py")[-1] == "warm 1 None"
        wait_until(lambda: not parent.children() and not environment.world.supervisors(), "the last run to end")

    def held():
        return [(one.num_fds(), one.num_threads(), len(one.children())) for one in (parent, agent)]

    environment.warm_up("python", "probe.py")
    [described] = environment.parents()
    parent = psutil.Process(described["pid"])
    agent = parent.parent()
    run(20)  # which fills the caches
    before, memory = sum(held(), ()), [one.memory_info().rss for one in (parent, agent)]
    run(200)
    wait_until(lambda: all(now <= then for now, then in zip(sum(held(), ()), before, strict=True)), f"{before} again")
    grown = [one.memory_info().rss - then for one, then in zip((parent, agent), memory, strict=True)]
    assert grown[0] < 0.1 * MB and grown[1] < 2 * MB, grown
    assert [(one["pid"], one["runs"]) for one in environment.parents()] == [(parent.pid, 221)]
