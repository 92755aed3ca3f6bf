"""A job's output: stored in segments and read back, also from damaged files; cut into lines; searched for numbers."""

import json
import math
import os
import struct

from spin.jobs.lines import LineCutter
from spin_agent.jobs.metrics.collector import Collector
from spin_agent.jobs.metrics.stream import Stream
from spin_agent.jobs.output import log

LIMIT = 128  # so that a short input fills several segments, and a long one leaves a gap
SEEDS = [
    b"step=1 loss=2.5 lr=6e-04\nstep=2/400 loss=nan tokens/s=1,234 mfu=41%\n\nstep=2 loss=-inf",
    b" 1%\r 2%\r\r100%|\xe2\x96\x88| [3it/s, loss=.5]\r\n\x1b[32mtrain/loss=\x1b[1m-1.5\x1b[0m\n\xff",
    b"[rank0]:[W0101 12:02:25 socket.cpp:207] err=-3\n" + b"line\n" * 40,
    struct.pack(">QdQdQd", 0, 1000.0, 3, 1001.5, 9, 1002.0) + b"\ntorn",
]


def checker(scratch):
    def check(data):
        step = 1 + len(data) % 23
        pieces = [data[at : at + step] for at in range(0, len(data), step)]
        check_stored(scratch, pieces)
        check_damaged_times(scratch, data)
        check_lines(pieces)
        check_numbers(data.decode(errors="replace"))

    return check


def store(folder, pieces):
    for name in os.listdir(folder):
        os.unlink(folder / name)
    writer = log.LogWriter(str(folder), LIMIT)
    for piece in pieces:
        writer.write(piece)
    writer.close()


def check_stored(folder, pieces):
    store(folder, pieces)
    written, offset, kept = b"".join(pieces), 0, 0
    while (piece := log.read(folder, offset, 11)).data:
        assert piece.offset >= offset and written.startswith(piece.data, piece.offset)
        assert piece.times[0][0] <= piece.offset
        offset, kept = piece.offset + len(piece.data), kept + len(piece.data)
    assert offset == log.end(folder) == len(written) and kept <= LIMIT
    if len(written) <= LIMIT:
        assert kept == len(written)
        starts = [at for at in range(len(written)) if at == 0 or written[at - 1] == ord("\n")]
        count = 1 + len(written) % 5
        assert log.back_by_lines(folder, count) == ((starts[-count:] or [0])[0], max(count - len(starts), 0))


def check_damaged_times(folder, times):
    """Whatever a crash left in a times file, the output is still read, and its times can be used."""
    written = b"one\ntwo\nthree\n"
    store(folder, [written])
    (folder / "times.0").write_bytes(times)
    for offset in (0, 5):
        piece = log.read(folder, offset, 99)
        assert piece.data == written[offset:]
        assert all(at < len(written) and math.isfinite(when) for at, when in piece.times)
        assert sorted(offsets := [at for at, _ in piece.times]) == offsets
    assert log.offset_at(folder, 1001) in (None, 0, 4, 8, len(written))


def check_lines(pieces):
    cutter, shown = LineCutter(), b""
    for second, piece in enumerate(pieces):
        shown += cutter.feed(piece, second)
        preview = cutter.preview(second + 0.9)
        assert b"\r" not in preview and b"\n" not in preview[:-1]
    *lines, rest = b"".join(pieces).split(b"\n")
    last_states = [[b"", *filter(None, line.split(b"\r"))][-1] for line in [*lines, *filter(None, [rest])]]
    assert shown + cutter.finish() == b"".join(state + b"\n" for state in last_states)


def check_numbers(text):
    """A collector that is saved and loaded after each line finds what one does that never stops."""
    whole, resumed, streams = Collector(), Collector(), [Stream(0, 0), Stream(0, 0)]
    for second, line in enumerate(text.split("\n")[:200]):  # few enough that no track needs a file
        streams = streams if line else [Stream(0, stream.attempt + 1) for stream in streams]
        for collector, stream in zip((whole, resumed), streams, strict=True):
            collector.feed(stream, line.translate({8: " ", 13: " "}).encode(errors="replace"), second)
        saved, resumed = json.loads(json.dumps(resumed.save())), Collector()
        resumed.load(saved)
    found = [{name: track.points().tobytes() for name, (_, track) in one.series().items()} for one in (whole, resumed)]
    assert found[0] == found[1] and all(found[0].values())
