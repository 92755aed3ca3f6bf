"""Telling whether a file or folder differs between nodes, without reading a checkpoint or a data set whole.

Two saves of one model have the same size, but hardly a block in common, so a few samples tell them apart.
"""

from __future__ import annotations

import hashlib
import itertools
import os
import stat

from spin_agent.sync.disk_scan import walk

_SAMPLES, _SAMPLE_SIZE = 8, 8 << 10
_MOST_SAMPLED, _MOST_LISTED = 1000, 50_000  # files of one folder


def fingerprint(root: str, path: str) -> str:
    if not os.path.isdir(f"{root}/{path}"):
        return _sample(f"{root}/{path}")
    digest = hashlib.sha256()
    try:
        for number, (inner, status) in enumerate(itertools.islice(walk(root, path), _MOST_LISTED)):
            if stat.S_ISLNK(status.st_mode):
                content = os.readlink(f"{root}/{inner}")
            else:
                content = _sample(f"{root}/{inner}") if number < _MOST_SAMPLED else str(status.st_size)
            digest.update(os.fsencode(f"{inner}\0{content}\0"))
    except OSError as error:
        return str(error.strerror)
    return digest.hexdigest()[:16]


def _sample(path: str) -> str:
    try:
        if not stat.S_ISREG((status := os.stat(path)).st_mode):
            return "special"
        digest = hashlib.sha256(b"%d" % status.st_size)
        last = max(status.st_size - _SAMPLE_SIZE, 0)
        with open(path, "rb", buffering=0) as file:
            for offset in sorted({last * number // (_SAMPLES - 1) for number in range(_SAMPLES)}):
                digest.update(os.pread(file.fileno(), _SAMPLE_SIZE, offset))
    except OSError as error:
        return str(error.strerror)
    return digest.hexdigest()[:16]
