"""Which paths a job may keep as its checkpoints."""

from __future__ import annotations

import os
from collections.abc import Sequence

from spin.errors import UsageError, name_some
from spin.sync.ignore import Ignore
from spin.sync.scan import walk
from spin.transport.context import Context
from spin_agent.shared import manifest

_ELSEWHERE = "To save elsewhere on the nodes, link to that place from the workspace, and list the link under `shared:`."
_PLACEHOLDERS = (".gitkeep", ".gitignore", ".keep")


def locate(context: Context, typed: Sequence[str]) -> list[str]:
    """Turn paths as typed into paths from the top of the workspace."""
    for path in typed:
        if not isinstance(path, str) or not path or not path.isprintable():
            raise UsageError(f"{path!r} cannot name checkpoints", "Give a file or folder that the script saves to.")
        if path.startswith("~"):
            raise UsageError(f"{path} is outside the project", _ELSEWHERE)
    try:
        return context.locate(typed)
    except UsageError as error:
        raise UsageError(error.cause, _ELSEWHERE) from None


def checked(context: Context, paths: Sequence[str]) -> list[str]:
    """Refuse what cannot be kept the same on all nodes, and leave out any path that another one covers."""
    root, shared = context.project.root, context.config.shared
    for path in paths:
        if not path or path.partition("/")[0] == manifest.PRIVATE:
            what = "Spin's own folder" if path else "the whole project"
            raise UsageError(
                f"{what} cannot be kept as checkpoints", "Name the file or folder that the script saves to."
            )
        if "*" in path or "?" in path:
            raise UsageError(f"the checkpoint path {path} is a pattern", "Name the folder, or each file.")
        if manifest.is_within(path, shared):
            continue
        if inner := [one for one in shared if manifest.is_within(one, [path])]:
            raise UsageError(
                f"the checkpoint path {path} holds the `shared` path {inner[0]}",
                f"Name only what the script saves to, or list all of {path} under `shared:`.",
            )
        if _is_pushed_link_out(context, path):
            cause = f"{path} leads out of the project, to {os.path.realpath(root / path)}"
            raise UsageError(cause, "If that place is meant on every node, list the link under `shared:`.")
    return [path for path in dict.fromkeys(paths) if not any(above in paths for above in manifest.ancestors(path))]


def warn_of_pushed_files(context: Context, paths: Sequence[str]) -> None:
    """A save that has found its way into the project is what each new job would start from."""
    root = context.project.root
    if not (present := [path for path in paths if os.path.lexists(root / path)]):
        return
    ignore, pushed = Ignore(root), []
    for path in present:
        is_folder = (root / path).is_dir()
        if not ignore.excludes(path, is_folder):
            pushed += walk(root, ignore, path).files if is_folder else [path]
    if pushed := sorted(path for path in pushed if os.path.basename(path) not in _PLACEHOLDERS):
        context.reporter.warn(
            f"{name_some(pushed)} is among the checkpoints, and is also pushed: the job starts with it, and a push "
            "puts it back if the script deletes it. If that is not meant, add it to .spinignore."
        )


def _is_pushed_link_out(context: Context, path: str) -> bool:
    root = context.project.root
    if (root / path).resolve().is_relative_to(root.resolve()):
        return False
    link = [one for one in (path, *manifest.ancestors(path)) if (root / one).is_symlink()][-1]
    return not Ignore(root).excludes(link)
