"""A stand-in for torchrun that starts in milliseconds: `python launcher.py N SCRIPT` starts N ranks on each node."""

import os
import subprocess
import sys

count, first = int(sys.argv[1]), int(os.environ["SPIN_NODE_RANK"]) * int(sys.argv[1])
size = str(count * int(os.environ["SPIN_NNODES"]))
os.write(1, b"launching\n")
workers = [
    subprocess.Popen(
        [sys.executable, *sys.argv[2:]],
        env={**os.environ, "RANK": str(first + local), "LOCAL_RANK": str(local), "WORLD_SIZE": size},
    )
    for local in range(count)
]
if any([worker.wait() for worker in workers]):  # noqa: C419  (it waits for all)
    sys.exit("a worker failed")
