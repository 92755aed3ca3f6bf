"""What one rank may be made to do. A finding must name the line that is marked with the plant's name."""

import ctypes
import os
import tempfile
import threading
import time

import torch
import torch.distributed as dist


def fail():
    raise ValueError("a bad batch")  # exception


def abort():
    os.abort()  # abort


def segfault():
    ctypes.string_at(0)  # segfault


def sleep():
    time.sleep(3600)  # sleep


def deadlock():
    threading.Event().wait()  # deadlock


def chatter():
    while not (print("retrying", flush=True) or time.sleep(0.1)):  # chatter
        pass


def hold_gil():
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)  # gil


def barrier():
    dist.barrier()  # barrier


def broadcast():
    dist.broadcast(torch.ones(4), src=0)  # broadcast


def slow(seconds):
    time.sleep(seconds)  # slow


def measure(model, seconds):
    """Evaluation, under a name that does not give it away."""
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        model(torch.randn(256, 32))


def store(model, seconds):
    """Saving to a slow disk."""
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        with tempfile.TemporaryFile() as file:
            torch.save({**model.state_dict(), "moments": torch.zeros(100_000)}, file)
        time.sleep(0.1)


FAULTS = {
    "exception": fail,
    "abort": abort,
    "segfault": segfault,
    "sleep": sleep,
    "deadlock": deadlock,
    "chatter": chatter,
    "gil": hold_gil,
    "barrier": barrier,
    "broadcast": broadcast,
}
ASIDES = {"evaluation": measure, "saving": store}
