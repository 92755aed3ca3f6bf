"""Many trials, drawn from a seed and spread over several clusters."""

import collections
import random
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.chaos.faults import FAULTS
from tests.chaos.trial import NODES, TARGETS, Scenario, Trial
from tests.cluster import NamespaceCluster

_DDP_EVERY = 10


def draw(count, seed):
    """Plain jobs and DDP jobs each go through all the faults before they meet one again."""
    chance, decks = random.Random(seed), {False: [], True: []}
    for number in range(count):
        ddp = number % _DDP_EVERY == 0
        decks[ddp] = decks[ddp] or chance.sample(list(FAULTS), len(FAULTS))
        fault = decks[ddp].pop()
        attached = FAULTS[fault].kind is None or chance.random() < 0.5
        yield Scenario(number, fault, f"node{chance.randrange(NODES)}", ddp, attached, chance.uniform(0, 1.5))


def run(scenarios, parallel, on_result):
    waiting, results = collections.deque(scenarios), []

    def work():
        while waiting:
            with NamespaceCluster(NODES, venv=sys.prefix) as cluster:
                while scenario := _take(waiting):
                    results.append(result := Trial(cluster, scenario).run())
                    on_result(result)
                    if result.misses:
                        break  # the cluster may be in no state for another

    with ThreadPoolExecutor(parallel) as pool:
        try:
            for worker in [pool.submit(work) for _ in range(parallel)]:
                worker.result()
        finally:
            waiting.clear()
    return results


def table(results):
    rows = [["fault", "runs", "DDP", *TARGETS, "longest to end"]]
    groups = {name: [one for one in results if one.scenario.fault == name] for name in FAULTS} | {"all": results}
    for name, group in groups.items():
        if group:
            misses = [sum(target in one.misses for one in group) for target in TARGETS]
            seconds = [one.seconds for one in group if FAULTS[one.scenario.fault].kind]
            longest = f"{max(seconds):.1f} s" if seconds else "-"
            rows.append([name, len(group), sum(one.scenario.ddp for one in group), *misses, longest])
    return "\n".join(
        f"{name:18}" + "".join(f"{cell:>{len(title) + 2}}" for cell, title in zip(cells, rows[0][1:], strict=True))
        for name, *cells in rows
    )


def _take(waiting):
    try:
        return waiting.popleft()
    except IndexError:
        return None
