"""The two ways to save a run: one file that any node can write alone, or shards that all ranks write together."""

import secrets
import shutil
import signal
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

import torch.distributed as dist

from core import checkpoint, log, shards
from core.checkpoint import Checkpoint
from core.errors import UserError
from core.trainer import Trainer

RESCUE_SECONDS = 20


class FileSaver:
    """Every node writes all, atomically. So a dead peer can neither block a save nor cost the last good one."""

    patience = 5  # seconds from TERM to `rescue`, well inside the 30 that torchrun allows before KILL

    def __init__(self, trainer: Trainer, path: Path, describe: Callable[[], Checkpoint], *, numbered: bool) -> None:
        self._trainer, self._path, self._describe, self._numbered = trainer, path, describe, numbered
        self.saved_step = 0

    def save(self, *, final: bool) -> None:
        """A collective."""
        with self._trainer.world.together():
            self._write(final=final)

    def save_and_stop(self) -> None:
        """All ranks have agreed to stop at this step."""
        self.save_alone()

    def save_alone(self) -> None:
        """A peer is gone."""
        with self._trainer.update_lock:
            if self._trainer.steps_done > self.saved_step:
                self._write(final=False)

    def rescue(self) -> None:
        """Runs on the signal's thread, while the main one is stuck."""
        with self._trainer.update_lock:
            signal.alarm(RESCUE_SECONDS)  # a GPU stuck in a collective may never hand over its tensors
            self.save_alone()

    def has_failed(self) -> bool:
        return False  # `save` raises

    def finish(self) -> None:
        """Nothing goes on in the background."""

    linger = finish

    def _write(self, *, final: bool) -> None:
        if not self._trainer.world.leads_node:
            return
        with self._trainer.update_lock:
            path, step = self._path, self._trainer.steps_done
            if self._numbered and not final:
                path = path.with_stem(f"{path.stem}_step{step}")
            checkpoint.save(path, self._trainer.state_dict_on_cpu() | self._describe())
            self.saved_step = step
            log.note(f"saved {path} at step {step}")


class ShardSaver:
    """Each rank writes its part, in the background. A save is removed only when the next one is whole."""

    patience = 25  # no rank can save alone, so wait for the others almost until KILL

    def __init__(self, trainer: Trainer, path: Path, describe: Callable[[], Checkpoint], *, numbered: bool) -> None:
        self._trainer, self._world, self._describe, self._keep_all = trainer, trainer.world, describe, numbered
        self._folder, self._suffix = self._world.broadcast((shards.folder_for(path), secrets.token_hex(4)))
        # A group of its own, or the background's collectives would mix with those of training.
        self._group = dist.new_group(backend="gloo") if dist.is_initialized() else None
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] = self._thread.submit(lambda: None)
        self.saved_step = 0

    def save(self, *, final: bool) -> None:
        """A collective. It returns as soon as the state has been copied to the CPU's memory."""
        self.finish()
        self.saved_step = self._trainer.steps_done
        save = self._folder / f"step{self.saved_step}-{self._suffix}"
        written = shards.write(save, self._trainer.state_dict(), self._trainer.copies(), self._group)
        self._pending = self._thread.submit(self._commit, save, written, self._describe())

    def save_and_stop(self) -> None:
        if self._trainer.steps_done > self.saved_step:
            self.save(final=False)
        self.finish()

    def linger(self) -> None:
        """Let a save in progress end, when the run is ending for another reason."""
        wait([self._pending], RESCUE_SECONDS)

    save_alone = rescue = linger  # no more can be done without the others

    def has_failed(self) -> bool:
        return self._pending.done() and self._pending.exception() is not None

    def finish(self) -> None:
        """Wait for the save in progress, and raise its failure on every rank. A collective."""
        with self._world.together():
            self._pending.result()

    def _commit(self, save: Path, written: Callable[[], list[str]], index: Checkpoint) -> None:
        try:
            files = written()
        except UserError:
            shutil.rmtree(save, ignore_errors=True)
            raise
        if self._world.leads_node:
            checkpoint.save(save / shards.INDEX, index | {"files": files})
            log.note(f"saved {save} at step {index['step']}")
            for older in set() if self._keep_all else set(self._folder.glob("step*")) - {save}:
                shutil.rmtree(older, ignore_errors=True)  # a node on the same disk may be at it too
