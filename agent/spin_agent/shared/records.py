"""Stored records: JSON objects that carry a format version and are replaced atomically."""

from __future__ import annotations

import contextlib
import json
import os
from typing import Any, Mapping

from spin_agent.shared.errors import AgentError

FORMAT = 2  # the newest that can be read
_UNCHANGED = 1  # a record keeps its number until its own layout changes, so that older agents on the node can read it


def write_atomically(path: str, data: bytes, *, durable: bool = True) -> None:
    """Replace a private file. If `durable`, it survives a power cut once this returns."""
    temporary = f"{path}.{os.urandom(4).hex()}.tmp"
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        remove(temporary)
        raise
    if durable:
        folder = os.open(os.path.dirname(path), os.O_RDONLY)
        with contextlib.suppress(OSError):  # some network file systems cannot sync a folder
            os.fsync(folder)
        os.close(folder)


def write_record(path: str, record: Mapping[str, Any], *, durable: bool = True) -> None:
    text = json.dumps({"format": _UNCHANGED, **record}, separators=(",", ":"), check_circular=False)
    write_atomically(path, text.encode(), durable=durable)


def read_record(path: str) -> Any:
    """Return the record, or None if there is none."""
    try:
        with open(path, "rb") as file:
            record = json.load(file)
        version = int(record.pop("format"))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise AgentError(f"{path} is damaged", "Move it away and try again.", "damaged") from None
    if version > FORMAT:
        raise AgentError(
            f"{path} has format {version}, and this Spin reads up to {FORMAT}", "Upgrade spinctl.", "newer"
        )
    return record


def sync_disk(folder: str) -> None:
    """Make all that was written to a folder's file system survive a power cut. One call, however many the files."""
    try:
        import ctypes

        syncfs = ctypes.CDLL(None, use_errno=True).syncfs
    except (ImportError, AttributeError, OSError):  # only Linux can sync one file system by itself
        os.sync()
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), folder)
    finally:
        os.close(descriptor)


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
