"""Finding the ranks that are paused at a breakpoint, and talking to their pdb."""

from __future__ import annotations

import codecs
import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from spin.config import Node, fold_names
from spin.errors import SpinError, UsageError
from spin.transport.context import Context
from spin.transport.stream import Stream
from spin_agent.shared.operations import breakpoints

_PROMPT = re.compile(r"(\(+(Pdb|com)\)+ |\.\.\.   )\Z")  # also of `debug`, `commands` and a block's later lines


@dataclass(frozen=True)
class Breakpoint:
    rank: int
    node: str
    pid: int
    file: str
    line: int
    function: str


class Debugger:
    """One rank's pdb. Closing it leaves the rank paused."""

    def __init__(self, paused_at: Breakpoint, stream: Stream) -> None:
        self.paused_at = paused_at
        self._stream = stream
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._is_greeted = False

    def __enter__(self) -> Debugger:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, command: str) -> str:
        """Run one pdb command, and return what it prints before the next prompt, or before the rank goes on."""
        if "\n" in command:
            raise UsageError("a pdb command is one line", "Run the lines one by one.")
        if not self._is_greeted:
            self._until_prompt()
            self._is_greeted = True
        self._stream.sendall(f"{command}\n".encode())
        return self._until_prompt()

    def output(self) -> Iterator[str]:
        """Yield what pdb prints, until the rank goes on or the input ends. Use this with `type`, and not with `run`."""
        return map(self._decode, iter(self._stream.recv, b""))

    def type(self, keys: bytes) -> None:
        """Send input. No bytes means its end, after which pdb answers what it has got and lets go."""
        with contextlib.suppress(SpinError):  # `output` reports a lost connection
            if keys:
                self._stream.sendall(keys)
            else:
                self._stream.shutdown()

    def close(self) -> None:
        with contextlib.suppress(SpinError):
            self._stream.close().result()

    def _until_prompt(self) -> str:
        text = ""
        for piece in self.output():
            text += piece
            if prompt := _PROMPT.search(text, max(len(text) - 32, 0)):
                return text[: prompt.start()]
        return text


def find(context: Context, job: str, nodes: Sequence[Node]) -> list[Breakpoint]:
    answers = context.connections.call_each(nodes, breakpoints.list_pauses(job=job))
    if not answers.values:
        answers.all()
    if answers.errors:
        context.reporter.warn(f"{fold_names(node.name for node in answers.errors)} did not answer")
    found = [
        Breakpoint(pause["rank"], node.name, pause["pid"], pause["file"], pause["line"], pause["function"])
        for node, answer in answers.values.items()
        for pause in answer["pauses"]
    ]
    return sorted(found, key=lambda one: one.rank)


def attach(context: Context, job: str, nodes: Sequence[Node], rank: int | None) -> Debugger:
    """With no rank, attach to the only one that is paused."""
    paused = find(context, job, nodes)
    if not paused:
        next_step = "Call breakpoint() in the script. The job's log says when a rank has reached it."
        raise SpinError(f"no rank of job {job} is paused", next_step)
    chosen = [one for one in paused if rank in (None, one.rank)]
    if len({one.rank for one in chosen}) != 1:
        cause = "several ranks are paused" if rank is None else f"rank {rank} is not paused"
        raise UsageError(cause, f"Choose one with --rank: {_describe(paused)}.")
    link = context.connections.link(next(node for node in nodes if node.name == chosen[0].node))
    opened = link.call(breakpoints.open_debugger(job=job, pid=chosen[0].pid))
    return Debugger(chosen[0], Stream(link, opened["stream"]))


def _describe(paused: Sequence[Breakpoint]) -> str:
    places = list(dict.fromkeys(f"{one.rank} at {one.file}:{one.line}" for one in paused))
    return ", ".join(places[:8]) + (f", or {len(places) - 8} more" if len(places) > 8 else "")
