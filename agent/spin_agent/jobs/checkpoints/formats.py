"""Telling a whole file from a torn one by its content, for the formats that checkpoints usually have."""

from __future__ import annotations

import json
import os
from typing import NamedTuple

_ZIP_END_WITHIN = 22 + 0xFFFF
_LARGEST_HEADER = 8 << 20
_TAIL = 64


class Content(NamedTuple):
    size: int
    is_whole: bool | None  # None if the format does not tell
    tail: bytes
    is_text: bool


def inspect(path: str, earlier: Content | None = None) -> tuple[Content, bool]:
    """Return what is in a file, and whether that is the `earlier` content with more after it."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        size = os.fstat(descriptor).st_size
        tail = os.pread(descriptor, _TAIL, max(size - _TAIL, 0))
        is_text = tail.endswith(b"\n") and all(byte >= 32 or byte in b"\t\n\r\x1b" for byte in tail)
        content = Content(size, _is_whole(descriptor, size, path), tail, is_text)
        if earlier is None or not 0 < earlier.size < size:
            return content, False
        return content, os.pread(descriptor, len(earlier.tail), earlier.size - len(earlier.tail)) == earlier.tail
    finally:
        os.close(descriptor)


def _is_whole(descriptor: int, size: int, path: str) -> bool | None:
    head = os.pread(descriptor, 10, 0)
    if head.startswith(b"PK\x03\x04"):  # torch.save, and NumPy's .npz
        return b"PK\x05\x06" in os.pread(descriptor, _ZIP_END_WITHIN, max(size - _ZIP_END_WITHIN, 0))
    try:
        if head[8:] == b'{"' and (length := int.from_bytes(head[:8], "little")) < _LARGEST_HEADER:  # safetensors
            if 8 + length > size:
                return False
            tensors = json.loads(os.pread(descriptor, length, 8))
            ends = (tensor["data_offsets"][1] for name, tensor in tensors.items() if name != "__metadata__")
            return bool(8 + length + max(ends, default=0) <= size)
        if path.endswith(".json") and head[:1] in (b"{", b"[") and size < _LARGEST_HEADER:
            json.loads(os.pread(descriptor, size, 0))
            return True
    except (ValueError, KeyError, TypeError, IndexError, RecursionError):
        pass
    return None
