"""Reading a job's metrics from its stored logs, a little more each time."""

import math
import random

import pytest

from spin_agent.jobs.folder import JobFolder
from spin_agent.jobs.metrics import queries, reading
from spin_agent.jobs.metrics.queries import Query
from spin_agent.jobs.output import log, streams
from spin_agent.shared import records
from spin_agent.shared.errors import AgentError
from spin_agent.shared.operations.jobs import SHARED


class Job:
    def __init__(self, path):
        path.mkdir()
        self.path, self.folder, self._writers = path, JobFolder(str(path)), {}
        self.end(False)

    def end(self, over=True):
        records.write_record(f"{self.path}/state.json", {"over": over}, durable=False)

    def writer(self, stream=SHARED, attempt=0):
        folder = streams.folder_of(self.folder.attempt(attempt), stream)
        return self._writers.get(folder) or self._writers.setdefault(folder, log.LogWriter(folder, 1 << 30))

    def print(self, text, stream=SHARED, attempt=0):
        self.writer(stream, attempt).write(text.encode())

    def loss(self, patterns=()):
        return [(point.step, point.value) for point in queries.series(self.folder, "Loss", patterns)]


@pytest.fixture
def job(tmp_path):
    made = Job(tmp_path / "job")
    yield made
    for writer in made._writers.values():
        writer.close()


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, read = [], log.read
    monkeypatch.setattr(log, "read", lambda *asked: (piece := read(*asked), sizes.append(len(piece.data)))[0])
    return sizes


def steps(first, last):
    return "".join(f"step={step} loss={step}.5\n" for step in range(first, last + 1))


def test_however_the_output_arrives_the_points_are_the_same_and_no_half_number_is_read(job):
    text, chance, expected = steps(1, 600), random.Random(0), [(step, step + 0.5) for step in range(1, 601)]
    while text:
        size = chance.randrange(1, 500)
        job.print(text[:size])
        text = text[size:]
        assert (so_far := job.loss()) == expected[: len(so_far)]
    assert job.loss() == expected


def test_a_heading_and_a_list_of_settings_hold_from_one_reading_to_the_next(job):
    settings = "\tseed: 1\n\twidth: 64\n\tdepth: 2\n" * 2
    for line in f"{settings} - Train metrics:\n\tLoss: 2\n - Test metrics:\n\tAcc: 1\n\tLoss: 3\n".splitlines(True):
        job.print(line)
        found = queries.latest(job.folder, [])
    assert found == {"train_loss": 2, "test_loss": 3, "test_acc": 1}


def test_the_log_is_read_once(job, bytes_read):
    job.print(steps(1, 1000))
    assert len(job.loss()) == 1000
    job.print(steps(1001, 1001))
    bytes_read.clear()
    assert len(job.loss()) == 1001 and sum(bytes_read) < 50
    job.end()
    assert queries.latest(job.folder, []) == {"loss": 1001.5}
    bytes_read.clear()
    assert queries.latest(job.folder, []) == {"loss": 1001.5} and not bytes_read


def test_a_last_line_without_an_end_counts_once_the_job_is_over(job):
    job.print("loss=1\nloss=nan")
    assert queries.latest(job.folder, []) == {"loss": 1}
    job.end()
    assert math.isnan(queries.latest(job.folder, [])["loss"]) and math.isnan(queries.latest(job.folder, [])["loss"])


def test_lines_that_the_size_cap_cut_and_endless_ones_are_left_out(job):
    job.print("step=1 loss=1\nstep=2 loss=2")
    job.writer().skip(1000)
    job.print("0 val_loss=9\nstep=4 loss=4\n" + "x" * 300_000 + " loss=8\nstep=5 loss=5\n")
    assert job.loss() == [(1, 1), (4, 4), (5, 5)] and list(queries.latest(job.folder, [])) == ["loss"]


def test_each_ranks_stream_and_each_attempt_is_read_apart(job):
    for rank in (2, 1, 0):
        job.print(f"step=1 loss={rank}\nstep=2 loss={rank}\n", rank)
    job.print("step=2 val_loss=7\n", 1)
    assert job.loss() == [(1, 0), (2, 0)]
    job.print("step=2 loss=5\n", 0, attempt=1)
    assert job.loss() == [(1, 0), (2, 5)] and queries.latest(job.folder, [])["val_loss"] == 7


def test_ranks_that_only_repeat_the_first_are_not_read_to_their_end(job, bytes_read, monkeypatch):
    monkeypatch.setattr(reading, "_CHUNK", 1000)
    monkeypatch.setattr(reading, "_SAMPLE", 1000)
    for rank in range(8):
        job.print(steps(1, 500), rank)
    assert len(job.loss()) == 500 and sum(bytes_read) < 3.5 * len(steps(1, 500))


@pytest.mark.parametrize("damaged", ["state", "*.points"])
def test_a_damaged_cache_is_made_again(job, damaged):
    job.print(steps(1, 400))
    before = job.loss()
    [path] = job.path.glob(f"metrics-*/{damaged}")
    path.write_bytes(b"")
    assert job.loss() == before


def test_the_answer_comes_even_if_nothing_can_be_stored(job):
    job.print(steps(1, 400))
    open(reading.cache_of(job.folder, []), "w").close()
    assert len(job.loss()) == 400


def test_an_asker_gets_only_the_points_that_it_lacks(job):
    job.print(steps(1, 500))
    [first] = queries.ask([Query(job.folder.path, None, tail=100)], [])
    edition, count, start, data = first.series["loss"]
    assert (count, start, len(data)) == (500, 400, 100 * 32)
    job.print(steps(501, 502))
    [second] = queries.ask([Query(job.folder.path, None, tail=100, known={"loss": [edition, count]})], [])
    assert second.series["loss"][:3] == (edition, 502, 499)


def test_in_a_hurry_a_long_log_is_read_at_its_end(job, bytes_read, monkeypatch):
    monkeypatch.setattr(queries, "_FAR_BEHIND", 5000)
    monkeypatch.setattr(queries, "_GLIMPSE", 1000)
    job.print(steps(1, 1000))
    assert queries.ask([Query(job.folder.path, hurry=True)], [])[0].last == {"loss": 1000.5}
    assert sum(bytes_read) < 1100 and len(job.loss()) == 1000


def test_patterns_apply_to_logs_that_have_been_read_without_them(job):
    job.print("step=1 loss=1 L<2>\n")
    job.end()
    assert job.loss() == [(1, 1)] and job.loss([r"loss=L<(\d)>"]) == [(1, 2)]


@pytest.mark.slow
def test_a_pattern_that_backtracks_for_ever_is_an_error(job):
    job.print("a" * 100 + "\n")
    with pytest.raises(AgentError, match="takes too long"):
        job.loss([r"loss=(a+)+(\d)"])
