"""A torchrun worker for the tests. Its argument says how the last rank behaves."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist


def save_slowly(*_):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # so that a second TERM would be fatal
    time.sleep(float(sys.argv[2]))
    Path(f"checkpoint.{rank}").touch()
    sys.exit()


def dawdle():
    time.sleep(600)


behaviour = sys.argv[1]
dist.init_process_group("gloo")
rank, is_last = dist.get_rank(), dist.get_rank() == dist.get_world_size() - 1
if behaviour == "save":
    signal.signal(signal.SIGTERM, save_slowly)
if behaviour == "die":
    signal.signal(signal.SIGTERM, signal.SIG_IGN if rank else signal.SIG_DFL)
dist.all_reduce(total := torch.tensor(rank + 1))
sys.stdout.write(f"up {total.item()}\n")

if behaviour == "raise" and is_last:
    try:
        raise ValueError("bad batch 17")
    except ValueError:
        sys.excepthook(*sys.exc_info())
        time.sleep(6)  # as an exit handler might
        # Hang up and linger, so that the others fail and exit first.
        os.execl(sys.executable, "python", "-c", "import os, time; os.closerange(3, 4096); time.sleep(600)")
if behaviour == "die" and is_last:
    os.kill(os.getpid(), signal.SIGKILL)
if behaviour in ("save", "die") or (behaviour == "hang" and is_last):
    dawdle()
dist.barrier()
dist.destroy_process_group()
