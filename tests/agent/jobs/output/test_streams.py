"""Several streams of one attempt: their shared cap, their order, and recognising them behind tee."""

import itertools
import random
import types

import pytest

from spin_agent.jobs.folder import JobFolder
from spin_agent.jobs.output import log, reading, streams
from spin_agent.jobs.output.reading import LogReader
from spin_agent.jobs.output.tee import ChunkMatcher
from spin_agent.shared.operations.jobs import SHARED

START = {"attempt": 0, "offsets": {}}


@pytest.fixture
def job(tmp_path, monkeypatch):
    """`job.write(stream, data)`, with a clock that advances by a microsecond at each look."""
    ticks, writers = itertools.count(), {}
    monkeypatch.setattr(log, "time", types.SimpleNamespace(time=lambda: 1000 + next(ticks) / 1e6, monotonic=lambda: 0))
    job = JobFolder(str(tmp_path))
    job.limit = 1 << 20

    def write(stream, data, attempt=0):
        if (attempt, SHARED) not in writers:
            writers[attempt, SHARED] = log.LogWriter(job.attempt(attempt), job.limit)
        if (attempt, stream) not in writers:
            writers[attempt, stream] = writers[attempt, SHARED].beside(streams.folder_of(job.attempt(attempt), stream))
        writers[attempt, stream].write(data)

    job.write = write
    yield job
    for writer in writers.values():
        writer.close()


def read_all(job, cursor=START, ranks=None, written=None):
    """Return [(stream, bytes or the size of a gap)], with a new reader for each request, as after a lost connection."""
    found, more = [], True
    while more:
        output = LogReader(job, ranks).read(cursor, written or {})
        cursor, more, payload = output["next"], output["more"], output["payload"]
        for stream, _, size in output["spans"]:
            found.append((stream, payload[:size] if size > 0 else -size))
            payload = payload[max(size, 0) :]
    return found


def by_byte(pieces):
    return [(stream, byte) for stream, data in pieces for byte in data]


@pytest.mark.parametrize("seed", range(5))
def test_streams_come_back_in_the_order_written_however_small_the_reads(job, monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(reading, "_READ_LIMIT", draw.choice([40, 500, 9999]))
    written = [(draw.choice([SHARED, 0, 1, 5]), draw.randbytes(draw.choice([1, 9, 200]))) for _ in range(40)]
    for stream, data in written:
        job.write(stream, data)
    assert by_byte(read_all(job)) == by_byte(written)
    assert by_byte(read_all(job, ranks=[[1, 9]])) == by_byte(piece for piece in written if piece[0] >= 1)


@pytest.mark.parametrize("by_turns", [False, True])
def test_each_flooding_rank_keeps_its_head_and_tail_under_one_cap(job, tmp_path, by_turns):
    job.limit, flood = 16000, random.Random(0).randbytes(30000)
    for rank in range(4):
        job.write(rank, b"")
    writes = [(rank, start) for rank in range(3) for start in range(0, len(flood), 1000)]
    for number, (rank, start) in enumerate(sorted(writes, key=lambda write: write[::-1]) if by_turns else writes):
        job.write(rank, flood[start : start + 1000])
        job.write(3, b"quiet\n" * (number % 30 == 0))
    assert job.limit * 0.8 < sum(path.stat().st_size for path in tmp_path.rglob("log.*")) <= job.limit
    assert b"".join(data for _, data in read_all(job, ranks=[[3, 3]])) == b"quiet\n" * 3
    for rank in range(3):
        pieces = [data for _, data in read_all(job, ranks=[[rank, rank]])]
        (gap,) = [at for at, data in enumerate(pieces) if isinstance(data, int)]
        head, tail = b"".join(pieces[:gap]), b"".join(pieces[gap + 1 :])
        assert flood.startswith(head) and flood[len(head) + pieces[gap] :] == tail
        assert len(head) > 500 and len(tail) > 3000


def test_the_tail_counts_for_the_node_or_for_each_rank_across_attempts(job):
    for attempt, stream, data in [(0, 0, b"a\nb\n"), (0, 1, b"c\n"), (1, 1, b"d\ne\nf\n"), (1, 0, b"g\n")]:
        job.write(stream, data, attempt)

    def tail(count, ranks=None):
        return b"".join(data for _, data in read_all(job, LogReader(job, ranks).seek(count, None), ranks))

    assert [tail(count) for count in (0, 2, 5, 99)] == [b"", b"f\ng\n", b"c\nd\ne\nf\ng\n", b"a\nb\nc\nd\ne\nf\ng\n"]
    assert tail(2, [[0, 1]]) == b"b\ne\nf\ng\n"


def test_a_time_cuts_every_stream(job):
    for stream, data in [(0, b"a\n"), (1, b"b\n"), (0, b"c\n"), (1, b"d\n")]:
        job.write(stream, data)
    assert read_all(job, LogReader(job, None).seek(None, 1000 + 1.5e-6)) == [(0, b"c\n"), (1, b"d\n")]


def test_a_rank_whose_output_could_not_be_stored_at_all_has_a_gap(job):
    job.write(SHARED, b"launching\n")
    assert read_all(job, ranks=[[2, 2]], written={"0": 10, streams.key(0, 2): 77}) == [(2, 77)]


def test_chunks_are_recognised_wherever_the_stream_is_cut():
    pieces = [(None, b"LAUNCH\n"), ("a", b"one "), ("b", b"two\n"), (None, b"WARN\n"), ("a", b"three\n")]
    stream = b"".join(data for _, data in pieces)
    for cut in range(len(stream) + 1):
        matcher = ChunkMatcher()
        for source, data in pieces:
            if source:
                matcher.expect(source, data)
        assert by_byte(matcher.sort(stream[:cut]) + matcher.sort(stream[cut:])) == by_byte(pieces)


def test_a_chunk_that_other_text_has_split_costs_only_itself():
    matcher = ChunkMatcher()
    for chunk in (b"first chunk\n", b"second chunk\n"):
        matcher.expect("a", chunk)
    assert matcher.sort(b"first WARN\nchunk\nsecond chunk\n") == [
        (None, b"first WARN\nchunk\n"),
        ("a", b"second chunk\n"),
    ]


@pytest.mark.parametrize("chunk", [b"7", b"7 and more\n"])
def test_a_few_bytes_do_not_cut_other_text_which_may_hold_a_secret(chunk):
    matcher = ChunkMatcher()
    matcher.expect("a", chunk)
    assert matcher.sort(b"token abc7def7") == [(None, b"token abc7def7")]
    assert matcher.sort(b"\n" + chunk) == [(None, b"\n"), ("a", chunk)]
