"""Finding the text to train on, and reading it whatever made it."""

import codecs
import hashlib
import io
import re
import tarfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from pydoc_data.topics import topics
from typing import IO
from urllib.parse import urlsplit

from core import log
from core.download import download
from core.errors import UserError
from core.files import atomic_write
from core.replicas import replicate
from core.world import World

DATA = Path("data")
SHAKESPEARE = DATA / "input.txt"
SHAKESPEARE_URL = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
PYTHON_REFERENCE = DATA / "python_reference.txt"

Cut = Callable[[IO[str]], Iterator[str]]
_UP_TO_A_WORDS_END = re.compile(r".*\S(?=[ \n])", re.DOTALL)


class DownloadFailed(UserError):
    """No node could fetch the file."""


def fetch(world: World, source: str | None) -> Path:
    """Put the corpus on every node. `source` is a path, a URL, or None for Tiny Shakespeare."""
    if source is None:
        return _shakespeare_or_stand_in(world)
    if source.startswith(("http://", "https://")):
        url_hash = hashlib.sha256(source.encode()).hexdigest()[:8]
        path = DATA / f"{url_hash}-{PurePosixPath(urlsplit(source).path).name}"
        _download_on_any_node(world, source, path)
        return path
    if not replicate(world, Path(source)):
        raise UserError(f"the corpus {source} is not a file on any node", "Check the path, and that it was pushed")
    return Path(source)


def _shakespeare_or_stand_in(world: World) -> Path:
    try:
        _download_on_any_node(world, SHAKESPEARE_URL, SHAKESPEARE, SHAKESPEARE_SHA256)
        return SHAKESPEARE
    except DownloadFailed as error:
        log.say(f"{error.cause}; using Python's language reference instead of Tiny Shakespeare")
    # The reference changes between Python versions, so one node writes it for all.
    if not replicate(world, PYTHON_REFERENCE):
        with world.together():
            if world.rank == 0:
                with atomic_write(PYTHON_REFERENCE) as file:
                    file.write("\n".join(topics.values()).encode())
        replicate(world, PYTHON_REFERENCE)
    return PYTHON_REFERENCE


def _download_on_any_node(world: World, url: str, path: Path, sha256: str | None = None) -> None:
    """Every node tries; those without a way out get the file from one that has."""
    if replicate(world, path):
        return
    failure = None
    with world.patiently():
        try:
            if world.leads_node:
                download(url, path, sha256)
        except UserError as error:
            failure = error
    if not replicate(world, path):
        raise DownloadFailed(*world.broadcast(failure).args)


def pieces(path: Path, size: int = 2**18) -> Iterator[str]:
    """Stream the text in pieces of about `size` characters. Each ends with a word, so none cuts a token."""
    rest, empty = "", True
    for block in _read(path, lambda text: iter(lambda: text.read(size), "")):
        empty &= block.isspace()
        if words := _UP_TO_A_WORDS_END.match(block):
            yield rest + words[0]
            rest = block[words.end() :]
        else:
            rest += block
    if empty:
        raise UserError(f"the corpus {path} is empty", "Give a file that holds text")
    yield rest


def lines(path: Path) -> Iterator[str]:
    return _read(path, iter)


def _read(path: Path, cut: Cut) -> Iterator[str]:
    """Stream a text file, or each file of a .tgz in turn. BOMs are dropped, and every line ending becomes \\n."""
    if not path.name.endswith((".tgz", ".tar.gz")):
        with path.open("rb") as file:
            yield from _decode(file, str(path), cut)
        return
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                hidden = PurePosixPath(member.name).name.startswith(".")
                if member.isfile() and not hidden and (content := archive.extractfile(member)):
                    yield from _decode(content, f"{member.name} in {path}", cut)
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise UserError(f"{path} is not a whole tar archive", "Delete it and fetch it again") from error


def _decode(file: IO[bytes], name: str, cut: Cut) -> Iterator[str]:
    is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    file.seek(0)
    not_text = UserError(
        f"{name} is neither UTF-8 nor UTF-16 with a BOM", "Convert it to UTF-8, for example with iconv"
    )
    try:
        with io.TextIOWrapper(file, encoding="utf-16" if is_utf16 else "utf-8-sig") as text:
            for part in cut(text):
                if "\0" in part:  # UTF-16 without its BOM passes for UTF-8, with a NUL beside each letter
                    raise not_text
                yield part
    except UnicodeError as error:
        raise not_text from error
