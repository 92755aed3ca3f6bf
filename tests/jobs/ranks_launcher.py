"""Starts two ranks of a script as torchrun does, but in a moment. It exits as soon as one fails."""

import os
import subprocess
import sys

node, nodes = int(os.environ["SPIN_NODE_RANK"]), int(os.environ["SPIN_NNODES"])
places = [{"RANK": str(2 * node + local), "LOCAL_RANK": str(local), "WORLD_SIZE": str(2 * nodes)} for local in range(2)]
ranks = [subprocess.Popen([sys.executable, *sys.argv[1:]], env={**os.environ, **place}) for place in places]
for _ in ranks:
    if os.wait()[1]:
        sys.exit(1)
