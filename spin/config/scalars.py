"""Parsers of single values, shared by configuration files and the command line."""

from __future__ import annotations

import posixpath
import re

from spin.config.spelling import suggest
from spin.errors import UsageError

_NUMBER = r"(?:[0-9]{1,15}(?:\.[0-9]{1,15})?|\.[0-9]{1,15})"
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_PLACEHOLDERS = ("{project}", "{user}")


def parse_duration(text: str) -> float:
    """Seconds, from `90`, `90s`, `1.5h` or `1h30m`."""
    spelled = text.strip().lower()
    if re.fullmatch(_NUMBER, spelled):
        return float(spelled)
    term = rf"({_NUMBER}) ?(ms|s|m|h|d) ?"
    if not re.fullmatch(f"(?:{term}){{1,20}}", spelled):
        raise UsageError(f"{text!r} is not a duration", "Write it like 90, 90s, 15m, 24h or 7d.")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(term, spelled))


def parse_size(text: str) -> int:
    """Bytes, from `4096`, `64KB` or `1.5 GiB`. Units are powers of 1024, however they are spelled."""
    match = re.fullmatch(rf"({_NUMBER}) ?(?:([kmgt])i?)?b?", text.strip().lower())
    if not match:
        raise UsageError(f"{text!r} is not a size", "Write it like 64KB, 500MB or 2GB.")
    return int(float(match[1]) * (1 << 10 * " kmgt".index(match[2] or " ")))


def parse_switch(text: str) -> bool:
    spelled = text.strip().lower()
    if spelled not in ("true", "yes", "on", "false", "no", "off"):
        raise UsageError(f"{text!r} is neither true nor false", "Write true or false.")
    return spelled in ("true", "yes", "on")


def parse_port(text: str) -> int:
    if not re.fullmatch("[0-9]{1,5}", text) or not 0 < int(text) < 65536:
        raise UsageError(f"{text!r} is not a port", "Ports run from 1 to 65535.")
    return int(text)


def parse_port_range(text: str) -> tuple[int, int]:
    first, dash, last = text.partition("-")
    low, high = parse_port(first.strip()), parse_port((last if dash else first).strip())
    if low > high:
        raise UsageError(f"the port range {text!r} runs backwards", f"Write {high}-{low}.")
    return low, high


def parse_workdir(text: str) -> str:
    if not text.strip() or not text.isprintable():
        raise UsageError(f"{text!r} is not a usable folder", "The default is ~/spin/{project}.")
    if "$" in text:
        raise UsageError(f"no shell expands the workdir {text!r}", "Use ~, {user} and {project}.")
    for placeholder in re.findall(r"\{[^{}]*\}|[{}]", text):
        if placeholder not in _PLACEHOLDERS:
            raise UsageError(f"unknown placeholder {placeholder!r} in workdir", suggest(placeholder, _PLACEHOLDERS))
    return text


def parse_project_path(text: str) -> str:
    path = posixpath.normpath(text)
    if path.partition("/")[0] in ("", ".", "..", "~") or not path.isprintable():
        raise UsageError(f"{text!r} is not a path inside the project", "Write it from the project's root, like data/.")
    return path


def check_env_name(name: str) -> None:
    if not (name.isascii() and name.isidentifier()):
        raise UsageError(
            f"{name!r} cannot name an environment variable", "Use letters, digits and _, and no digit first."
        )


def check_module_name(name: str) -> str:
    if not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(
            f"{name!r} cannot name a Python module", "Write it as in an import: sklearn, not scikit-learn."
        )
    return name


def check_name(name: str, what: str) -> str:
    """Names of projects and sets become names of files and folders."""
    if not re.fullmatch(r"\w[\w.-]*", name) or len(name.encode()) > 200:
        raise UsageError(
            f"{name!r} cannot name a {what}", "Use a short name of letters, digits, _, . and -, with no . or - first."
        )
    return name
