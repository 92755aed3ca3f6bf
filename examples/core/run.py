"""A training run that survives being stopped: when to resume, and when to save.

- It resumes with --resume, or when this is a later attempt of the job that wrote the checkpoint.
- It saves at intervals, at the end, on TERM, and, unless its checkpoints are sharded, when it loses a peer.
"""

import glob
import os
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from core import checkpoint, log, shards, termination
from core.errors import UserError
from core.savers import FileSaver, ShardSaver
from core.trainer import Trainer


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
        saver = ShardSaver if trainer.recipe.parallelism.ranks_differ else FileSaver
        self._saver = saver(trainer, path, self._describe, numbered=numbered)
        self._late_vote: Callable[[], bool] = lambda: False

        restarted = self._job is not None and int(os.environ.get("SPIN_ATTEMPT", 0)) > 0
        if args.resume or restarted:
            self._resume(job=None if args.resume else self._job)

    @contextmanager
    def until(self, last_step: int) -> Iterator[Iterator[int]]:
        """Yield the steps that remain, counted from 1. The caller takes one optimiser step for each."""
        self.trainer.last_step, saver = last_step, self._saver

        def steps() -> Iterator[int]:
            for step in range(self.trainer.steps_done + 1, last_step + 1):
                yield step
                if step == last_step or step % self.args.checkpoint_every == 0:
                    saver.save(final=step == last_step)
                if self._any_rank(terminated.is_set() or saver.has_failed()):  # so all ranks stop at one step
                    saver.save_and_stop()  # which raises, if a save has failed
                    raise termination.Terminated
            self._late_vote()
            saver.finish()

        with termination.deferred(saver.rescue, saver.patience) as terminated:
            try:
                yield steps()
            except RuntimeError:  # which is how torch reports a lost peer
                saver.save_alone()
                raise
            finally:
                saver.linger()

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
        sharded = shards.indexes(shards.folder_for(self.path))
        path = checkpoint.share_newest(self.world, [self.path, *earlier, *sharded], job)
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
        self.history, self.began, self._saver.saved_step = saved["history"], saved["began"], saved["step"]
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

    def _describe(self) -> checkpoint.Checkpoint:
        return {
            "step": self.trainer.steps_done,
            "config": asdict(self.trainer.model.config),
            "vocabulary": self.vocabulary,
            "options": {name: str(v) if isinstance(v, Path) else v for name, v in vars(self.args).items()},
            "history": list(self.history),
            "job": self._job,
            "began": self.began,
        }
