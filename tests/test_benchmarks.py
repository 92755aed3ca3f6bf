"""A benchmark must not take a failure for speed, nor a miss for a target met."""

import shutil

import pytest

from benchmarks import registry, trees
from benchmarks.lab import Lab
from benchmarks.output import check_lines
from benchmarks.report import Results
from benchmarks.rows import Row, at_most, ratio_at_least, ratio_at_most
from benchmarks.sampling import Sample, WrongResult
from tests.cluster import NamespaceCluster
from tests.conftest import require


@pytest.mark.parametrize(
    ("target", "met"),
    [
        (at_most(2), True),
        (at_most(1.9), False),
        (ratio_at_most(0.5), True),
        (ratio_at_most(0.4), False),
        (ratio_at_least(0.5), True),
        (ratio_at_least(0.6), False),
    ],
)
def test_targets_are_judged_on_medians(target, met):
    results = Results(shrink=1)
    results.rows.append(("group/name", Row("work", "s", [1, 2, 90], "peer", [4, 4, 0], target)))
    assert results.all_met() is met
    assert "| 2 s | peer | 4 s | 0.5x |" in results.markdown()
    assert ("**no**" in results.markdown()) is not met


def test_benchmarks_are_chosen_by_how_their_names_begin():
    assert [each.name for each in registry.select(["edit/push"])] == ["edit/push-far", "edit/push-near"]
    with pytest.raises(LookupError, match="'edti'"):
        registry.select(["edit", "edti"])


@pytest.mark.parametrize(
    "damage",
    [
        lambda copy: (copy / "inner/a").write_text("two"),
        lambda copy: (copy / "inner/a").unlink(),
        lambda copy: (copy / "extra").touch(),
    ],
    ids=["changed", "missing", "extra"],
)
def test_a_copy_that_differs_is_noticed(tmp_path, damage):
    project, copy = tmp_path / "project", tmp_path / "copy"
    (project / "inner").mkdir(parents=True)
    (project / "inner/a").write_text("one")
    shutil.copytree(project, copy)
    trees.check_copies(project, [copy])
    damage(copy)
    with pytest.raises(WrongResult):
        trees.check_copies(project, [copy])


@pytest.mark.parametrize("from_b", ["", "[b] 1\n", "[b] 2\n[b] 1\n", "[b] 1\n[b] 2\n[b] 2\n", "[b] 1\n2\n"])
def test_lost_repeated_and_reordered_lines_are_noticed(tmp_path, from_b):
    sample = Sample(0, 0, 0, 0, tmp_path / "stdout")
    sample.stdout.write_text("[a] 1\n[b] 1\n[b] 2\n[a] 2\n")
    check_lines(sample, ["a", "b"], [b"1\n", b"2\n"])
    sample.stdout.write_text(f"[a] 1\n{from_b}[a] 2\n")
    with pytest.raises(WrongResult):
        check_lines(sample, ["a", "b"], [b"1\n", b"2\n"])


def test_the_stopwatch_sees_the_command_and_refuses_a_failure():
    require(NamespaceCluster.available())
    with Lab.open(1) as lab:
        sample = lab.time(["sh", "-c", "sleep 0.2; head -c 1000000 /dev/urandom | ssh node0 wc -c"])
        assert sample.stdout.read_text() == "1000000\n"
        assert sample.seconds >= 0.2
        assert 1_000_000 < sample.sent < 1_500_000
        with pytest.raises(WrongResult, match="exited with 3: broken"):
            lab.time(["sh", "-c", "echo broken >&2; exit 3"])
