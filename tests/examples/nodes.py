"""Running an example on "nodes": separate folders on this machine, whose processes meet on loopback.

With `torchrun=N`, each node is a real torchrun with N workers. Otherwise each is one rank, given the variables that
torchrun would give it and forked from a server that has already imported torch, which saves ten seconds a job.
With `per_node=N`, each N of those ranks in a row make one node, and should be given one folder.
"""

import multiprocessing.connection
import os
import re
import runpy
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests import first_gpu

EXAMPLES = Path(__file__).parents[2] / "examples"
FORKS = multiprocessing.get_context("forkserver")
PATIENCE_SECONDS = 280

on_every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def case(*values, slow=True, gpu=False):
    """Parameters that begin with `device`. A case for the GPU must have one rank on each node."""
    on_cpu = pytest.param("cpu", *values, marks=[pytest.mark.slow] * slow)
    return [on_cpu, pytest.param("cuda", *values, marks=pytest.mark.gpu)] if gpu else [on_cpu]


class Job:
    def __init__(self, folders, command, *, env=None, torchrun=0, per_node=1):
        port, count = free_port(), len(folders)
        self.folders = folders
        self._logs = [folder.with_name(f"{folder.name}.{port}.log") for folder in folders]
        self._processes = []
        for rank, (folder, log) in enumerate(zip(folders, self._logs, strict=True)):
            folder.mkdir(parents=True, exist_ok=True)
            log.touch()
            script, *args = command.replace("$NODE_RANK", str(rank)).split()
            argv, variables = [str(EXAMPLES / script), *args], {first_gpu.HOST_ID: folder.name}
            if torchrun:
                flags = f"--nnodes={count} --node_rank={rank} --nproc_per_node={torchrun} --master_port={port}"
                argv = ["-m", "torch.distributed.run", "--master_addr=127.0.0.1", *flags.split(), *argv]
            elif count > 1:
                variables |= {"RANK": rank, "WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
                variables |= {"LOCAL_RANK": rank % per_node}
            environment = {name: str(value) for name, value in (os.environ | variables | (env or {})).items()}
            self._processes.append(FORKS.Process(target=_be_node, args=(folder, log, argv, environment)))
            self._processes[-1].start()

    def output(self, node=0):
        return self._logs[node].read_text()

    def values(self, key="loss"):
        """What rank 0 logged for `key`, by step."""
        found = re.findall(rf"^step=(\d+)\b.* {key}=(\S+).*\n", self.output(), re.MULTILINE)
        return {int(step): float(value) for step, value in found}

    def wait_for_step(self, step):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while max(self.values(), default=0) < step:
            assert self._processes[0].is_alive() and time.monotonic() < deadline, self.output()
            time.sleep(0.01)
        return self

    def signal(self, node, number):
        os.kill(self._processes[node].pid, number)

    def exit_code(self, node):
        self._processes[node].join(PATIENCE_SECONDS)
        return self._processes[node].exitcode

    def exit_codes(self):
        return [self.exit_code(node) for node in range(len(self.folders))]

    def succeeds(self):
        running = {process.sentinel: node for node, process in enumerate(self._processes)}
        while running:  # in the order they end, since torchrun waits minutes for a peer that has failed
            ended = multiprocessing.connection.wait(running, PATIENCE_SECONDS)
            assert ended, self.output()
            node = running.pop(ended[0])
            assert self.exit_code(node) == 0, self.output(node)
        return self

    def fails(self, message):
        """Every node ends by itself, with `message` and no traceback."""
        for node, code in enumerate(self.exit_codes()):
            assert code == 1 and re.search(rf"^error.*{message}", self.output(node), re.MULTILINE), self.output(node)
            assert "Traceback" not in self.output(node)

    def kill(self):
        for process in self._processes:
            if process.is_alive():
                with suppress(psutil.NoSuchProcess):
                    workers = psutil.Process(process.pid).children(recursive=True)  # they lead sessions of their own
                    process.kill()
                    for worker in workers:
                        with suppress(psutil.NoSuchProcess):
                            worker.kill()
            process.join()
        return self

    def close(self):
        self.kill()
        for process in self._processes:
            process.close()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _be_node(folder, log, argv, environment):
    import torch

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if argv[0] == "-m":
        os.execv(sys.executable, [sys.executable, *argv])
    torch.set_num_threads(1)
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")
