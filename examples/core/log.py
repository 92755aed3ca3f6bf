"""Output. Rank 0 speaks for the job, and numbers go out as `key=value` lines that a program can read."""

import os
import sys

FORMATS = {"loss": ".6f", "val_loss": ".6f", "grad_norm": ".4f", "lr": ".3e"}
FORMATS |= {"ms": ".1f", "tokens_per_s": ".0f", "network_wait": ".2f"}


def say(message: str) -> None:
    """Print once for the whole job."""
    if os.environ.get("RANK", "0") == "0":
        note(message)


def note(message: str) -> None:
    """Print on this rank, whichever it is."""
    sys.stdout.write(f"{message}\n")  # a single write, so that ranks never share a line
    sys.stdout.flush()


def metrics(**values: float | str) -> None:
    say(" ".join(f"{key}={value:{FORMATS.get(key, '')}}" for key, value in values.items()))
