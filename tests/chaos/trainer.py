"""A stand-in for a training script that was written for a shared disk. It needs no torch.

The ranks step together. Each save is a folder with a shard from every rank and an index from rank 0, which then
overwrites `latest` and deletes old saves. What a rank finds, saves and does goes into a ledger outside the project.
"""

import itertools
import os
import random
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

folder, save_every = Path(sys.argv[1]), int(sys.argv[2])
node, attempt = os.environ["SPIN_NODE_NAME"], int(os.environ["SPIN_ATTEMPT"])
rank, size = int(os.environ["SPIN_NODE_RANK"]), int(os.environ["SPIN_NNODES"])
saves = Path("ckpt")
STEP_SECONDS, SHARD_BYTES = 0.1, 200_000


def note(event, value=0):
    with (folder / f"{attempt}.{node}.ledger").open("a") as ledger:
        ledger.write(f"{time.time()} {event} {value}\n")


def show_signs_of_life():
    while True:
        note("alive")
        time.sleep(0.25)


def connect():
    address = os.environ["SPIN_MASTER_ADDR"], int(os.environ["SPIN_MASTER_PORT"])
    if rank == 0:
        listener = socket.create_server(address)
        return [listener.accept()[0] for _ in range(size - 1)]
    while True:
        try:
            return [socket.create_connection(address)]
        except OSError:
            time.sleep(0.2)


def receive(peer):
    if not (data := peer.recv(1)):
        raise ConnectionError("Connection closed by peer")
    return data


def barrier():
    """Return whether the job is to finish."""
    if rank > 0:
        peers[0].sendall(b".")
        return receive(peers[0]) == b"!"
    word = b"!" if (folder / "finish").exists() else b"."
    for peer in peers:
        receive(peer)
    for peer in peers:
        peer.sendall(word)
    return word == b"!"


def shard(label, owner):
    return random.Random(f"{label} {owner}").randbytes(SHARD_BYTES)


def save(step):
    label, here = f"{step} {attempt}", saves / f"step-{step}"
    here.mkdir(parents=True, exist_ok=True)
    with (here / f"shard-{rank}").open("wb", buffering=0) as file:
        data = shard(label, rank)
        file.write(data[:1000])
        time.sleep(0.2 * (rank + 1))  # so that faults often strike in the middle of a save
        file.write(data[1000:])
    barrier()
    if rank == 0:
        (here / "index").write_text(label)
        note("saved", step)
        (saves / "latest").write_text(label)
        for old in sorted(saves.glob("step-*"), key=step_of)[:-2]:
            shutil.rmtree(old)


def step_of(path):
    return int(path.name.removeprefix("step-"))


def load():
    """The step to go on from. Anything but one whole save, or none, is noted as torn."""
    newest = max(saves.glob("step-*"), key=step_of, default=None)
    if newest is None and not (saves / "latest").exists():
        return 0
    try:
        label = (saves / "latest").read_text()
        wanted = {"index": label.encode()} | {f"shard-{owner}": shard(label, owner) for owner in range(size)}
        found = {path.name: path.read_bytes() for path in newest.iterdir()}
        if wrong := [name for name in wanted if found.get(name) != wanted[name]]:
            note("torn", f"`latest` says {label!r}, which {wrong} of {newest} do not match")
    except (OSError, AttributeError) as error:
        note("torn", repr(error))
    return step_of(newest) if newest else 0


threading.Thread(target=show_signs_of_life, daemon=True).start()
subprocess.run(["setsid", "--fork", "sleep", "3600"], check=True)  # an orphan, unless Spin finds it
start = load()
note("resumed", start)
if "_spin_worker.warm.worker" in sys.modules:
    note("warm")
peers = connect()
for step in itertools.count(start + 1):
    time.sleep(STEP_SECONDS)
    if (order := folder / f"raise.{node}").exists():
        order.unlink()
        raise ValueError(f"injected in attempt {attempt}")
    if barrier():
        break
    if step % save_every == 0:
        save(step)
