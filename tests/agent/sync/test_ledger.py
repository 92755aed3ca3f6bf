import random

import pytest

from spin_agent.shared import records
from spin_agent.shared.manifest import Entry
from spin_agent.sync.ledger import Ledger, LedgerFile


def ledger_of(versions):
    files = {path: Entry("f", version, str(version)) for path, version in versions.items()}
    signatures = {path: (version, 1, 2, 3) for path, version in versions.items() if version % 3}
    return Ledger(str(sum(versions.values())), "me", files, signatures, ["boot"], sorted(files)[:2])


def read_afresh(path):
    LedgerFile.forget_beyond(-1)
    return LedgerFile(str(path)).read()


@pytest.mark.parametrize("seed", range(5))
def test_any_history_of_small_and_large_changes_is_read_back(tmp_path, seed):
    draw, versions, path = random.Random(seed), {}, tmp_path / "ledger"
    for _ in range(40):
        for name in map(str, draw.sample(range(1000), draw.choice([0, 1, 50, 500]))):
            versions[name] = draw.randrange(9)
            if draw.random() < 0.3:
                del versions[name]
        LedgerFile(str(path)).write(ledger := ledger_of(versions))
        assert (read_afresh(path) if draw.random() < 0.5 else LedgerFile(str(path)).read()) == ledger


def test_a_small_change_writes_little_and_a_crash_does_not_bring_it_back(tmp_path, monkeypatch):
    path, many = tmp_path / "ledger", dict.fromkeys(map(str, range(1000)), 1)
    LedgerFile(str(path)).write(ledger_of(many))
    base = path.read_bytes()
    LedgerFile(str(path)).write(ledger_of(many | {"0": 2}))
    assert path.read_bytes() == base and (tmp_path / "ledger.amendment").stat().st_size < 200

    monkeypatch.setattr(records, "remove", lambda path: None)  # as if the node died right after the new base
    LedgerFile(str(path)).write(newest := ledger_of(dict.fromkeys(many, 4)))
    assert read_afresh(path) == newest


def test_a_forgotten_ledger_is_loaded_from_its_packed_copy_only_while_that_is_whole_and_current(tmp_path, monkeypatch):
    path, many = tmp_path / "ledger", dict.fromkeys(["\udcff\n", *map(str, range(1000))], 1)
    packed, parsed, read_record = tmp_path / "ledger.packed", [], records.read_record
    monkeypatch.setattr(records, "read_record", lambda path: parsed.append(path) or read_record(path))
    LedgerFile(str(path)).write(ledger_of(many))
    LedgerFile(str(path)).write(amended := ledger_of(many | {"0": 2}))
    assert read_afresh(path) == amended and str(path) not in parsed
    whole = packed.read_bytes()

    for damaged in (whole[:-100], whole[:-100] + bytes(100), b""):
        packed.write_bytes(damaged)
        LedgerFile._loaded.clear()
        assert LedgerFile(str(path)).read() == amended

    LedgerFile(str(path)).write(newest := ledger_of(dict.fromkeys(many, 4)))
    assert not packed.exists()
    packed.write_bytes(whole)  # an earlier release would not have removed it
    LedgerFile._loaded.clear()
    assert LedgerFile(str(path)).read() == newest
