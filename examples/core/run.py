"""A training run that survives being stopped: when to resume, and when to save.

- It resumes with --resume, or when this is a later attempt of the job that wrote the checkpoint.
- Every node saves: at intervals, at the end, on TERM, and when it loses a peer.
- Saving needs no other rank and is atomic, so a dead peer can neither block it nor cost the last good checkpoint.
- Where ranks hold different state, they save together, as shards. A lost peer then means the last such save.
"""

import glob
import os
import signal
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

from core import checkpoint, log, shards, termination
from core.errors import UserError
from core.trainer import Trainer

RESCUE_SECONDS = 20
SHARDS_PATIENCE_SECONDS = 25  # no rank can save alone, so wait for the others almost until torchrun's KILL


class Run:
    def __init__(
        self, trainer: Trainer, args: Namespace, path: Path, vocabulary: str | list[str], *, numbered: bool = False
    ) -> None:
        """With `numbered`, checkpoints before the last are kept side by side, as `<path>_step<i>.pt`."""
        self.trainer, self.world, self.args = trainer, trainer.world, args
        self.path, self.vocabulary, self.numbered = path, vocabulary, numbered
        self.history: list[dict[str, float]] = []  # the script's to fill; it is saved and restored
        self._job = os.environ.get("SPIN_JOB_ID")
        self.began = self.world.broadcast(time.time())
        self._saved_step = 0
        self._shards = None
        if trainer.recipe.parallelism.ranks_differ:
            self._shards = shards.Writer(self.world, shards.folder_for(path), keep_all=numbered)
        self._late_vote: Callable[[], bool] = lambda: False

        restarted = self._job is not None and int(os.environ.get("SPIN_ATTEMPT", 0)) > 0
        if args.resume or restarted:
            self._resume(job=None if args.resume else self._job)

    @contextmanager
    def until(self, last_step: int) -> Iterator[Iterator[int]]:
        """Yield the steps that remain, counted from 1. The caller takes one optimiser step for each."""
        self.trainer.last_step = last_step

        def steps() -> Iterator[int]:
            for step in range(self.trainer.steps_done + 1, last_step + 1):
                yield step
                if step == last_step or step % self.args.checkpoint_every == 0:
                    self._save_together(self.path if step == last_step else self._progress_path())
                if self._any_rank(terminated.is_set()):  # all ranks stop at one step, whichever got the signal
                    self._save_and_stop()
            self._late_vote()
            if self._shards:
                self._shards.finish()

        patience = SHARDS_PATIENCE_SECONDS if self._shards else termination.PATIENCE_SECONDS
        with termination.deferred(self._rescue, patience) as terminated:
            try:
                yield steps()
            except RuntimeError:  # which is how torch reports a lost peer
                self._save_alone()
                raise
            finally:
                if self._shards:
                    self._shards.linger()

    def _any_rank(self, flag: bool) -> bool:
        """Between outer steps nothing else waits for the network, so there the answer is one step late."""
        if not self.trainer.recipe.parallelism.sync_every:
            return self.world.any(flag)
        if self._late_vote():
            return True
        self._late_vote = self.world.any_later(flag)
        return False

    def _resume(self, job: str | None) -> None:
        earlier = self.path.parent.glob(f"{glob.escape(self.path.stem)}_step*.pt") if self.numbered else ()
        path = checkpoint.share_newest(
            self.world, [self.path, *earlier, *shards.indexes(shards.folder_for(self.path))], job
        )
        if path is None:
            log.say(f"no node has a checkpoint to resume at {self.path}: starting from the beginning")
            return
        with self.world.together():
            saved = checkpoint.load(path)
            self._require_same_model(saved, path)
        if "files" in saved:
            path = path.parent
            shards.collect(self.world, path, saved["files"])
            saved |= shards.load(self.world, path, self.trainer.copies(), like=self.trainer.model.tokens.weight)
        self.trainer.load_state_dict(saved)
        self.history, self.began, self._saved_step = saved["history"], saved["began"], saved["step"]
        log.say(f"resumed from {path} at step {saved['step']}")

    def _require_same_model(self, saved: checkpoint.Checkpoint, path: Path) -> None:
        theirs = asdict(checkpoint.config_of(saved)) | {"optimizer": saved["options"].get("optimizer", "adamw")}
        ours = asdict(self.trainer.model.config) | {"optimizer": self.trainer.recipe.optimizer}
        differences = [
            f"{name} {theirs[name]} instead of {value}"
            for name, value in ours.items()
            if name != "dropout" and theirs[name] != value
        ]
        if saved["vocabulary"] != self.vocabulary:
            differences.append("another vocabulary")
        if differences:
            raise UserError(
                f"{path} holds a different model: {', '.join(differences)}",
                "Use the corpus and flags that it was trained with, or start over without --resume",
            )

    def _progress_path(self) -> Path:
        return self.path.with_stem(f"{self.path.stem}_step{self.trainer.steps_done}") if self.numbered else self.path

    def _save_together(self, path: Path) -> None:
        if self._shards:
            self._shards.start(self.trainer.state_dict(), self.trainer.copies(), self._description())
            self._saved_step = self.trainer.steps_done
        else:
            with self.world.together():
                self._save_file(path)

    def _save_and_stop(self) -> NoReturn:
        if self._shards:
            if self.trainer.steps_done > self._saved_step:
                self._save_together(self._progress_path())
            self._shards.finish()
        else:
            self._save_alone()
        raise termination.Terminated

    def _save_alone(self) -> None:
        if self._shards:
            self._shards.linger()
            return
        with self.trainer.update_lock:
            if self.trainer.steps_done > self._saved_step:
                self._save_file(self._progress_path())

    def _rescue(self) -> None:
        """Runs on the signal's thread, while the main one is stuck."""
        with nullcontext() if self._shards else self.trainer.update_lock:  # an outer step waits for peers, holding it
            signal.alarm(RESCUE_SECONDS)  # a GPU stuck in a collective may never hand over its tensors
            self._save_alone()

    def _save_file(self, path: Path) -> None:
        if not self.world.leads_node:
            return
        with self.trainer.update_lock:
            checkpoint.save(path, self.trainer.state_dict_on_cpu() | self._description())
            self._saved_step = self.trainer.steps_done
            log.note(f"saved {path} at step {self._saved_step}")

    def _description(self) -> checkpoint.Checkpoint:
        return {
            "step": self.trainer.steps_done,
            "config": asdict(self.trainer.model.config),
            "vocabulary": self.vocabulary,
            "options": {name: str(v) if isinstance(v, Path) else v for name, v in vars(self.args).items()},
            "history": list(self.history),
            "job": self._job,
            "began": self.began,
        }
