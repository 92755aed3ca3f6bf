"""What `jobs`, `top` and the verdict say of a job's saves, of what it waits for, and of why it failed."""

import dataclasses
import json
import time

import pytest

from spin.cli import jobs
from spin.cli.dashboard import frame
from spin.cli.output import print_json
from spin.cli.report import explain_failure
from spin.jobs.conditions import Finding, Progress, last_save_of, moment, waiting_of
from spin.jobs.info import Cause, JobInfo, JobNode
from spin.monitor.overview import Overview

NOW = 1_800_000_000.0
SAVES = {"number": 7, "files": 3, "bytes": 2 * 10**9, "copies": 2, "shared": False, "conflicts": [], "merged": False}


@pytest.fixture(autouse=True)
def still_clock(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: NOW)


def job(**given):
    known = {"id": "abc", "owner": "me", "state": "running", "started": moment(NOW), "command": ["train"], "env": {}}
    blank = dict.fromkeys(field.name for field in dataclasses.fields(JobInfo)) | {"metrics": {}}
    return JobInfo(**{**blank, **known, "nodes": [JobNode("gpu0", 0, "running", None)], **given})


def views(info, capsys):
    jobs._describe(info)
    return capsys.readouterr().out, jobs._row(info)[-1], frame("set", Overview([], [info], []), 200, None).plain


def test_the_newest_save_is_shown_with_its_age_by_our_clock_and_why_later_ones_are_not_safe(capsys):
    older = {**SAVES, "revision": [0, 1], "number": 6, "time": NOW, "problem": None}
    newer = {**SAVES, "revision": [0, 2], "time": NOW + 3600 - 90, "problem": "gpu1: No space left on device"}
    save = last_save_of({"gpu0": {"saves": older}, "gpu1": {"saves": newer}}, {"gpu0": 3600})
    described, row, top = views(job(checkpoints=["ckpt"], saves=save), capsys)
    assert "ckpt: last safe save 1m30s ago, 2 copies (number 7, 3 files, 2.0 GB)" in described
    assert "saved 1m30s ago x2" in top
    assert all("saves are not safe: gpu1: No space left on device" in view for view in (described, row, top))
    print_json(save)
    assert json.loads(capsys.readouterr().out).items() >= {"age": 90, "copies": 2, "number": 7}.items()
    assert "safe" not in str(dataclasses.replace(save, copies=1))


def test_what_a_job_waits_for_comes_from_its_latest_attempt(capsys):
    def report(attempt, what):
        return {"attempt": attempt, "over": False, "waiting_for": {"what": what, "nodes": ["gpu2"], "until": NOW + 310}}

    waiting = waiting_of({"gpu0": report(0, "back-off"), "gpu1": report(1, "nodes")}, {"gpu1": 10})
    for view in views(job(waiting_for=waiting), capsys):
        assert f"waiting for gpu2, until {moment(NOW + 300).astimezone():%H:%M:%S} (5m00s from now)" in view


def test_a_running_job_shows_its_pace_its_last_output_and_a_finding(capsys):
    finding = Finding("hang", [5], "rank 5 (gpu0) has not entered all_reduce #1042")
    described, row, _ = views(job(progress=Progress(0.25, 94, finding)), capsys)
    assert "pace:     250 ms a step\noutput:   1m34s ago\n" in described
    assert all(f"hang: {finding.message}" in view for view in (described, row))


def test_a_failure_ends_with_its_place_why_it_was_not_restarted_and_the_next_step():
    cause = Cause("gpu0", "exit", "KeyError: 'x'", 1, "exception", 0, ["Traceback"], "train.py", 88, "Mend it.")
    lines = explain_failure(job(state="failed", cause=cause, not_restarted="all 3 restarts were used"))
    assert lines[2:] == ["at train.py:88", "not restarted: all 3 restarts were used", "next step: Mend it."]
