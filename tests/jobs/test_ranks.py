"""`spinctl ranks` from end to end. tests/plants has the longer cases."""

import sys

from tests.cluster import wait_until
from tests.jobs.support import start

MISMATCH = """\
import os, torch, torch.distributed as dist
rank = 0 if os.fork() else 1 if os.fork() else 2  # as torch.multiprocessing does it, with one import for all
dist.init_process_group("gloo", rank=rank, world_size=3)
for _ in range(5):
    dist.all_reduce(torch.ones(100))
if rank == 1:
    dist.barrier()
dist.all_reduce(torch.ones(100))
"""


def test_a_mismatch_is_found_and_kept_with_the_job(local_world):
    local_world.write({"train.py": MISMATCH})
    job = local_world.detach("--push", "--grace", "0", "--", sys.executable, "train.py")
    try:
        finding = wait_until(lambda: local_world.json("ranks", job)["finding"], "a finding", 120)
    finally:
        local_world.spin("stop", job)
    message = "rank 1 called barrier at train.py:7 where the others call all_reduce"
    assert finding == {"kind": "mismatch", "ranks": [1], "message": message}
    assert local_world.spin("ranks", job).stdout.splitlines()[-1] == f"mismatch: {message}"


def test_a_job_without_torch_shows_its_stacks_and_no_finding(local_world):
    local_world.write({"idle.py": "import time\nprint('up'); time.sleep(600)\n"})
    job = start(local_world, "--push", "--hang-timeout", "0.1", "--", sys.executable, "idle.py")
    try:
        _, row, _, note, last = local_world.spin("ranks").stdout.splitlines()
    finally:
        local_world.spin("stop", job)
    assert row.startswith("0-1 ") and row.endswith("idle.py:2")
    assert (note, last) == (
        "no rank has a torch.distributed process group, so there are only stacks to show",
        "no finding",
    )


def test_a_job_without_ranks_says_why_it_shows_none(local_world):
    job = start(local_world, "--", "sh", "-c", "echo up; sleep 600")
    assert local_world.json("ranks")["notes"] == ["no rank has started, or its Python runs without Spin's hook"]
    local_world.spin("stop", job)
    assert local_world.json("ranks")["notes"][0].startswith("the job is not running")
