import struct

import numpy as np
import pytest

from core import token_files
from core.errors import UserError


def test_llmc_layout(tmp_path):
    path = tmp_path / "val.bin"
    assert token_files.write(path, [[50256, 1], [], [65535]], {}, llmc=True) == 3
    assert path.read_bytes() == struct.pack("<256i3H", 20240520, 1, 3, *[0] * 253, 50256, 1, 65535)

    tokens = token_files.read(path, llmc=True)
    assert isinstance(tokens, np.memmap) and tokens.tolist() == [50256, 1, 65535]


@pytest.mark.parametrize("token", [65536, -1])
def test_an_id_that_does_not_fit_is_refused(tmp_path, token):
    with pytest.raises(UserError, match=f"token id {token} does not fit"):
        token_files.write(tmp_path / "val.bin", [[1], [token]], {})
    assert not any(tmp_path.iterdir())


def test_each_fault_is_named(tmp_path):
    path, sources = tmp_path / "val.bin", {"text": "abc"}
    assert token_files.fault(path, sources) == "missing"
    token_files.write(path, [[1, 2, 3]], sources)
    assert token_files.fault(path, sources) is None
    assert token_files.fault(path, {"text": "xyz"}) == "stale"
    path.write_bytes(path.read_bytes()[:-2])
    assert token_files.fault(path, sources) == "truncated or damaged"
    token_files.receipt_path(path).unlink()
    assert token_files.fault(path, sources) == "of unknown origin"


@pytest.mark.parametrize("count", range(8))
def test_a_stream_splits_at_any_place(count):
    head, tail = token_files.split_at(["ab", "", "cde", "f"], count)
    assert ("".join(head), "".join(tail)) == ("abcdef"[:count], "abcdef"[count:])
