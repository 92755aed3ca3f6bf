"""A stand-in for a training script that expects a shared disk: one process on each node, in step with the others.

    saver.py STYLE STEPS [ATTEMPT:STEP:RANK:EVENT ...]

It resumes from the newest save under ckpt/, and exits with 3 if that is torn, incomplete or mixed.
"""

import glob
import os
import random
import shutil
import signal
import socket
import sys
import time

STYLE, STEPS, EVENTS = sys.argv[1], int(sys.argv[2]), sys.argv[3:]
RANK, SIZE, ATTEMPT = (int(os.environ[f"SPIN_{name}"]) for name in ("NODE_RANK", "NNODES", "ATTEMPT"))
LENGTH = int(os.environ.get("LENGTH", 100_000))


def connect():
    address = os.environ["SPIN_MASTER_ADDR"], int(os.environ["SPIN_MASTER_PORT"])
    if RANK == 0:
        with socket.create_server(address) as server:
            return [server.accept()[0] for _ in range(SIZE - 1)]
    while True:
        try:
            return [socket.create_connection(address)]
        except OSError:
            time.sleep(0.02)


def barrier():
    for phase in ("send", "receive") if RANK else ("receive", "send"):
        for peer in PEERS:
            if not (peer.send(b".") if phase == "send" else peer.recv(1)):
                sys.exit("Connection closed by peer")


def content(step, rank):
    return b"%4d" % step + random.Random(f"{step} {rank}").randbytes(LENGTH - 4)


def happens(step, event):
    return f"{ATTEMPT}:{step}:{RANK}:{event}" in EVENTS


def write(path, step):
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        if happens(step, "tear") or happens(step, "hang"):
            file.write(content(step, RANK)[: LENGTH // 2])
            file.flush()
            print("half written")
            time.sleep(1000 if happens(step, "hang") else 0)
            os._exit(1)
        file.write(content(step, RANK))


def save(step):
    if happens(step, "late"):  # the others have long finished when this rank dies, before it has opened its shard
        time.sleep(1)
        os._exit(1)
    if STYLE == "single" and RANK == 0:
        write("ckpt/model.pt", step)
    elif STYLE == "pair" and RANK == 0:
        write("ckpt/model.pt", step)
        if happens(step, "between"):
            os._exit(1)
        write("ckpt/optimizer.pt", step)
    elif STYLE == "overwritten":
        write(f"ckpt/shard{RANK}.pt", step)
    elif STYLE in ("folders", "renamed"):
        folder = f"ckpt/step-{step}"
        write(f"{'ckpt/tmp' if STYLE == 'renamed' else folder}/shard{RANK}.pt", step)
        barrier()
        if RANK == 0:
            if STYLE == "renamed":
                os.rename("ckpt/tmp", folder)
            shutil.rmtree(f"ckpt/step-{step - 2}", ignore_errors=True)
    barrier()


def load():
    folders = sorted(glob.glob("ckpt/step-*"), key=lambda folder: int(folder.partition("-")[2]))
    if not (folders or glob.glob("ckpt/*.pt")):
        return 0
    folder = folders[-1] if folders else "ckpt"
    names = {"single": ["model"], "pair": ["model", "optimizer"]}.get(STYLE)
    writers = (
        {f"ckpt/{name}.pt": 0 for name in names} if names else {f"{folder}/shard{one}.pt": one for one in range(SIZE)}
    )
    steps = set()
    for path, rank in writers.items():
        with open(path, "rb") as file:
            data = file.read()
        steps.add(step := int(data[:4] or -1))
        if data != content(step, rank) or len(steps) > 1:
            print(f"{path} is torn, or of another save")
            sys.exit(3)
    return step


def pause(step):
    """Go on when the test says so. A TERM meanwhile is answered with one more save."""

    def save_and_exit(*_):
        write("ckpt/model.pt", step + 1)
        os._exit(143)

    if happens(step, "save-on-term"):
        signal.signal(signal.SIGTERM, save_and_exit)
    print(f"paused after step {step}")
    while not os.path.exists(f"go-{step}"):
        time.sleep(0.02)


PEERS = connect()
first = load()
print(f"attempt {ATTEMPT}, rank {RANK}: starts after step {first}")
barrier()
for step in range(first + 1, STEPS + 1):
    time.sleep(float(os.environ.get("PACE", 0.05)))
    barrier()  # a training step
    save(step)
    if happens(step, "pause") or happens(step, "save-on-term"):
        pause(step)
    barrier()
    if happens(step, "crash"):
        os._exit(1)
