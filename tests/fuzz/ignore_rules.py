"""Ignore files, judged by real git on a tree of awkward names. A form feed starts the subfolder's file."""

import os

from spin.errors import UsageError
from spin.sync.ignore import Ignore
from tests.sync.files import put
from tests.sync.git_oracle import GitOracle, depends_on_the_git_version, scan

NAMES = [*"cz1A-]![\\^:#*? \t\r", "a ", "aa", "a.py", "a.pyc", ".env", "ß", os.fsdecode(b"\xff")]
PATHS = [*NAMES, *(f"{folder}/{name}" for folder in ("a", "a/b", "b/a", "venv") for name in ("c", "a.py"))]
SEEDS = [
    b"*\n!*/\n!*.py\n",
    b"a/**\n!a/c\n**/b/\n/venv\n!.env\f!b\n/c",
    b"\xef\xbb\xbf*.py[co]\r\n# note\r\n\\#\r\n\\!\r\na\\ \r\n",
    b"[[:digit:][:upper:]]\n[!a-c]\n[]-^]\n[\\]]\n[^[:punct:]]\n??",
    b"a/**/c\n**\\/a.py\n*/*/\n*a*.*y\f**/\n!/b/",
    "a/\r\nß\r\n".encode("utf-16"),
]


def checker(scratch):
    git, root = GitOracle(scratch), scratch / "project"
    put(root, dict.fromkeys(PATHS, b""))

    def check(data):
        files = dict(zip([".spinignore", "a/.spinignore"], data.partition(b"\f")[::2], strict=True))
        put(root, files)
        if all(map(git_reads_it_alike, files.values())):
            git.check(root, [*PATHS, *files])
            return
        try:
            assert set(scan(Ignore(root))) <= {*PATHS, *files}
        except UsageError as error:
            assert ".spinignore" in error.cause

    return check


def git_reads_it_alike(content):
    """Git knows neither UTF-16 nor lines that end in CR alone, and ends a pattern at a NUL."""
    if (
        (b"\r" in content and b"\n" not in content)
        or b"\0" in content
        or content.startswith((b"\xff\xfe", b"\xfe\xff"))
    ):
        return False
    return not any(map(depends_on_the_git_version, os.fsdecode(content).removeprefix("\ufeff").split("\n")))
