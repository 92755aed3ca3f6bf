import sys

import pytest

from spin.errors import SpinError
from spin.monitor import plot
from spin.monitor.metrics import JobMetrics, Point, has_steps


def train(world, script, *options):
    job = world.detach(*options, "--", "sh", "-c", script)
    world.spin("wait", job, code=None)
    return job


@pytest.mark.slow
def test_several_jobs_are_drawn_in_one_picture(local_world):
    first = train(local_world, "for i in 1 2 3; do echo step=$i loss=$((9 - i)) lr=0.1; done", "--name", "base")
    second = train(local_world, "printf 'step=1 loss=8\\rstep=2 loss=nan'")
    result = local_world.json("plot", "base", second, "--to", "compare.svg")
    assert result["keys"] == ["loss", "lr"]
    losses = [[(step, value) for step, _, value in job["series"]["loss"]] for job in result["jobs"]]
    assert losses == [[(1, 8), (2, 7), (3, 6)], [(1, 8), (2, None)]]
    picture = (local_world.project / "compare.svg").read_text()
    assert all(f"<!-- {text} -->" in picture for text in (f"base ({first})", second, "loss", "lr", "step", "nan "))


def test_by_default_the_latest_job_goes_to_a_png_even_if_only_its_last_rank_logs(local_world):
    train(local_world, "[ $SPIN_NODE_RANK = 0 ] || { echo loss=2; sleep 0.2; echo loss=1; }", "--all")
    [job] = local_world.json("plot", "--log")["jobs"]
    assert job["node"] == "node1"
    assert job["series"]["loss"][0][1] < job["series"]["loss"][1][1]
    assert (local_world.project / "spin-out/plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_long_log_and_a_restart_give_each_step_once(local_world):
    script = (
        'seq -f "step=%g loss=1.25 %%s" $((1 + SPIN_ATTEMPT * 10000)) 15000 | sed "s/%s/$PAD/"; [ $SPIN_ATTEMPT = 1 ]'
    )
    train(local_world, script, "--restarts", "1", "--push", "-e", f"PAD={'x' * 200}")
    code = "import spin; [job] = spin.SyncSet.load('myset').metrics(); print(*(p.step for p in job.series['loss']))"
    steps = local_world.program([sys.executable, "-c", code]).stdout.split()
    assert list(map(float, steps)) == list(range(1, 15001))


def test_what_cannot_be_drawn_is_explained(local_world):
    train(local_world, "echo hello")
    assert "Print lines like: step=10 loss=2.31" in local_world.spin("plot", code=1).stderr
    train(local_world, "echo step=1 loss=2")
    assert "Did you mean 'loss'?" in local_world.spin("plot", "-k", "los", code=2).stderr
    assert ".png, .svg, .pdf" in local_world.spin("plot", "--to", "spin.yaml", code=2).stderr
    assert not (local_world.project / "spin-out").exists()


def test_without_matplotlib_the_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(SpinError, match=r"needs matplotlib.*`plot` extra"):
        plot.check_possible(tmp_path / "plot.png")


def test_steps_that_start_again_each_epoch_are_no_axis():
    points = [Point(1, 0, 9), Point(2, 1, 8), Point(1, 2, 7)]
    assert (has_steps(points), has_steps(points[:2])) == (False, True)


@pytest.mark.slow
@pytest.mark.parametrize("log", [False, True])
def test_many_trials_are_overlaid_though_some_blow_up(tmp_path, log):
    def trial(number, last):
        series = {"val/loss": [Point(None, 0, 3), Point(None, 1, last)]}
        return JobMetrics(f"id{number}", f"s.{number}", "n", series, {"lr": f"${number}$"}, {"val/loss": [1, 2]})

    trials = [trial(*one) for one in enumerate([*[2] * 11, 1e6, 1e308, -1e308, None])]
    assert plot.draw(trials, ["Val Loss"], tmp_path / "a.svg", "step", log).keys == ["val/loss"]
    picture = (tmp_path / "a.svg").read_text()
    assert all(f"<!-- {text} -->" in picture for text in ("s.9: lr=$9$", "5 other trials", "epoch", "1e+308 ", "nan "))
