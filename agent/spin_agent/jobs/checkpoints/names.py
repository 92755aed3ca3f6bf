"""What a file's name says about its part in a save.

A *series* is one file of a save, over all saves: `out//step-#/rank1.pt`. A *family* is the series that make one save
together: all that lies in `step-#/`, or `rank#.pt`. The declared folder, before the `//`, says nothing.
"""

from __future__ import annotations

import re
from typing import Iterable

_NUMBER = re.compile(r"\d+")
_RANK = r"(?:rank|shard|node|worker|proc|part|rng_state|random_states)[-_.=]?\d+|__\d+_\d+\.distcp"
_RANK_OR_NUMBER = re.compile(rf"({_RANK}|\d+-of-\d+)|\d+", re.IGNORECASE)
_SHARD = re.compile(rf"(?:{_RANK})(?![\d-]*of-)", re.IGNORECASE)
_STEP_FOLDER = re.compile(r"^\d+$|(?:step|epoch|iter|iteration|ckpt|checkpoint|save|snapshot)s?\W?_?\d", re.IGNORECASE)
_LOG = re.compile(
    r"\.(?:log|out|err|jsonl|csv|tsv|wandb)$|tfevents|(?:^|[/_.-])logs?(?:[-_.]?\d*\.txt)?$", re.IGNORECASE
)
_LAST_FILES = (  # how torch.distributed.checkpoint and Hugging Face's Trainer begin a save, and how they end it
    (re.compile(r"(.*/)[^/]*\.distcp"), ".metadata"),
    (re.compile(r"(.*/checkpoint-#/)(?:config\.json|README\.md|training_args\.bin)"), "trainer_state.json"),
)


def series(roots: Iterable[str], path: str) -> str:
    """Replace the numbers that change from one save to the next."""
    root = next(root for root in roots if path == root or path.startswith(f"{root}/"))
    above, inner = ("", path) if path == root else (f"{root}//", path[len(root) + 1 :])
    folder, rest = _split_at_step(inner)
    return above + _RANK_OR_NUMBER.sub(lambda found: found[1] or "#", folder) + rest


def shown(name: str) -> str:
    return name.replace("//", "/")


def family(name: str) -> str:
    """`name` is a series."""
    root, _, inner = name.rpartition("//")
    return f"{root}//{_NUMBER.sub('#', _split_at_step(inner.replace('#', '0'))[0])}"


def is_shard(name: str) -> bool:
    """Whether it is named after a rank, so that the other ranks probably write one too."""
    return bool(_SHARD.search(name.rpartition("//")[2]))


def last_of_save(name: str) -> str | None:
    """The series that completes the save, if this one is of a framework that is known."""
    return next((found[1] + last for pattern, last in _LAST_FILES if (found := pattern.fullmatch(name))), None)


def is_occasional(name: str) -> bool:
    """`best.pt` comes with every save until the model stops improving."""
    return "best" in name.rpartition("//")[2].lower()


def is_log(path: str) -> bool:
    return bool(_LOG.search(path))


def _split_at_step(path: str) -> tuple[str, str]:
    """Split after the innermost folder that is named after a step. Without one, the second part is empty."""
    parts = path.split("/")
    for end in reversed(range(1, len(parts))):
        if _STEP_FOLDER.search(parts[end - 1]):
            return "/".join(parts[:end]) + "/", "/".join(parts[end:])
    return path, ""
