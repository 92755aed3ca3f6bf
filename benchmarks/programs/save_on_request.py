"""Rank 0 writes ckpt/model.pt, of as many megabytes as each line of the pipe `requests` says. The others idle."""

import os
import signal
import time

if os.environ["SPIN_NODE_RANK"] != "0":
    signal.pause()
os.makedirs("ckpt", exist_ok=True)
os.mkfifo("requests")
while True:
    with open("requests") as requests:
        megabytes = int(requests.read())
    block = os.urandom(1_000_000)
    with open("ckpt/model.pt", "wb") as file:
        for _ in range(megabytes):  # no two chunks are alike, and none compresses
            file.write(os.urandom(16) + block[16:])
    print("saved", time.time(), flush=True)
