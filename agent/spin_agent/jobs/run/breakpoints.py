"""This node's processes that are paused in worker/debugger.py."""

from __future__ import annotations

from typing import Callable, Mapping

from spin_agent.jobs.run.workers import Message, Worker, Workers
from spin_agent.shared.operations.breakpoints import Pause


class Breakpoints:
    def __init__(self, workers: Workers, say: Callable[[str], None]) -> None:
        self._workers, self._say = workers, say
        self._paused: dict[Worker, Pause] = {}
        self._env: Mapping[str, str] = {}
        workers.on("paused", self._pause)
        workers.on("resumed", self._resume)
        workers.on("gone", self._resume)

    def watch(self, env: Mapping[str, str]) -> None:
        self._env = env

    def paused(self) -> list[Pause]:
        return list(self._paused.copy().values())

    def _pause(self, worker: Worker, message: Message) -> None:
        fields, env = message.fields, self._env
        # A data loader or another helper goes by the rank that started it.
        owners = (one.rank for one in self._workers.ranks() if one.pid == fields["owner"] and one.source != "alone")
        rank, file = next(owners, worker.rank), fields["file"]
        project = f"{env['SPIN_WORKSPACE']}/"
        file = file[len(project) :] if file.startswith(project) else file
        self._paused[worker] = Pause(
            rank=rank,
            pid=worker.pid,
            file=file,
            line=fields["line"],
            function=fields["function"],
            socket=worker.private_path("pdb"),
        )
        if not fields["attached"]:
            command = f"spinctl attach {env.get('SPIN_SET', 'SET')} {env['SPIN_JOB_ID']} --rank {rank}"
            self._say(f"rank {rank} is paused at {file}:{fields['line']}; to debug it: {command}")

    def _resume(self, worker: Worker, _: Message) -> None:
        self._paused.pop(worker, None)
