"""Moving large files into place and out of the way. A `shared` path may be on another disk than the workspace."""

from __future__ import annotations

import errno
import os
import shutil
import time
from typing import Iterable

from spin_agent.shared import manifest, records

OWN = ".spin-"  # starts the names of Spin's files among the user's


def nearest_folder(place: str) -> str:
    while not os.path.isdir(place):
        place = os.path.dirname(place)
    return place


def private_folder(usual: str, places: Iterable[str]) -> str:
    """Where to keep large files for these places: in `usual`, or else on the other disk that one of them is on."""
    device = os.stat(nearest_folder(usual)).st_dev
    for place in map(os.path.realpath, places):
        folder, above = nearest_folder(place), nearest_folder(os.path.dirname(place))
        if (other := os.stat(folder).st_dev) != device:
            is_usable = os.stat(above).st_dev == other and os.access(above, os.W_OK)
            return f"{above if is_usable else folder}/{OWN}{manifest.digest(os.fsencode(usual))[:12]}"
    return usual


def new_aside(private: str) -> str:
    """Name a folder for files that are in the way."""
    return f"{private}/aside/{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"


def move(source: str, target: str) -> None:
    """Rename, or else copy to another file system, so that `target` is never seen half written."""
    os.makedirs(os.path.dirname(target), exist_ok=True)
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        temporary = f"{os.path.dirname(target)}/{OWN}moving"
        records.remove(temporary)
        shutil.move(source, temporary)
        os.replace(temporary, target)
