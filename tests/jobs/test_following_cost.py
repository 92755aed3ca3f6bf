"""What listing and following a job cost, in requests and in bytes."""

import collections
import json
import time
from types import SimpleNamespace

import pytest

from spin.config import Node
from spin.core.parallel import each
from spin.errors import Refused, Unreachable
from spin.jobs import first_output
from spin.jobs.catalog import Catalog
from spin.jobs.clean import clean
from spin.jobs.job import Job
from spin.jobs.logs import LogBlock, _Merge
from spin.reporter import Reporter
from spin.transport.link import Link
from spin_agent.jobs.cleaning import CleanService
from spin_agent.jobs.folder import JobFolder, first_state
from spin_agent.jobs.output.log import LogWriter
from spin_agent.jobs.service import JobService
from spin_agent.links.session import Session
from spin_agent.shared import records, rpc, verdict
from spin_agent.shared.errors import AgentError
from spin_agent.shared.frames import Frame, encode
from spin_agent.shared.jobs import outcome, upgraded_spec
from spin_agent.shared.paths import NodePaths


class Nodes:
    """Each node's real job service, in this process, with the record of one finished job. Counts the bytes."""

    def __init__(self, folder, count):
        self.names = names = [f"node{number:03}" for number in range(count)]
        stored = {
            **dict.fromkeys(["name", "task", "snapshot", "git", "terminal", "on_end"]),
            "id": "job",
            "folder": "job",
            "project": "p",
            "owner": "me",
            "role": "job",
            "command": ["true"],
            "members": names,
            "size": count,
            "linked": True,
            "keep_going": False,
            "isolate": False,
            "waits": False,
            "submitted": time.time() - 9,
            "restarts": 1,
            "gpus": 0,
            "master_port": 1,
            "env": {},
            "secrets": [],
            "lost_after": 12,
        }
        self.spec = upgraded_spec(stored)
        self.paths = {name: NodePaths(name, f"{folder}/{name}", f"{folder}/{name}/state") for name in names}
        self.away, self.sizes = set(), []
        for name in names:
            self.finish(name, names, witnesses=count)
        self.context = SimpleNamespace(
            connections=self,
            members=[Node(name, name) for name in names],
            project=SimpleNamespace(name="p"),
            config=SimpleNamespace(name="myset"),
            reporter=Reporter(),
            workdir="work",
        )

    def finish(self, name, ranks, witnesses, attempt=0):
        folder = JobFolder.of(self.paths[name], "job")
        log = LogWriter(folder.attempt(attempt), 1 << 20)
        log.write(f"{name}\n".encode())
        log.close()
        state = first_state(self.spec, name, self.paths[name].resolve("work"), "marker", "socket")
        state["plan"].update(attempt=attempt, ranks=ranks)
        evidence = [verdict.Evidence(rank, 0, outcome(0)) for rank in ranks]
        reached = verdict.judge(self.spec, evidence, attempt, witnesses, ranks[0])
        state.update(over=True, ended=time.time(), outcome=outcome(0), verdict=reached)
        records.write_record(f"{folder.path}/spec.json", self.spec, durable=False)
        records.write_record(f"{folder.path}/state.json", state, durable=False)

    def call(self, node, request):
        if node.name in self.away:
            raise Unreachable("it is away", nodes=[node.name])
        asked = rpc.request(0, request.name, request.arguments)
        paths = self.paths[node.name]
        reply = rpc.answer({**JobService(Session(paths)).handlers(), **CleanService(paths).handlers()}, asked)
        self.sizes.append(len(encode(asked)) + len(encode(reply)))
        try:
            return rpc.result_of(Frame(json.loads(json.dumps(reply.header)), reply.payload)).header
        except AgentError as error:
            raise Refused(error.cause, error.next_step, error.code, nodes=[node.name]) from None

    def call_each(self, nodes, request):
        return each(nodes, lambda node: self.call(node, request))

    def link(self, node):
        return SimpleNamespace(clock_offset=0.0)

    def clock_offsets(self):
        return {}

    def check_open(self):
        pass


def listed(nodes):
    return Catalog(nodes.context).jobs[0]


def awaited(nodes):
    return Job(nodes.context, nodes.spec).wait()


def followed(nodes):
    job = Job(nodes.context, nodes.spec, just_started=True)
    assert sorted(line.text for line in job.logs(follow=True)) == nodes.names
    return job.wait()


def cleaned(nodes):
    info = listed(nodes)
    assert clean(nodes.context, 0, None).removed == ["job"]
    return info


@pytest.mark.parametrize("use", [listed, awaited, followed, cleaned])
def test_the_bytes_for_each_node_do_not_grow_with_the_nodes(tmp_path, use):
    per_node = []
    for count in (6, 24):
        nodes = Nodes(tmp_path / str(count), count)
        assert [(node.name, node.state) for node in use(nodes).nodes] == [(name, "succeeded") for name in nodes.names]
        per_node.append(sum(nodes.sizes) / count)
    assert per_node[1] < 1.05 * per_node[0]


@pytest.mark.parametrize("use", [listed, awaited])
def test_another_node_gives_the_ranks_when_the_first_knows_only_an_earlier_attempt(tmp_path, use):
    nodes = Nodes(tmp_path, 4)
    ranks = nodes.names[::-1]
    for name in ranks[1:-1]:
        nodes.finish(name, ranks, witnesses=3, attempt=1)
    info = use(nodes)
    assert (info.attempt, [node.name for node in info.nodes]) == (1, ranks)
    assert len(nodes.sizes) == 5


def test_a_job_is_listed_whole_without_its_first_node(tmp_path):
    nodes = Nodes(tmp_path, 4)
    nodes.away.add(nodes.names[0])
    info = listed(nodes)
    assert (info.state, [node.name for node in info.nodes]) == ("succeeded", nodes.names)


def test_the_merge_compares_each_block_with_only_a_few_others():
    comparisons = collections.Counter()

    class Time(float):
        def __lt__(self, other):
            comparisons[count] += 1
            return float(self) < float(other)

    for count in (16, 256):
        merge = _Merge(count, float("inf"))
        for reader in range(count):
            merge.put(reader, [LogBlock("", Time(turn * count + reader), b"") for turn in range(4)], done=True)
        assert [block.time for block in merge.take()] == list(range(4 * count))
    assert comparisons[256] / 256 < 3 * comparisons[16] / 16


def test_one_request_to_each_node_brings_a_short_jobs_output_and_end(syncset, monkeypatch):
    monkeypatch.setattr(first_output, "SHORT_JOB", 60.0)  # so that it is short on a busy machine too
    job = syncset.run(["sh", "-c", "echo one; sleep 0.1; echo two"], nodes="all")
    sent, send = [], Link.send
    monkeypatch.setattr(Link, "send", lambda link, request: sent.append(request.name) or send(link, request))
    assert sorted(line.text for line in job.logs(follow=True)) == ["one", "one", "two", "two"]
    assert job.wait().state == "succeeded"
    assert sent == ["read_log", "read_log"]
