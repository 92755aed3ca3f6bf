"""Which moments are whole saves. Ranks are simulated: they save in step, and any may dawdle before or inside a file."""

import random

import pytest

from spin_agent.jobs.checkpoints import names
from spin_agent.jobs.checkpoints.formats import Content
from spin_agent.jobs.checkpoints.judge import PROBATION, Judge
from spin_agent.jobs.checkpoints.writes import Writes

# For each style, the files of one save on one rank.
STYLES = {
    "one file": lambda step, rank: [] if rank else ["model.pt"],
    "two files": lambda step, rank: [] if rank else ["model.pt", "optimizer.pt"],
    "overwritten shards": lambda step, rank: [f"rank{rank}.pt"],
    "unnamed shards": lambda step, rank: [f"w{rank}.bin"],
    "numbered shards": lambda step, rank: [f"{step}-rank{rank}.pt"],
    "trainer": lambda step, rank: [
        f"checkpoint-{step}/{name}"
        for name in [*([] if rank else ["model.safetensors", "optimizer.pt"]), f"rng_state_{rank}.pth"]
    ],
    "distributed": lambda step, rank: [f"step_{step}/__{rank}_0.distcp", *([] if rank else [f"step_{step}/.metadata"])],
}


class Cluster:
    def __init__(self, size, earlier=None, is_same_job=True):
        self.now = 0.0
        self.ranks = [Writes(lambda path: names.series(["ckpt"], path)) for _ in range(size)]
        self.judge = Judge(size, self.now, earlier or {}, is_same_job)

    def open(self, rank, path):
        self.ranks[rank].modified(f"ckpt/{path}", self.now)

    def close(self, rank, path, size=1000, by_death=False, is_whole=None):
        self.ranks[rank].closed(f"ckpt/{path}", self.now)
        content = Content(size, is_whole, b"%f" % self.now, False)
        self.ranks[rank].examine(f"ckpt/{path}", content, False, False, by_death, self.now)

    def write(self, rank, path, **how):
        self.now += 0.01
        self.open(rank, path)
        self.close(rank, path, **how)

    def obstacle(self, after=0.0):
        self.now += after
        for rank, writes in enumerate(self.ranks):
            if not writes.ending:
                writes.pass_time(self.now)
            self.judge.hear(rank, writes.activity())
        return self.judge.obstacle(self.judge.latest, self.now)

    def cut(self, after=0.0):
        """Do as the leader does, and return whether there was a new cut."""
        if self.obstacle(after) or not self.judge.has_changed():
            return False
        self.judge.accept(self.judge.latest, self.now)
        return True

    def end(self, succeeded=False, was_killed=False):
        for writes in self.ranks:
            writes.end(succeeded, was_killed, self.now)

    def saved(self, times, files):
        for _ in range(times):
            for rank, path in files:
                self.write(rank, path)
            assert self.cut()
            self.now += 100
        return self


@pytest.mark.parametrize("style", STYLES)
def test_only_whole_saves_are_used_and_none_is_missed(style):
    for seed in range(40):
        chance = random.Random(seed)
        cluster = Cluster(size := chance.randint(1, 4))
        is_leader_busy = False
        for step in range(1, 9):
            left = [
                [(act, path) for path in STYLES[style](step, rank) for act in ("open", "close")] for rank in range(size)
            ]
            longest = 0.3 if step == 1 else 2.0 if step == 2 else 3000.0  # only a habit makes any delay safe
            while waiting := [rank for rank in range(size) if left[rank]]:
                act, path = left[rank := chance.choice(waiting)].pop(0)
                getattr(cluster, act)(rank, path)
                if any(left) and not is_leader_busy and cluster.cut(after=chance.random() * longest):
                    assert cluster.judge.is_tentative(cluster.now), (seed, step)
            if not is_leader_busy or chance.random() < 0.5:
                assert cluster.cut(), (seed, step, cluster.obstacle())
            cluster.now += chance.choice([0.01, PROBATION, 1000])
            is_leader_busy = step > 1 and chance.random() < 0.3  # it copies, and skips saves


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("saves", [1, 3])
def test_after_a_restart_no_part_of_a_save_passes_for_the_whole(style, saves):
    def files(step):
        return [(rank, path) for rank in range(2) for path in STYLES[style](step, rank)]

    before = Cluster(2)
    for step in range(saves):
        before.saved(1, files(step))
    for written in range(1, len(files(9)) + 1):
        cluster = Cluster(2, before.judge.counts())
        for rank, path in files(9)[:written]:
            cluster.write(rank, path)
        cluster.end()
        assert cluster.cut(after=1000) == (written == len(files(9)))


@pytest.mark.parametrize("is_same_job", [False, True])
def test_only_another_job_may_save_fewer_files_from_the_start(is_same_job):
    cluster = Cluster(1, Cluster(1).saved(2, [(0, "model.pt"), (0, "ema.pt")]).judge.counts(), is_same_job)
    cluster.write(0, "model.pt")
    assert not cluster.cut()
    assert cluster.cut(after=1000) != is_same_job


@pytest.mark.parametrize(
    ("first", "last"),
    [("checkpoint-5/config.json", "checkpoint-5/trainer_state.json"), ("5/__0_0.distcp", "5/.metadata")],
)
def test_a_known_frameworks_first_save_needs_its_last_file(first, last):
    cluster = Cluster(1)
    cluster.write(0, first)
    assert not (cluster.cut() or cluster.cut(after=60))
    cluster.write(0, last)
    assert cluster.cut()


@pytest.mark.parametrize("has_died", [False, True])
def test_a_large_file_that_an_exception_cut_a_little_short_is_not_used(has_died):
    cluster = Cluster(1)
    cluster.write(0, "model.pkl", size=10**9)
    assert cluster.cut()
    cluster.write(0, "model.pkl", size=10**9 - 4096)
    cluster.ranks[0].pass_time(cluster.now + 1, has_died)
    assert cluster.cut(after=30) != has_died


def test_a_first_save_waits_for_every_ranks_shard_but_not_for_ever():
    cluster = Cluster(2)
    cluster.write(0, "step-1/rank0.pt")
    assert cluster.obstacle() == cluster.obstacle(after=60) == "the node of rank 1 has written no shard"
    assert cluster.cut(after=100)


def test_a_first_save_is_contradicted_by_a_file_that_comes_late():
    cluster = Cluster(2)
    cluster.write(0, "a.bin")
    assert cluster.cut() and not cluster.judge.is_contradicted()
    cluster.open(1, "b.bin")
    cluster.obstacle(after=1)
    assert cluster.judge.is_contradicted()


@pytest.mark.parametrize("other", [(0, "best.pt"), (0, "config.json")])
def test_files_that_are_not_written_again_do_not_hold_up_the_next_save(other):
    cluster = Cluster(2)
    if other[1] == "config.json":
        cluster.saved(1, [other, (1, "config.json"), (0, "model.pt")])
    else:
        cluster.saved(3, [(0, "model.pt"), other])
    cluster.write(0, "model.pt")
    assert cluster.cut()


def test_a_file_that_the_script_stops_writing_costs_one_save():
    cluster = Cluster(1).saved(3, [(0, "model.pt"), (0, "ema.pt")])
    cuts = []
    for _ in range(4):
        cluster.write(0, "model.pt")
        cuts.append(cluster.cut(after=1000))
    assert cuts == [False, True, True, True]


def test_a_status_file_with_its_own_pace_neither_hides_a_slow_rank_nor_holds_up_a_save():
    cluster = Cluster(2).saved(2, [(0, "status"), (0, "status"), (0, "status"), (0, "rank0.pt"), (1, "rank1.pt")])
    cluster.write(0, "rank0.pt")
    for _ in range(5):
        cluster.write(0, "status")
        assert not cluster.cut(after=100)
    cluster.write(1, "rank1.pt")
    assert cluster.cut()


@pytest.mark.parametrize(
    ("how", "is_used"),
    [
        ({}, True),
        ({"by_death": True}, True),
        ({"by_death": True, "size": 950}, False),
        ({"by_death": True, "size": 1000 + 3}, True),
        ({"by_death": True, "size": 5000}, False),
        ({"by_death": True, "size": 5000, "is_whole": True}, True),
        ({"size": 400, "is_whole": True}, False),
        ({"is_whole": False}, False),
    ],
)
def test_the_last_file_of_a_job_that_fails_is_used_only_if_it_looks_whole(how, is_used):
    cluster = Cluster(1).saved(2, [(0, "model.pt")])
    cluster.write(0, "model.pt", **how)
    cluster.end()
    assert cluster.cut(after=1000) == is_used


def test_a_smaller_save_is_used_if_the_job_goes_on_or_succeeds():
    for goes_on in (True, False):
        cluster = Cluster(1).saved(2, [(0, "model.pt")])
        cluster.write(0, "model.pt", size=10, by_death=not goes_on)
        assert not cluster.cut()
        if not goes_on:
            cluster.end(succeeded=True)
        assert cluster.cut(after=10)


@pytest.mark.parametrize("was_killed", [False, True])
def test_a_save_on_term_is_used_unless_its_writer_was_killed(was_killed):
    cluster = Cluster(1).saved(2, [(0, "model.pt"), (0, "samples.txt")])
    cluster.ranks[0].terminated_at = cluster.now
    cluster.write(0, "model.pt", size=3000, by_death=True)
    assert not cluster.cut()
    cluster.end(was_killed=was_killed)
    assert cluster.cut() != was_killed


def test_a_shard_that_one_rank_saves_on_term_is_not_mixed_with_the_others_old_ones():
    cluster = Cluster(2).saved(2, [(0, "rank0.pt"), (1, "rank1.pt")])
    cluster.ranks[0].terminated_at = cluster.now
    cluster.write(0, "rank0.pt")
    cluster.end()
    assert not cluster.cut(after=1000)


def test_deleting_the_only_save_before_writing_the_next_is_no_save():
    cluster = Cluster(1).saved(1, [(0, "1.pt")])
    cluster.ranks[0].removed("ckpt/1.pt", cluster.now)
    assert not cluster.cut(after=100)
    cluster.write(0, "2.pt")
    assert cluster.cut()


@pytest.mark.parametrize(
    ("path", "series", "is_shard"),
    [
        ("checkpoint-500/rng_state_3.pth", "checkpoint-#/rng_state_3.pth", True),
        ("checkpoint-500/model-00001-of-00002.safetensors", "checkpoint-#/model-00001-of-00002.safetensors", False),
        ("version_0/checkpoints/epoch=1-step=20.ckpt", "version_#/checkpoints/epoch=#-step=#.ckpt", False),
        ("100/__2_0.distcp", "#/__2_0.distcp", True),
        ("iter_0001000/mp_rank_01/model.pt", "iter_#/mp_rank_01/model.pt", True),
        ("ckpt_7_rank2.pt", "ckpt_#_rank2.pt", True),
    ],
)
def test_names_of_real_frameworks(path, series, is_shard):
    assert names.series(["run1"], f"run1/{path}") == f"run1//{series}"
    assert names.is_shard(f"run1//{series}") == is_shard
