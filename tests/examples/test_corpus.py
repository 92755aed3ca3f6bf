"""Downloading and reading text."""

import codecs
import hashlib
import io
import itertools
import os
import random
import tarfile

import numpy as np
import pytest

from core import corpus, gpt2_tokenizer
from core.download import download
from core.errors import UserError
from core.world import World

TEXT = "Wherefore art thou,\n\nRoméo? 🌹\n"


def read(path):
    return "".join(corpus.pieces(path))


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode(),
        codecs.BOM_UTF16_LE + TEXT.replace("\n", "\r\n").encode("utf-16-le"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    ],
    ids=["plain", "bom", "crlf", "utf-16-le", "utf-16-be"],
)
def test_every_encoding_reads_as_the_same_text(give, content):
    assert read(give("a", "corpus.txt", content)) == TEXT


@pytest.mark.parametrize("content", ["No BOM".encode("utf-16-le"), "Roméo".encode("latin-1"), TEXT.encode("utf-32")])
def test_an_encoding_that_cannot_be_told_is_refused(give, content):
    with pytest.raises(UserError, match="Convert it to UTF-8"):
        read(give("a", "corpus.txt", content))


def test_an_archive_reads_as_its_files_in_turn_unless_cut_short(tmp_path, text):
    path = tmp_path / "plays.tgz"
    with tarfile.open(path, "w:gz") as archive:
        for name, content in [("plays/one", TEXT.encode("utf-16")), ("plays/._one", b"\0\5"), ("two", text.encode())]:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    assert read(path) == TEXT + text

    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(UserError, match="not a whole tar archive"):
        read(path)


@pytest.mark.parametrize(
    ("name", "sha256", "reason"),
    [("cut.txt", None, "cut short"), ("gone.txt", None, "HTTP 404"), ("whole.txt", "0" * 64, "sha256")],
)
def test_a_bad_download_leaves_no_file(web, tmp_path, name, sha256, reason):
    with pytest.raises(UserError, match=reason):
        download(f"{web.url}/{name}", tmp_path / "input.txt", sha256)
    assert [path.name for path in tmp_path.iterdir()] == [".input.txt.lock"]


def test_the_default_corpus_is_downloaded_once_and_checked(web, text, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(corpus, "SHAKESPEARE_URL", f"{web.url}/whole.txt")
    assert corpus.fetch(World(), None) == corpus.PYTHON_REFERENCE
    assert "sha256 is not the expected one" in capsys.readouterr().out

    monkeypatch.setattr(corpus, "SHAKESPEARE_SHA256", hashlib.sha256(text.encode()).hexdigest())
    web.requests.clear()
    assert corpus.fetch(World(), None) == corpus.fetch(World(), None) == corpus.SHAKESPEARE
    assert read(corpus.SHAKESPEARE) == text
    assert web.requests == ["/whole.txt"]


@pytest.mark.parametrize("size", [2, 7, 50])
def test_tokenizing_in_pieces_gives_the_tokens_of_the_whole(give, small_gpt2, size):
    parts = ["\n", "\n\n", " ", "  ", "\t", "\x1c", "\xa0", "'ll", "'", "the", "é🌹", "12", "...", "<|endoftext|>"]
    text = "".join(random.Random(size).choices(parts, k=2000))
    tokenizer, pieces = gpt2_tokenizer.load(str(small_gpt2)), list(corpus.pieces(give("a", "corpus.txt", text), size))
    assert len(pieces) > 20
    assert np.concatenate(list(gpt2_tokenizer.encode(tokenizer, pieces))).tolist() == tokenizer.encode_ordinary(text)


def test_only_a_few_pieces_are_read_ahead(small_gpt2):
    numbers = itertools.count()
    next(gpt2_tokenizer.encode(gpt2_tokenizer.load(str(small_gpt2)), map(str, numbers)))
    assert next(numbers) <= 2 * os.cpu_count() + 1
