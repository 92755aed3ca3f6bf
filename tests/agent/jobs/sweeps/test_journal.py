"""A sweep's journal, after power cuts and across releases."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from spin_agent.jobs.sweeps.folder import Journal
from spin_agent.shared.errors import AgentError

DEFINITION = {"kind": "sweep", "factors": [{"names": ["x"], "rows": [["1"], ["2"], ["3"]]}], "spec": {"snapshot": "s"}}
STORED = Path(__file__).with_name("journal-format-1.txt").read_bytes()  # every later release must read this


def opened(folder, data=None):
    if data is not None:
        (folder / "journal").write_bytes(data)
    return Journal(SimpleNamespace(path=str(folder)), DEFINITION)


def test_a_stored_journal_opens_whole(tmp_path):
    journal = opened(tmp_path, STORED)
    found = {trial: (run.number, run.state, run.ending["metrics"]) for trial, run in journal.ledger.finished.items()}
    assert found == {0: (1, "succeeded", {"loss": 0.5}), 1: (0, "cut", {"loss": 9.0})}
    assert (journal.ledger.round, journal.ledger.stopped, journal.vote["promised"]) == (1, True, [2, 1, 0])


@pytest.mark.parametrize("tail", [b"", b"\0" * 9 + b'\ndecree [["stop"]]\n'], ids=["cut short", "with a hole"])
def test_a_journal_that_is_torn_anywhere_goes_on_from_its_last_whole_line(tmp_path, tail):
    for size in range(0, len(STORED), 37):
        journal = opened(tmp_path, STORED[:size] + tail)
        whole = STORED[: STORED.rfind(b"\n", 0, size) + 1].count(b"decree ")
        assert journal.ledger.length == whole and journal.storage.decree([["nothing"]])
        assert opened(tmp_path).storage.decrees(whole, whole + 9) == [[["nothing"]]]


def test_a_journal_of_a_later_release_is_refused(tmp_path):
    with pytest.raises(AgentError, match="later Spin"):
        opened(tmp_path, b'decree [["unheard-of"]]\n')
