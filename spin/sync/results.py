"""What a push or a copy did."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from spin.config import Node
from spin.sync.content import Content


@dataclass(frozen=True)
class NodePush:
    name: str
    changed: int
    deleted: int
    kept: list[str]  # changed only on the node, and left so
    conflicts: dict[str, str]
    moved_aside: list[str]
    aside: str | None  # the folder on the node that holds them
    shared_with: str | None  # the node that did the work, if they share a disk
    workspace: str | None
    other_owner: str | None  # if the workspace was someone else's
    running_jobs: list[str]
    would_write: list[str]  # in a dry run
    would_delete: list[str]


@dataclass(frozen=True)
class PushResult:
    snapshot: str
    files: int
    changed: int  # on the node where most did
    deleted: int
    bytes_sent: int
    nodes: list[NodePush]
    dry_run: bool = False
    ignored: dict[str, str] = field(default_factory=dict)  # in a dry run: each excluded path, and the rule


def summarise(
    content: Content,
    replies: Mapping[Node, Mapping[str, Any]],
    bytes_sent: int,
    dry_run: bool = False,
    ignored: dict[str, str] | None = None,
) -> PushResult:
    nodes = [
        NodePush(
            name=node.name,
            changed=reply.get("changed", 0),
            deleted=len(reply.get("delete", [])),
            kept=reply.get("kept", []),
            conflicts=reply.get("conflicts", {}),
            moved_aside=reply.get("moved", []),
            aside=reply["aside"] if reply.get("moved") else None,
            shared_with=reply.get("shared_with"),
            workspace=reply.get("workspace"),
            other_owner=reply.get("other_owner"),
            running_jobs=[job["id"] for job in reply["jobs"] if not job["isolated"]],
            would_write=reply.get("write", []),
            would_delete=reply.get("delete", []) if dry_run else [],
        )
        for node, reply in replies.items()
    ]
    changed = max((node.changed for node in nodes), default=0)
    deleted = max((node.deleted for node in nodes), default=0)
    return PushResult(content.snapshot, len(content.files), changed, deleted, bytes_sent, nodes, dry_run, ignored or {})
