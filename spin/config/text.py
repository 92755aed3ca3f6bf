"""Reading text files as editors and shells really save them."""

from __future__ import annotations

import codecs
import stat
from pathlib import Path

from spin.errors import UsageError

MAX_FILE_BYTES = 4 << 20


def read_utf8(path: Path) -> bytes:
    """The file without its BOM, and recoded if it was UTF-16. Other bytes pass unchecked."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a FIFO would block
            raise UsageError(f"{path} is not a regular file")
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MB", "Is it the right file?")
    if encoding := _utf16_flavour(data):
        try:
            data = data.decode(encoding).encode()
        except UnicodeError:
            raise UsageError(f"{path} is damaged UTF-16", "Save it as UTF-8.") from None
    return data.removeprefix(codecs.BOM_UTF8)


def read_text(path: Path) -> str:
    """The file as text, with every kind of line end turned into a newline."""
    data = read_utf8(path).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}:{line}: this line is not UTF-8 text", "Save the file as UTF-8.") from None


def _utf16_flavour(data: bytes) -> str | None:
    # With no BOM, an ASCII first character gives the byte order away.
    if data.startswith(codecs.BOM_UTF16_LE) or data[1:2] == b"\0":
        return "utf-16-le"
    if data.startswith((codecs.BOM_UTF16_BE, b"\0")):
        return "utf-16-be"
    return None
