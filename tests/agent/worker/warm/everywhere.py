"""A plugin that gives every test's jobs warm starts.

    python -m pytest -p tests.agent.worker.warm.everywhere tests/jobs

Tests that share a cluster share its parents, so after the first few most Pythons are forks.
"""

import json
import re

import pytest

from tests.jobs.support import lines_of
from tests.world import World

_NOTE = re.compile(r"^.*spin: (starting cold|\S+ is not loaded ahead): .*\n", re.MULTILINE)
_warm_runs = {}  # by parent


def _without_notes(output):
    if isinstance(output, bytes):
        return _NOTE.sub("", output.decode("latin-1")).encode("latin-1")
    return output and _NOTE.sub("", output)


@pytest.fixture(autouse=True)
def warm_starts(monkeypatch, request):
    configure, program, close = World.configure, World.program, World.close

    def configure_warm(world, top_level=None, **settings):
        has_hook = {**world._top_level, **(top_level or {}), **world._settings, **settings}.get("worker_hook", True)
        configure(world, {**(top_level or {}), "warm": has_hook}, **settings)

    def program_without_notes(world, *arguments, **options):
        done = program(world, *arguments, **options)
        done.stdout = _without_notes(done.stdout)
        return done

    def count_and_close(world):
        if status := world.spin("status", "--json", code=None).stdout:
            _warm_runs.update(
                (one["pid"], one["runs"] - 1) for node in json.loads(status)["nodes"] for one in node["warm"]
            )
        close(world)

    monkeypatch.setattr(World, "configure", configure_warm)
    monkeypatch.setattr(World, "program", program_without_notes)
    monkeypatch.setattr(World, "close", count_and_close)
    if hasattr(request.module, "lines_of"):  # a follower's output does not come through `program`
        monkeypatch.setattr(request.module, "lines_of", lambda node, output: lines_of(node, _without_notes(output)))


def pytest_sessionfinish(session):
    if hasattr(session.config, "workeroutput"):  # under xdist, the summary is printed by another process
        session.config.workeroutput["warm_runs"] = list(_warm_runs.items())


def pytest_testnodedown(node):
    counts = getattr(node, "workeroutput", {}).get("warm_runs", ())
    _warm_runs.update(((node.gateway.id, parent), runs) for parent, runs in counts)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"{sum(_warm_runs.values())} times, an attempt on a node found its parent ready")
