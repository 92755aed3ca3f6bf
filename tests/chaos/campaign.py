"""Many trials, drawn from a seed and spread over several clusters."""

import collections
import itertools
import random
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.chaos import endurance, trial
from tests.chaos.faults import FAULTS
from tests.chaos.outages import OUTAGES
from tests.cluster import NamespaceCluster

_FATAL_SHARE = 6  # one fault in so many strikes a job that has no restarts
_DDP_EVERY = 6
_ROUNDS = 5
_SHAPES = [(2, 1), (2, 0), (3, 1), (2, 2), (3, 0), (1, 1)]  # ranks and spares


def draw(count, seed, warm=False):
    """Scenarios with that many faults in all. The long ones are first, so that the clusters finish together."""
    chance, fatal = random.Random(seed), count // _FATAL_SHARE
    enduring = [one._replace(warm=warm) for one in draw_endurance(count - fatal, chance)]
    return [*enduring, *draw_fatal(fatal, chance)]


def draw_fatal(count, chance):
    """Plain jobs and DDP jobs each go through all the faults before they meet one again."""
    decks = {False: [], True: []}
    for number in range(count):
        ddp = number % _DDP_EVERY == 0
        decks[ddp] = decks[ddp] or chance.sample(list(FAULTS), len(FAULTS))
        fault = decks[ddp].pop()
        attached = FAULTS[fault].kind is None or chance.random() < 0.5
        victim = f"node{chance.randrange(trial.NODES)}"
        yield trial.Scenario(number, fault, victim, ddp, attached, chance.uniform(0, 1.5))


def draw_endurance(count, chance):
    """The fault that has been drawn least is next, of those that suit the job."""
    drawn = collections.Counter()

    def pick(names):
        name = min(names, key=lambda name: (drawn[name], chance.random()))
        drawn[name] += 1
        return name

    for number, (ranks, spares) in enumerate(itertools.cycle(_SHAPES)):
        suited = [name for name, one in OUTAGES.items() if spares or not (one.target == "spare" or one.needs_takeover)]
        rounds = []
        while len(rounds) < _ROUNDS and drawn.total() < count:
            first = OUTAGES[(faults := [pick(suited)])[0]]
            # A sole rank is replaced on the controller's word, which a second fault can make wrong.
            if ranks > 1 and not first.needs_takeover and drawn.total() < count and chance.random() < 0.35:
                others = [name for name in suited if name != faults[0] and not OUTAGES[name].needs_takeover]
                faults.append(
                    pick(others if not first.loses_disk else [n for n in others if not OUTAGES[n].loses_disk])
                )
            rounds.append(endurance.Round(tuple(faults), chance.choice([2, 8, 16, 25]), chance.randrange(10**6)))
        if not rounds:
            return
        attached = ranks == 1 or chance.random() < 0.4
        yield endurance.Scenario(number, ranks, spares, attached, chance.choice([20, 60]), tuple(rounds))


def run(scenarios, parallel, on_result):
    waiting, results = collections.deque(scenarios), []

    def work():
        while waiting:
            with NamespaceCluster(trial.NODES, venv=sys.prefix) as cluster:
                is_sound = True  # after a miss, the cluster may be in no state for another trial
                while is_sound and (scenario := _take(waiting)):
                    for result in scenario.trial(cluster).run():
                        results.append(result)
                        on_result(result)
                        is_sound = not result.misses

    with ThreadPoolExecutor(parallel) as pool:
        try:
            for worker in [pool.submit(work) for _ in range(parallel)]:
                worker.result()
        finally:
            waiting.clear()
    return results


def _take(waiting):
    try:
        return waiting.popleft()
    except IndexError:
        return None
