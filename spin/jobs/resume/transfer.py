"""Moving the chosen files from the nodes that hold them to the new ranks, over the nodes' own network if it can be."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent import futures
from typing import NamedTuple

from spin.config import Node
from spin.core.parallel import each
from spin.errors import SpinError, name_some
from spin.jobs.resume.choice import Choice
from spin.sync.distribution import new_token
from spin.transport.context import Context
from spin_agent.shared import chunks, manifest
from spin_agent.shared.jobs import Contact
from spin_agent.shared.manifest import Manifest
from spin_agent.shared.operations import resume, sync

Advance = Callable[[int], None]
Targets = Mapping[str | None, Sequence[str]]  # the paths for the workspace (None), and for an isolated folder
_PROGRESS_INTERVAL = 0.5


class _Version(NamedTuple):
    """What one rank is to have."""

    files: Manifest
    times: dict[str, int]


class Transfer:
    def __init__(self, context: Context, origin: resume.Origin, surveys: Mapping[str, resume.Survey]) -> None:
        self._context, self._connections, self._origin, self._surveys = context, context.connections, origin, surveys
        self._nodes = {node.name: node for node in context.members}
        self._token = new_token()
        self._sources: list[Node] = []
        self._contacts: Mapping[Node, Contact] = {}

    def run(self, choices: Sequence[Choice], ranks: Sequence[Node], targets: Targets) -> Manifest:
        """Rank i gets choice i, or the first if there is no such. Returns the first rank's files."""
        try:
            offered = self._offer(choices)
            versions = [self._version(choice, rank, offered) for rank, choice in enumerate(choices)]
            wanted = {node: versions[rank if rank < len(versions) else 0] for rank, node in enumerate(ranks)}
            self._contacts = self._connections.listen(list(dict.fromkeys([*self._sources, *ranks]))).values
            total = sum(size_of(version.files) for version in wanted.values())
            with self._context.reporter.progress("resuming", total) as advance:
                each(ranks, lambda node: self._fill(node, wanted[node], targets, advance)).all()
        finally:
            end(self._context, {*self._sources, *ranks})
        return versions[0].files

    def _offer(self, choices: Sequence[Choice]) -> dict[str, Manifest]:
        asked: dict[str, set[str]] = {name: set() for name in choices[0].holders if choices[0].stored_on}
        for choice in choices:
            for path, name in choice.files.items():
                asked.setdefault(name, set()).add(path)
        self._sources = [self._nodes[name] for name in sorted(asked)]

        def offer(name: str) -> Manifest:
            request = resume.offer_checkpoints(origin=self._origin, files=sorted(asked[name]), token=self._token)
            reply = self._connections.call(self._nodes[name], request)
            for path, why in reply["skipped"].items():
                raise SpinError(
                    f"{path} cannot be brought to this job: {why}", "Try again when it is whole.", nodes=[name]
                )
            return manifest.decompress(reply["payload"])

        return each(asked, offer).all()

    def _version(self, choice: Choice, rank: int, offered: Mapping[str, Manifest]) -> _Version:
        files: Manifest = {}
        times: dict[str, int] = {}
        if choice.stored_on:
            request = resume.stored_files(origin=self._origin, rank=rank)
            stored = self._connections.call(self._nodes[choice.stored_on], request)
            files, times = manifest.decompress(stored["payload"]), stored["times"]
        for path, name in choice.files.items():
            files[path], times[path] = offered[name][path], self._surveys[name]["files"][path]
        return _Version(_within(files, self._origin["paths"]), times)

    def _fill(self, node: Node, wanted: _Version, targets: Targets, advance: Advance) -> None:
        link = self._connections.link(node)
        try:
            for folder, paths in targets.items():
                files = _within(wanted.files, paths)
                begin = resume.begin_resume(
                    origin=self._origin, paths=paths, folder=folder, payload=manifest.compress(files)
                )
                lacking = link.call(begin)["missing_bytes"]
                advance(size_of(files) - lacking)
                if lacking and self._fetch(node, lacking, advance):
                    self._relay(node, files, advance)
                if (applied := link.call(resume.finish_resume(times=wanted.times)))["moved"]:
                    moved = name_some(applied["moved"])
                    self._context.reporter.warn(f"{node.name}: moved {moved} aside, to {applied['aside']}")
        except SpinError:
            link.close()  # this releases its lock, for which a node that shares its disk may be waiting
            raise

    def _fetch(self, node: Node, lacking: int, advance: Advance) -> int:
        """Return the bytes that the node could not get from its peers."""
        link = self._connections.link(node)
        sources = [self._contacts[source] for source in self._sources if source != node and source in self._contacts]
        fetched = link.send(resume.fetch_resume(pem=self._connections.pem, sources=sources, token=self._token))
        while True:
            done = futures.wait([fetched], _PROGRESS_INTERVAL).done
            before, lacking = (
                lacking,
                (fetched.result() if done else link.call(resume.resume_progress()))["missing_bytes"],
            )
            advance(before - lacking)
            if done:
                return lacking

    def _relay(self, node: Node, files: Manifest, advance: Advance) -> None:
        """Carry what is missing through this machine."""
        link, call = self._connections.link(node), self._connections.call
        sizes = dict(link.call(resume.missing_resume())["chunks"])
        for number, batch in enumerate(chunks.batches(sizes.items())):
            advance(sum(sizes[name] for name in batch))
            for source in self._sources:
                if batch:
                    reply = call(source, sync.chunks(token=self._token, digests=batch, deflate=True))
                    link.call(resume.put_resume(payload=reply["payload"]))
                    batch = reply["absent"]
            if batch:
                path = chunks.ChunkIndex("", files).path_of(batch[0])[1:]
                raise SpinError(
                    f"no node that answers has all of {path}, which is part of the last save",
                    "Bring the earlier job's other nodes back. `spinctl ls --job JOB` shows what is left.",
                )
            if number == 0:
                self._context.reporter.warn(
                    f"{node.name} cannot get the checkpoints from its peers, so they pass through this machine, which "
                    "is slower. If a firewall is between them, open `peer_ports:`."
                )


def end(context: Context, nodes: Iterable[Node], unused: str | None = None) -> None:
    request = resume.end_resume(workdir=context.workdir, unused=unused)
    each(nodes, lambda node: context.connections.notify(node, request))


def size_of(files: Manifest) -> int:
    return sum(entry.size for entry in files.values())


def _within(files: Manifest, paths: Sequence[str]) -> Manifest:
    return {path: entry for path, entry in files.items() if manifest.is_within(path, paths)}
