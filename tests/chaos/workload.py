"""The job that faults are thrown at. It counts aloud, and keeps its own ledger of what it has printed.

Files in the folder that it is given tell it to raise or to finish.
"""

import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

folder, node = Path(sys.argv[1]), os.environ["SPIN_NODE_NAME"]


def plain_step():
    return (folder / "finish").exists()


def ddp_stepper():
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))

    def step():
        model(torch.ones(8)).sum().backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.01 * weight.grad
        dist.all_reduce(finishing := torch.tensor(int(plain_step())))
        if finishing:
            dist.destroy_process_group()
        return finishing

    return step


step = ddp_stepper() if "RANK" in os.environ else plain_step
subprocess.run(["setsid", "--fork", "sleep", "600"], check=True)  # an orphan, unless Spin finds it
with (folder / node).open("w", buffering=1) as ledger:
    for number in itertools.count():
        os.write(1, f"line {number}\n".encode())
        ledger.write(f"{time.monotonic()}\n")
        if (folder / f"raise.{node}").exists():
            raise ValueError("injected")
        if step():
            break
        time.sleep(0.05)
