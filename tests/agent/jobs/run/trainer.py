"""A trainer that saves on TERM, and needs its helpers and its output to do so: `trainer.py [WAY]`.

It writes `up-RANK` when it is ready, and `saved-RANK`, with the number of TERMs that it got, when it has saved.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

SERVICE = (
    "import signal, sys; signal.signal(15, lambda *_: sys.exit()); [print(x, end='', flush=True) for x in sys.stdin]"
)
WAY = sys.argv[1] if sys.argv[1:] else "plain"
terms = []


def train(rank):
    signal.signal(signal.SIGTERM, lambda *_: terms.append(1))
    step = make_step()
    while not terms:
        step()
        Path(f"up-{rank}").touch()
    if "MASTER_PORT" in os.environ and WAY.startswith("loader"):
        from torch.distributed import TCPStore

        TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"])).set(f"saving-{rank}", "yes")  # torchrun serves it
    for _ in range(3 if rank else 25):  # rank 0 is the slow one
        step()
        print("saving", flush=True)
    Path(f"saved-{rank}").write_text(str(len(terms)))
    print("last words", flush=True)
    sys.exit(143)


def make_step():
    if WAY.startswith("loader"):
        from torch.utils.data import DataLoader

        batches = iter(DataLoader(range(10**6), num_workers=1, multiprocessing_context=WAY.partition("-")[2]))
        return lambda: (next(batches), time.sleep(0.02))
    if WAY == "service":
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        service = subprocess.Popen([sys.executable, "-c", SERVICE], start_new_session=True, **pipes)
        return lambda: (service.stdin.write(b"x\n"), service.stdout.readline()[0], time.sleep(0.01))
    if WAY == "pool":  # its worker inherits the handler
        pool = multiprocessing.get_context("fork").Pool(1, signal.signal, (signal.SIGTERM, lambda *_: os._exit(1)))
        return lambda: pool.apply(time.sleep, (0.01,))
    return lambda: time.sleep(0.01)


if __name__ == "__main__":
    if WAY.startswith("mp.spawn"):
        import torch.multiprocessing

        if WAY.endswith("handler"):
            signal.signal(signal.SIGTERM, lambda *_: None)
        torch.multiprocessing.start_processes(train, nprocs=2, start_method=WAY.split("-")[1])
    else:
        train(int(os.environ.get("RANK", "0")))
