"""Supervisors' links on real sockets, and how their messages grow with the job."""

import json
import re
import resource
import socket
import subprocess
import sys

import psutil
import pytest

from spin.transport.credentials import make_credentials
from spin_agent.jobs.supervise import heartbeats
from spin_agent.jobs.supervise.consensus import Consensus
from spin_agent.jobs.supervise.heartbeats import Heartbeats
from spin_agent.jobs.troubles import Troubles
from spin_agent.links.peers import Credentials
from spin_agent.shared.jobs import AttemptPlan
from tests.agent.jobs.supervise.simulation import Simulation
from tests.cluster import LocalCluster, wait_until
from tests.world import SPINCTL

NAMES = ["n0", "n1", "n2"]


@pytest.fixture
def links():
    credentials = Credentials(make_credentials())
    made = [Heartbeats(credentials, "job", name, NAMES, None, True, Troubles()) for name in NAMES]
    for link in made:
        link.contacts = {name: other.contact for name, other in zip(NAMES, made, strict=True)}
    return made


def status_of(name):
    plan = AttemptPlan(attempt=0, ranks=NAMES, spares=[], port=1, delay=0, after=None)
    return Consensus(Simulation(0, 3).rules, name, plan, 0, lambda memory: True).advance(0)[0][1]


def exchange(links, *pairs):
    """Keep sending, as supervisors do, until each (sender, receiver) has been heard. Return all that were."""
    heard = set()

    def turn():
        for sender, receiver in pairs:
            links[sender].post(NAMES[receiver], status_of(NAMES[sender]))
        for number, link in enumerate(links):
            heard.update((NAMES.index(status["sender"]), number) for status in link.wait(0))
        return heard >= set(pairs)

    wait_until(turn, "the statuses")
    return heard


def callers_of(link):
    ends = psutil.Process().net_connections()
    return [end for end in ends if end.laddr.port == link.contact["port"] and end.status == "ESTABLISHED"]


def test_one_connection_carries_both_ways_and_only_the_caller_needs_a_contact(links):
    links[0].contacts = {}
    exchange(links, (0, 1), (1, 0))
    assert [len(callers_of(link)) for link in links] == [1, 0, 0]


def test_an_earlier_member_calls_if_it_is_not_called(links):
    links[1].contacts = {}
    exchange(links, (0, 1), (1, 0))
    assert [len(callers_of(link)) for link in links] == [0, 1, 0]


def test_a_broken_connection_is_replaced(links):
    exchange(links, (1, 0))
    [before] = callers_of(links[0])
    with socket.fromfd(before.fd, socket.AF_INET, socket.SOCK_STREAM) as end:
        end.shutdown(socket.SHUT_RDWR)
    exchange(links, (0, 1), (1, 0))
    [after] = callers_of(links[0])
    assert after.raddr != before.raddr


def test_an_address_that_leads_to_another_member_is_given_nothing(links):
    links[2].contacts["n0"] = links[0].contact | {"port": links[1].contact["port"]}
    for _ in range(5):
        links[2].post("n0", status_of("n2"))
        assert exchange(links, (1, 0)) == {(1, 0)}


def test_a_member_that_refuses_where_it_was_is_reported_and_found_again_on_its_old_port(monkeypatch):
    def link(name, port=None):
        return Heartbeats(credentials, "job", name, NAMES, None, True, Troubles(), port)

    def refusals():
        for name in ("n0", "n2"):
            caller.post(name, status_of("n1"))
        caller.wait(0)
        return caller.refusals()

    monkeypatch.setattr(heartbeats, "_REFUSED_FOR", 0.5)
    monkeypatch.setattr(heartbeats, "_WAIT_FOR_CALL", 0)
    credentials = Credentials(make_credentials())
    first, caller, stranger = map(link, NAMES)
    caller.contacts = {"n0": first.contact, "n2": stranger.contact}
    exchange([first, caller], (1, 0))
    ports = first.contact["port"], stranger.contact["port"]  # it has never reached n2, so that may be a firewall
    for end in [end for end in psutil.Process().net_connections() if end.laddr.port in ports]:
        with socket.fromfd(end.fd, socket.AF_INET, socket.SOCK_STREAM) as same:
            same.shutdown(socket.SHUT_RDWR)
    assert wait_until(refusals, "the refusal") == {"n0"}
    exchange([link("n0", ports[0]), caller], (1, 0))
    assert caller.refusals() == set()


def test_no_message_grows_with_the_job():
    def longest(ranks):
        sizes = []

        class Measured(Consensus):
            def receive(self, status, now):
                sizes.append(len(json.dumps(status)))
                super().receive(status, now)

        job = Simulation(0, ranks, 1, restarts=1, work=10, loss=0, consensus=Measured)
        job.at(2, job.crash, "n1")
        assert [found["state"] for found in job.run(until=200).verdicts()] == ["succeeded"] * ranks
        return max(sizes)

    assert longest(100) < longest(4) + 50


def test_the_descriptor_limit_is_raised_as_far_as_it_may_be_or_the_job_is_refused():
    def attempt(hard):
        code = "from spin_agent.jobs.supervise.heartbeats import *; print(raise_descriptor_limit(1000), end=' ');"
        return subprocess.run(
            [sys.executable, "-c", f"{code} print(resource.getrlimit(resource.RLIMIT_NOFILE))"],
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard)),
            capture_output=True,
            text=True,
            check=False,
        )

    assert attempt(1024).stdout == "{'RLIMIT_NOFILE': [256, 1024]} (1024, 1024)\n"
    assert "supervising 1000 nodes takes 1024 open files, and the limit is 512" in attempt(512).stderr


def test_the_job_does_not_get_its_supervisors_raised_limit(own_world):
    world = own_world(2, kind=LocalCluster)
    report = "ulimit -n; grep 'open files' /proc/$PPID/limits"
    script = 'ulimit -Sn 200; exec "$0" run myset --all -- sh -c "$1"'
    lines = world.program(["sh", "-c", script, SPINCTL, report]).stdout.splitlines()
    job, supervisor = (int(re.findall(r" (\d+)", line)[0]) for line in lines if line.startswith("[node0]"))
    assert job < supervisor
