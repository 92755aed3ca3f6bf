from pathlib import Path

import pytest

from spin.cli.folding import folded
from spin.jobs.logs import LogBlock

RECORDED = Path(__file__).parents[1] / "agent/jobs/output/torchrun_output"
TRACEBACK = 'Traceback (most recent call last):\n  File "/{}/train.py", line 3, in <module>\n    step()\n{}\n'
FRAMES = "frame #0: c10::Error::Error() + 0x96 (0x{0}1 in libc10.so)\nframe #1: clone + 0x43 (0x{0}2 in libc.so.6)\n"


def fold(*blocks):
    """Blocks are (rank, text), a tenth of a second apart."""
    given = [LogBlock("node0", at / 10, text.encode(), rank=rank) for at, (rank, text) in enumerate(blocks)]
    return b"".join(block.data for block in folded(given, "hint")).decode()


@pytest.mark.parametrize("by_line", [False, True])
def test_the_workers_error_stays_and_torchruns_becomes_a_line(by_line):
    text = (RECORDED / "exception.txt").read_text() + "afterwards\n"
    shown = fold(*((None, piece) for piece in (text.splitlines(keepends=True) if by_line else [text])))
    before = text[: text.index("\nTraceback") + 1]
    assert shown == before + "[folded: torchrun's own traceback (ChildFailedError); hint]\nafterwards\n"


def test_a_victim_becomes_a_line():
    ready, victim, _, launcher = fold((None, (RECORDED / "collateral.txt").read_text())).splitlines()
    assert (ready, launcher) == ("ready", "[folded: torchrun's own traceback (ChildFailedError)]")
    assert victim == "[rank0]: [folded: a traceback about a lost peer (Connection closed by peer); hint]"


@pytest.mark.parametrize("error", ["ConnectionResetError: Connection reset by peer", "RuntimeError: s3: Broken pipe"])
def test_the_scripts_own_lost_connection_is_shown(error):
    assert fold((0, TRACEBACK.format("a", error))) == TRACEBACK.format("a", error)


def test_a_repeat_keeps_its_own_message_though_the_ranks_print_by_turns():
    first, second = TRACEBACK.format("a", "KeyError: 1"), TRACEBACK.format("b", "KeyError: 2")
    turns = zip(first.splitlines(keepends=True), second.splitlines(keepends=True), strict=True)
    shown = fold(*(block for pair in turns for block in enumerate(pair)))
    assert shown == first + "KeyError: 2 [folded: the same traceback as above, from rank 0; hint]\n"


def test_repeated_native_frames_are_folded_and_stay_ahead_of_the_report():
    shown = fold((0, FRAMES.format("a")), (1, FRAMES.format("b")), (None, "report\n"))
    assert shown == FRAMES.format("a") + "[folded: the same C++ frames as above, from rank 0; hint]\nreport\n"


def test_a_traceback_that_never_ends_is_not_lost():
    begun = TRACEBACK.format("a", "").rstrip("\n") + "\n"
    assert fold((0, begun)) == begun
    assert not fold((0, begun), *[(1, "step\n")] * 30).endswith(begun)
