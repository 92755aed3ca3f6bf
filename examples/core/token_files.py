"""Files of uint16 token ids, bare or behind llm.c's header.

Beside each lies a receipt, `<name>.json`, with the file's hash and what it was made from. That is how a stale or
damaged file is noticed.
"""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from core.batches import Tokens
from core.errors import UserError
from core.files import atomic_write, sha256

TOKEN = np.dtype("<u2")
LLMC_MAGIC, LLMC_VERSION, LLMC_HEADER_BYTES = 20240520, 1, 1024

Sources = dict[str, str]  # what went into a token file, by name and hash
Piece = TypeVar("Piece", str, Tokens)


def receipt_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


def write(path: Path, pieces: Iterable[Sequence[int] | Tokens], sources: Sources, *, llmc: bool = False) -> int:
    """Stream `pieces` into `path`, and return the number of tokens."""
    count = 0
    with atomic_write(path) as file:
        file.write(_llmc_header(0) if llmc else b"")
        for piece in pieces:
            ids = np.asarray(piece, dtype=np.int64)
            stored = ids.astype(TOKEN)
            if (misfits := ids[stored != ids]).size:
                raise UserError(
                    f"token id {misfits[0]} does not fit the 16 bits that {path} has for it",
                    "Use a tokenizer with at most 65,536 tokens",
                )
            file.write(stored.tobytes())
            count += len(ids)
        if llmc:
            file.seek(0)
            file.write(_llmc_header(count))
    with atomic_write(receipt_path(path)) as file:
        file.write(json.dumps({"sha256": sha256(path), "sources": sources}).encode())
    return count


def split_at(pieces: Iterable[Piece], count: int) -> tuple[Iterator[Piece], Iterator[Piece]]:
    """A stream's first `count` tokens or characters, and the rest. Read them in that order."""
    remaining = iter(pieces)
    left_over: list[Piece] = []

    def head(wanted: int) -> Iterator[Piece]:
        for piece in remaining:
            yield piece[:wanted]
            if len(piece) >= wanted:
                left_over.append(piece[wanted:])
                return
            wanted -= len(piece)

    return head(count), itertools.chain(left_over, remaining)


def fault(path: Path, sources: Sources | None = None) -> str | None:
    """Why `path` cannot be used, to follow "is", or None if it can."""
    if not path.is_file():
        return "missing"
    try:
        receipt = json.loads(receipt_path(path).read_bytes())
        if sources is not None and receipt["sources"] != sources:
            return "stale"
        return None if receipt["sha256"] == sha256(path) else "truncated or damaged"
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return "of unknown origin"


def read(path: Path, *, llmc: bool = False) -> Tokens:
    """Map the file into memory, so that it may be larger than memory."""
    offset = LLMC_HEADER_BYTES if llmc else 0
    if path.stat().st_size == offset:
        return np.empty(0, TOKEN)  # no bytes can be mapped
    return np.memmap(path, TOKEN, mode="r", offset=offset)


def _llmc_header(count: int) -> bytes:
    count = min(count, 2**31 - 1)  # all that the field holds; `read` goes by the file's size
    return np.array([LLMC_MAGIC, LLMC_VERSION, count], "<i4").tobytes().ljust(LLMC_HEADER_BYTES, b"\0")
