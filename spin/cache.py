"""The controller's caches. The nodes' disks are the truth, so any of these may be missing, damaged or unwritable."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Mapping
from typing import Any

from spin.paths import cache_dir
from spin_agent import records
from spin_agent.refusal import Refusal


def key_of(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


class CacheFile:
    def __init__(self, kind: str, *key: object) -> None:
        self._path = os.path.join(cache_dir(), kind, key_of(*key))

    def read(self) -> dict[str, Any]:
        try:
            return records.read_record(self._path) or {}
        except (Refusal, OSError):
            return {}

    def write(self, record: Mapping[str, Any]) -> None:
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
            records.write_record(self._path, record, durable=False)
