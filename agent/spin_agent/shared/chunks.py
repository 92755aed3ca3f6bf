"""Chunks on disk and on the wire.

    pack = deflated? (1 byte), count (4), each chunk's size (4), the chunks, deflated together or not at all

A pack names nothing: its receiver hashes each chunk, and so knows both what it is and that it is whole.
"""

from __future__ import annotations

import os
import struct
import zlib
from typing import Iterable, Iterator, Mapping, Sequence

from spin_agent.shared.errors import AgentError
from spin_agent.shared.manifest import CHUNK_SIZE, Entry, digest

PACK_SIZE = 1 << 20  # raw bytes; a pack ends with the chunk that reaches this
MAX_PACK = 64 << 20
_LEVEL = 3
_HEADER = struct.Struct(">?I")


class ChunkIndex:
    """Where chunks were last seen. Files change, so every read is verified."""

    def __init__(self, root: str = "", files: Mapping[str, Entry] | None = None) -> None:
        self._places: dict[str, tuple[str, int, int]] = {}
        for path, entry in (files or {}).items():
            self.add_file(f"{root}/{path}", entry)

    def add_file(self, path: str, entry: Entry) -> None:
        for name, offset, size in entry.chunks():
            self._places[name] = (path, offset, size)

    def add(self, name: str, path: str, offset: int, size: int) -> None:
        self._places[name] = (path, offset, size)

    def path_of(self, name: str) -> str:
        return self._places[name][0]

    def read(self, name: str) -> bytes | None:
        return read_chunk(name, *self._places[name]) if name in self._places else None


def read_chunk(name: str, path: str, offset: int, size: int) -> bytes | None:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            data = os.pread(descriptor, size, offset)
        finally:
            os.close(descriptor)
    except OSError:
        return None
    return data if digest(data) == name else None


def batches(sizes: Iterable[tuple[str, int]], limit: int = PACK_SIZE) -> Iterator[list[str]]:
    batch, total = [], 0
    for name, size in sizes:
        batch.append(name)
        total += size + 64  # so that tiny chunks fill a batch too
        if total >= limit:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def pack(chunks: Sequence[bytes], deflate: bool = True) -> bytes:
    body = b"".join(chunks)
    deflate = deflate and _compresses(body)
    sizes = _sizes(len(chunks)).pack(*map(len, chunks))
    return b"".join([_HEADER.pack(deflate, len(chunks)), sizes, zlib.compress(body, _LEVEL) if deflate else body])


def _sizes(count: int) -> struct.Struct:
    """struct's functions would cache each format, and a cached object can keep a megabyte from being freed."""
    return struct.Struct(f">{count}I")


def unpack(data: bytes) -> list[memoryview]:
    try:
        deflated, count = _HEADER.unpack_from(data)
        sizes = _sizes(count).unpack_from(data, _HEADER.size)
        if sum(sizes) > MAX_PACK or max(sizes, default=0) > CHUNK_SIZE:
            raise ValueError("it is too large")
        body = memoryview(data)[_HEADER.size + 4 * count :]
        if deflated:
            body = memoryview(zlib.decompressobj().decompress(body, sum(sizes) + 1))
        if len(body) != sum(sizes):
            raise ValueError("its length is wrong")
    except (struct.error, zlib.error, ValueError) as error:
        raise AgentError(f"a damaged pack of content arrived: {error}", "Try again.") from None
    chunks, offset = [], 0
    for size in sizes:
        chunks.append(body[offset : offset + size])
        offset += size
    return chunks


def _compresses(body: bytes) -> bool:
    """Judge by samples, since deflating a checkpoint costs much and saves little."""
    step = max(len(body) // 8, 2048)
    sample = b"".join(body[at : at + 2048] for at in range(0, len(body), step))
    return len(zlib.compress(sample, 1)) < 0.9 * len(sample)
