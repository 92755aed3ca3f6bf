"""A project on a set: what every operation needs to know."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from spin.config import Node, Project, SetConfig
from spin.errors import UsageError
from spin.reporter import Reporter
from spin.transport.connections import Connections

if TYPE_CHECKING:
    from spin_agent.shared.operations.nodes import Setting


class Context(NamedTuple):
    project: Project
    config: SetConfig
    connections: Connections
    reporter: Reporter
    owner: str

    @property
    def workdir(self) -> str:
        user = self.owner.replace("/", "_")
        return self.config.workdir.replace("{user}", user).replace("{project}", self.project.name)

    @property
    def members(self) -> tuple[Node, ...]:
        return self.config.nodes + self.config.spares

    def setting(self, node: Node, env: Mapping[str, str], folder: str | None = None) -> Setting:
        """Where and how a command that is no job runs on a node."""
        return {
            "workdir": self.workdir,
            "subdir": self.project.subdir,
            "folder": folder,
            "base_env": self.connections.transport.base_env(node),
            "activate": self.config.activate,
            "env": {**self.config.env, **env},
        }

    def destination(self, chosen: str | Path | None, *inner: str) -> Path:
        """Where results go: where the user chose, or inside the project's spin-out/."""
        if chosen:
            return Path(chosen).absolute()
        path = self.project.root
        for name in ("spin-out", *inner):
            refuse_link(path := path / name)
        return path

    def locate(self, paths: Iterable[str]) -> list[str]:
        """Turn paths as typed, relative to the current folder, into paths from the top of the workspace."""
        located = []
        for path in paths:
            inner = os.path.relpath(os.path.join(self.project.root, self.project.subdir, path), self.project.root)
            if inner.partition("/")[0] == "..":
                raise UsageError(f"{path} is outside the project", "Give a path inside it.")
            located.append("" if inner == "." else inner)
        return located


def refuse_link(path: Path) -> None:
    """A cloned project can bring links along, and they could lead a node's files to anywhere on this machine."""
    if path.is_symlink():
        raise UsageError(f"{path} is a link, and Spin writes through none", "Name the place itself with --to.")
