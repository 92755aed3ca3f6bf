"""Downloading and reading text."""

import codecs
import hashlib
import io
import tarfile

import pytest

from core import corpus
from core.download import download
from core.errors import UserError
from core.world import World

TEXT = "Wherefore art thou,\n\nRoméo? 🌹\n"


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
    assert corpus.read(give("a", "corpus.txt", content)) == TEXT


@pytest.mark.parametrize("content", ["No BOM".encode("utf-16-le"), "Roméo".encode("latin-1"), TEXT.encode("utf-32")])
def test_an_encoding_that_cannot_be_told_is_refused(give, content):
    with pytest.raises(UserError, match="Convert it to UTF-8"):
        corpus.read(give("a", "corpus.txt", content))


def test_an_archive_reads_as_its_files_in_turn_unless_cut_short(tmp_path, text):
    path = tmp_path / "plays.tgz"
    with tarfile.open(path, "w:gz") as archive:
        for name, content in [("plays/one", TEXT.encode("utf-16")), ("plays/._one", b"\0\5"), ("two", text.encode())]:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    assert corpus.read(path) == TEXT + text

    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(UserError, match="not a whole tar archive"):
        corpus.read(path)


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
    assert corpus.read(corpus.SHAKESPEARE) == text
    assert web.requests == ["/whole.txt"]
