"""Weights & Biases, for those who give its key."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from core import log
from core.errors import UserError
from core.run import Run

Track = Callable[[dict[str, float]], None]


@contextmanager
def tracker(run: Run, project: str, name: str) -> Iterator[Track]:
    """Yield a function that sends numbers, `step` among them, to W&B from rank 0. Without a key it does nothing."""
    remote = None
    with run.world.together():
        if run.world.rank == 0 and os.environ.get("WANDB_API_KEY"):
            try:
                import wandb
            except ImportError:
                log.say("WANDB_API_KEY is set, but wandb is not installed: logging here only")
            else:
                run_id = f"{name}-{run.began:.0f}"  # the same after a resume, so that the curves continue
                try:
                    remote = wandb.init(project=project, name=name, id=run_id, resume="allow", config=vars(run.args))
                except wandb.Error as error:
                    raise UserError(f"cannot start W&B ({error})", "Check WANDB_API_KEY, or unset it") from error
    if remote is None:
        yield lambda _: None
        return
    with remote:
        remote.define_metric("*", step_metric="step")
        yield remote.log
