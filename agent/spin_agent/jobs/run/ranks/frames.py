"""What a stack says about a rank."""

from __future__ import annotations

import re
from typing import Sequence

from spin_agent.jobs.run import stacks
from spin_agent.jobs.run.stacks import Frame
from spin_agent.shared.ranks.evidence import Place

_NOT_THE_USERS = re.compile(
    rf"{stacks.LIBRARY.pattern}|.*/torch/(distributed|autograd|nn|utils)/|<frozen |<eval_with_key>"
)
_NEVER_WAITS = ("_", "get_", "is_", "destroy_", "isend", "irecv", "batch_isend")
# NCCL's init_process_group waits for nobody. A rank first waits in these, before the recorder has an entry.
_DDP_START = ("_verify_param_shape_across_processes", "_sync_params_and_buffers")
_WORK = re.compile(r"/torch/(nn/|_dynamo/|_inductor/|fx/|serialization|_tensor)|/(transformers|safetensors)/|importlib")
_LONG_TASK = re.compile(r"eval|validat|save|checkpoint|compile|download|upload|generate", re.IGNORECASE)
_DEEPEST = 6  # frames


def of_traceback(text: str) -> list[Frame]:
    """Where the exception was raised."""
    found = re.findall(r'^  File "(.*)", line (\d{1,9}), in (.*)', text, re.MULTILINE)
    return [(path, int(line), function) for path, line, function in reversed(found)]


def describe(stack: Sequence[Frame], folder: str) -> list[str]:
    """The innermost frame, and the user's own. This travels in heartbeats, so it is short."""
    shown = [*stack[:1], *filter(_is_the_users, stack[1:])]
    return [stacks.describe(frame, folder) for frame in shown[:_DEEPEST]]


def place(stack: Sequence[Frame], folder: str) -> Place | None:
    """The innermost line of the user's own code, or else the innermost outside torch.distributed."""
    own = list(filter(_is_the_users, stack))
    for path, line, function in own or [frame for frame in stack if "/torch/distributed/" not in frame[0]]:
        return Place(file=stacks.shorten(path, folder), line=line, function=function)
    return None


def call(stack: Sequence[Frame]) -> str | None:
    """The function of torch.distributed that the stack is blocked in, if it is one that waits for other ranks."""
    name = None
    for path, _, function in stack:
        if "/torch/distributed/" not in path:
            break
        if path.endswith("/distributed_c10d.py") and not function.startswith(_NEVER_WAITS):
            name = function
        elif function in _DDP_START:
            name = "DistributedDataParallel"
    return name


def is_in_backward(stack: Sequence[Frame]) -> bool:
    """DDP waits for its gradients there, with no frame of torch.distributed."""
    return any("/torch/autograd/" in path for path, _, _ in stack[:1])


def is_replaying(stack: Sequence[Frame]) -> bool:
    """The collectives in a CUDA graph run without being counted."""
    return any(path.endswith("/torch/cuda/graphs.py") and function == "replay" for path, _, function in stack[:1])


def shows_work(before: Sequence[Frame], after: Sequence[Frame]) -> bool:
    """Whether the rank moves through a model, a save or an import. A loop that polls for something does not."""
    return bool(before) and before != after and any(_WORK.search(path) for path, _, _ in (*before[:1], *after[:1]))


def is_in_long_task(stack: Sequence[Frame]) -> bool:
    return any(_LONG_TASK.search(function) for _, _, function in stack)


def _is_the_users(frame: Frame) -> bool:
    return not _NOT_THE_USERS.match(frame[0])
