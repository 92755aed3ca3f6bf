"""Merging the ranks' changes, and placing copies."""

import collections
import json
import random

from spin_agent.jobs.checkpoints import generation, inventory
from spin_agent.jobs.checkpoints.generation import Changes, File, Generation, for_new_attempt, merge, place

EMPTY = Generation((1, 0), "job", ["c"], None, {}, [])


def file(data, *holders):
    return File("f", 1, data, 0o644, 0, False, holders)


def wrote(**files):
    return Changes({f"c/{name}": file(data) for name, data in files.items()})


def contents(save, rank=None):
    return {path: found.data for path, found in save.view(rank).items()}


def test_separate_disks_merge_to_what_one_disk_would_hold():
    """Ranks write shards into numbered folders, or into one that rank 0 renames. Rank 0 deletes old ones."""
    for seed in range(200):
        chance = random.Random(seed)
        size, is_renamed = chance.randint(1, 4), chance.random() < 0.5
        shared, disks, save = {}, [{} for _ in range(size)], EMPTY
        baselines, moves = [{} for _ in disks], []
        for step in range(12):
            for rank, disk in enumerate(disks):
                path = f"c/{'tmp-' * is_renamed}{step}/{rank}"
                shared[path] = disk[path] = f"{step} {rank}"
            renames = [(f"c/tmp-{step}", f"c/{step}")] * is_renamed + [(f"c/{step - chance.randint(1, 3)}", None)]
            for old, new in renames:
                if any(path.startswith(f"{old}/") for path in disks[0]):
                    moves.append((old, new))
                for disk in (shared, disks[0]):
                    for path in [path for path in disk if path.startswith(f"{old}/")]:
                        data = disk.pop(path)
                        disk.update({new + path[len(old) :]: data} if new else {})
            if chance.random() < 0.4:
                continue  # this save is skipped
            changes = {
                rank: Changes(
                    {path: file(data) for path, data in disk.items() if before.get(path) != data},
                    sorted(before.keys() - disk.keys()),
                    [] if rank else moves,
                )
                for rank, (disk, before) in enumerate(zip(disks, baselines, strict=True))
            }
            save = generation.load(json.loads(json.dumps(merge(save, changes)._asdict())))
            assert contents(save) == shared, seed
            if chance.random() < 0.3:  # a restart
                save, disks = for_new_attempt(save, step), [dict(shared) for _ in disks]
            baselines, moves = [dict(disk) for disk in disks], []


def test_ranks_that_write_different_content_keep_their_own_over_attempts():
    save = merge(EMPTY, {0: wrote(own="a", same="s"), 1: wrote(same="s")})
    save = for_new_attempt(merge(save, {1: wrote(own="b")}), 2)
    assert save.conflicts() == ["c/own"]
    save = merge(save, {0: wrote(own="A", same="t")})
    assert [contents(save, rank) for rank in range(3)] == [{"c/own": own, "c/same": "t"} for own in "AbA"]


def test_a_file_and_a_folder_never_share_a_path():
    save = merge(EMPTY, {1: Changes({"c/x/shard": file("1")})})
    assert contents(merge(save, {0: wrote(x="2")})) == {"c/x": "2"}
    assert contents(merge(EMPTY, {0: wrote(x="2"), 1: Changes({"c/x/shard": file("1")})})) == {"c/x/shard": "1"}


def test_a_file_that_spin_copied_gives_way_to_one_that_a_job_wrote():
    changes = {0: wrote(model="new"), 1: wrote(model="old", only="here")}
    save = merge(EMPTY, inventory.without_stale_copies(changes, {0: [], 1: ["c/model", "c/only"]}))
    assert contents(save, 1) == {"c/model": "new", "c/only": "here"}


def test_of_two_files_that_a_job_finds_the_newer_counts_unless_they_were_saved_together():
    def found(*seconds):
        changes = {
            rank: Changes({"c/a": file(str(rank))._replace(mtime=at * 10**9)}) for rank, at in enumerate(seconds)
        }
        save = merge(EMPTY, inventory.without_stale_copies(changes, {0: [], 1: []}))
        return [contents(save, rank)["c/a"] for rank in range(2)]

    assert (found(5000, 1000), found(1000, 5000), found(5000, 5020)) == (["0", "0"], ["1", "1"], ["0", "1"])


def test_every_file_is_placed_on_two_disks_and_stays_there():
    for seed in range(200):
        chance = random.Random(seed)
        everyone = [f"n{number}" for number in range(chance.randint(1, 8))]
        disks = {
            one: chance.choice([one, one, "nfs"]) for one in chance.sample(everyone, chance.randint(1, len(everyone)))
        }
        save = merge(EMPTY, {rank: Changes({f"c/{one}": file(one, one)}) for rank, one in enumerate(everyone)})
        placed = place(save, disks)
        for found in placed.versions():
            assert len({disks[one] for one in found.holders}) == len(found.holders) == min(len({*disks.values()}), 2)
            assert found.data in found.holders or found.data not in disks
        assert place(placed, disks) == placed


def test_each_node_holds_one_other_nodes_shard():
    members = [f"n{number}" for number in range(500)]
    save = merge(EMPTY, {rank: Changes({f"c/{one}": file(one, one)}) for rank, one in enumerate(members)})
    held = collections.Counter(
        one for found in place(save, {one: one for one in members}).versions() for one in found.holders
    )
    assert set(held.values()) == {2}
