"""Finding the values of secrets: in the controller's environment, else in the project's .env."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable
from pathlib import Path

from spin.config import check_env_name
from spin.config.text import read_text
from spin.errors import UsageError


def resolve(root: Path, required: Iterable[str], optional: Iterable[str] = ()) -> dict[str, str]:
    required = list(required)
    names = list(dict.fromkeys([*required, *optional]))
    for name in names:
        check_env_name(name)
    stored = {} if all(map(os.environ.get, names)) else read_env_file(root / ".env")
    values = {name: value for name in names if (value := os.environ.get(name) or stored.get(name))}
    if missing := [name for name in dict.fromkeys(required) if name not in values]:
        raise UsageError(f"the secret {', '.join(missing)} has no value", f"Export it, or put it in {root / '.env'}.")
    if broken := [name for name, value in values.items() if "\0" in value]:
        raise UsageError(f"the secret {broken[0]} holds a NUL character", "Encode it, as base64 for example.")
    return values


def read_env_file(path: Path) -> dict[str, str]:
    """Values are exact: `$` expands nothing. An error names the line and never shows it."""
    if not path.exists() or path.is_dir():  # some call their virtual environment .env
        return {}
    from dotenv.parser import parse_stream

    values: dict[str, str] = {}
    for binding in parse_stream(io.StringIO(read_text(path))):
        text = binding.original.string
        line = binding.original.line + text[: len(text) - len(text.lstrip())].count("\n")
        if binding.error:
            raise UsageError(f"{path}:{line}: this line is not NAME=value", "Check its quotes.")
        if binding.key and binding.value is not None and values.setdefault(binding.key, binding.value) != binding.value:
            raise UsageError(f"{path}:{line}: {binding.key} already has another value", "Keep one of the two.")
    return values
