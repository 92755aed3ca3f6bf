"""A large ledger's base in columns, which load in a third of the time that its JSON takes.

This is only a cache. It names the version of the JSON file that it was made from, and counts for no other.
"""

from __future__ import annotations

import contextlib
import functools
import marshal
import struct
import zlib
from typing import Any

from spin_agent.shared import records
from spin_agent.shared.manifest import Entry, Manifest, Signature

_LAYOUT = 1
_MARSHAL_VERSION = 4  # the newest that Python 3.8 reads
_SIGNATURE = struct.Struct("<qqqQ")


def write(path: str, source: Signature, files: Manifest, signatures: dict[str, Signature], rest: Any) -> None:
    with contextlib.suppress(OSError, struct.error):  # a full disk, or a file dated after 2262
        fields = [[entry[field] for entry in files.values()] for field in range(len(Entry._fields))]
        numbers = b"".join(_SIGNATURE.pack(*signature) for signature in signatures.values())
        data = marshal.dumps((list(files), fields, list(signatures), numbers, rest), _MARSHAL_VERSION)
        records.write_atomically(path, _heading(source, data) + data, durable=False)


def read(path: str, source: Signature | None) -> tuple[Manifest, dict[str, Signature], Any] | None:
    """What `write` was given. None if the file is missing, torn, or made from another source."""
    try:
        with open(path, "rb") as file:
            heading, data = file.readline(), file.read()
    except OSError:
        return None
    if heading != _heading(source, data):
        return None
    paths, fields, signed, numbers, rest = marshal.loads(data)
    files = dict(zip(paths, map(functools.partial(tuple.__new__, Entry), zip(*fields))))  # Entry._make is slower
    return files, dict(zip(signed, _SIGNATURE.iter_unpack(numbers))), rest


def _heading(source: Signature | None, data: bytes) -> bytes:
    return f"{_LAYOUT} {source} {zlib.crc32(data)}\n".encode()
