import os
import signal
import subprocess

import pytest

from spin_agent.jobs.checkpoints.writers import Writers
from tests.cluster import wait_until

WORKER = 'SPIN_FORKED="$1 $PPID $$" exec sh -c "echo $$; exec sleep 600 >&- 3>$2"'


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_warm_worker_counts_if_its_stand_in_is_the_jobs(tmp_path, is_ours):
    writers, shard = Writers(), tmp_path / "shard"
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stand_in:
        reaper = 'exec -a spin-reaper sh -c \'sh -c "$0" sh "$@" & exec >&- 2>&-; wait\' "$@"'
        argv = ["setsid", "--fork", "bash", "-c", reaper, "bash", WORKER, str(stand_in.pid if is_ours else 1), shard]
        worker = int(subprocess.run(argv, stdout=subprocess.PIPE, check=True).stdout)
        try:
            wait_until(shard.exists, "the worker to open its shard")
            assert (str(shard) in writers.open_files()) == is_ours
            assert not writers.has_lost_one(is_writing=True)
        finally:
            os.kill(worker, signal.SIGKILL)
        if is_ours:
            wait_until(lambda: writers.has_lost_one(is_writing=True), "its death to be seen")
