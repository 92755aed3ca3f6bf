"""The top level of spin.yaml. A set is checked only when it is used, so that a broken one blocks no other."""

from __future__ import annotations

import os
from pathlib import Path

from spin.config.keys import KEYS, Settings, read_settings
from spin.config.parsed import read_document
from spin.config.scalars import check_name
from spin.config.value import Value

FILENAME = "spin.yaml"


class ProjectFile:
    """With no folder, or no spin.yaml in it, this is an empty file."""

    def __init__(self, folder: Path | None) -> None:
        self.name: str | None = None
        self.sets: dict[str, Value] = {}
        self.defaults: Settings = {}
        if folder is not None and os.path.lexists(folder / FILENAME):
            self._read(folder / FILENAME)

    def _read(self, path: Path) -> None:
        document = read_document(path)
        for key, value in document.mapping().items():
            if key in KEYS and not KEYS[key].top_level:
                raise value.key_error(f"{key!r} belongs to a set", "Move it under `sets:` and the set's name.")
        fields = dict(document.mapping(known=["project", "sets", *(key for key in KEYS if KEYS[key].top_level)]))
        if name := fields.pop("project", None):
            self.name = name.parse(lambda text: check_name(text, "project"))
        if sets := fields.pop("sets", None):
            self.sets = sets.mapping()
        for set_name, definition in self.sets.items():
            Value(set_name, path, definition.key_line).parse(lambda text: check_name(text, "set"))
        self.defaults = read_settings(fields)
