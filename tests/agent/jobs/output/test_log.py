import errno
import os
import random
import types

import pytest

from spin_agent.jobs.output import log

LIMIT = 8000


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=1000.0)
    monkeypatch.setattr(log, "time", types.SimpleNamespace(time=lambda: clock.now, monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def writer(tmp_path):
    writer = log.LogWriter(str(tmp_path), LIMIT)
    yield writer
    writer.close()


def stretches(folder, offset=0, limit=300):
    """What a reader gets, as {offset: bytes} with one item for each unbroken stretch."""
    found, start = {}, offset
    while (piece := log.read(folder, offset, limit)).data:
        start = start if piece.offset == offset else piece.offset
        found[start] = found.get(start, b"") + piece.data
        offset = piece.offset + len(piece.data)
    return found


@pytest.mark.parametrize("seed", range(10))
def test_any_bytes_come_back_from_any_offset(tmp_path, writer, seed):
    draw, written = random.Random(seed), b""
    while len(written) < LIMIT - 2500:
        writer.write(piece := draw.randbytes(draw.choice([1, 30, 1000, 2500])))
        written += piece
    offset = draw.randrange(len(written))
    assert stretches(tmp_path, offset, draw.choice([7, 1000, 9999])) == {offset: written[offset:]}
    assert log.end(tmp_path) == len(written)


def test_zeros_that_a_power_cut_left_among_the_times_are_passed_over(tmp_path, clock, writer):
    for line in (b"one\n", b"two\n"):
        writer.write(line)
        clock.now += 1
    with open(tmp_path / "times.0", "ab") as times:
        times.write(bytes(16))
    assert log.read(tmp_path, 0, 99) == (0, b"one\ntwo\n", [(0, 1000.0), (4, 1001.0)])


def test_past_its_cap_a_log_keeps_its_head_and_its_tail(tmp_path, writer):
    written = random.Random(0).randbytes(10 * LIMIT + 500)
    writer.write(written)
    assert stretches(tmp_path) == {0: written[:2000], 75000: written[75000:]}
    assert stretches(tmp_path, 30000) == {75000: written[75000:]}
    assert sum(path.stat().st_size for path in tmp_path.glob("log.*")) <= LIMIT


@pytest.mark.parametrize("ending", [b"", b"unfinished"])
@pytest.mark.parametrize("count", [1, 2, 99, 100, 101, 500, 501, 600])
def test_the_tail_is_counted_in_lines_across_segments(tmp_path, writer, count, ending):
    writer.write(written := b"".join(b"line %04d\n" % number for number in range(500)) + ending)
    lines = written.splitlines(keepends=True)
    offset, lacking = log.back_by_lines(tmp_path, count)
    assert (written[offset:], lacking) == (b"".join(lines[-count:]), max(count - len(lines), 0))


def test_an_empty_log_has_no_lines(tmp_path):
    assert (log.back_by_lines(tmp_path, 3), log.end(tmp_path), log.offset_at(tmp_path, 0)) == ((0, 3), 0, None)


@pytest.mark.parametrize("first", [b"a\nb", b"a" * 998 + b"\nb"], ids=["within a segment", "between two"])
def test_a_time_leads_to_the_first_line_begun_since(tmp_path, writer, clock, first):
    for piece in (first, b"b\nc\n", b"d\n"):
        writer.write(piece)
        clock.now += 10
    offsets = [log.offset_at(tmp_path, when) for when in (0, 1005, 1015, 1025)]
    assert offsets == [0, len(first) + 2, len(first) + 4, None]
    assert log.read(tmp_path, len(first) + 1, 99).times == [(len(first), 1010), (len(first) + 4, 1020)]


def test_a_full_disk_leaves_a_gap_and_hides_nothing_from_the_diagnosis(tmp_path, writer, clock, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    writer.write(b"before\n")
    with monkeypatch.context() as patch:
        patch.setattr(log.os, "write", full)
        for _ in range(20):
            writer.write(b"lost\n")
            clock.now += 2
    writer.write(b"after\n")
    assert stretches(tmp_path) == {0: b"before\n", 107: b"after\n"}
    assert b"".join(data for _, data in writer.recent()) == b"before\n" + b"lost\n" * 20 + b"after\n"
