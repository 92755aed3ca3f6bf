"""What a job of 1,000 nodes costs its coordinator. The members share a few processes, and use real sockets."""

import contextlib
import json
import re
import subprocess
import sys
import time

import psutil

from spin.transport.credentials import make_credentials
from spin_agent.jobs.supervise.presence import CANDIDATES
from spin_agent.shared.jobs import Rules

from .. import usage
from ..lab import PROGRAMS
from ..registry import benchmark
from ..rows import MB, Row, at_most
from ..sampling import check, interleave

MEMBERS, MEMBERS_PER_PROCESS = 1000, 125
DESCRIPTORS = 1024  # the soft limit that every process starts with
_PACKET_HEADERS = 66  # Ethernet, IP and TCP
_WINDOW = 10.0
_TIMEOUT = 120.0  # also `lost_after`, since all the members share this machine's cores; they beat each second anyway


class Members:
    """One process of programs/members.py."""

    def __init__(self, stack, job):
        argv = [sys.executable, PROGRAMS / "members.py"]
        self.process = stack.enter_context(
            subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True)
        )
        stack.callback(self.process.kill)
        self.tell(job)

    def tell(self, value):
        print(json.dumps(value), file=self.process.stdin, flush=True)

    def hear(self):
        return json.loads(self.process.stdout.readline())

    def ask(self, order):
        self.tell(order)
        return self.hear()


@benchmark("coordinator", repeats=3)
def coordinator(settings):
    """The coordinator's traffic and CPU among 1,000 supervisors, which then restart once and agree on a verdict."""
    names = [f"node{number:04}" for number in range(max(MEMBERS // settings.shrink, 2))]
    with contextlib.ExitStack() as stack:
        groups = start(stack, names)
        pid = groups[0].process.pid
        wait_for(lambda: groups[0].ask("count") == len(names) - 1, "the coordinator to hear every member")
        to_connect = usage.cpu_seconds(pid)
        (samples,) = interleave(settings.repeats, lambda: rates(pid))
        check(len(traffic(pid)) == len(names) - 1, "there is not one connection to each member")
        descriptors = psutil.Process(pid).num_fds()
        check(all_are(groups, 0, "running"), "a member was lost")

        sent, used = sum(traffic(pid)), usage.cpu_seconds(pid)
        groups[-1].ask("fail")
        wait_for(lambda: all_are(groups, 1, "running"), "the restart")
        sent, used = sum(traffic(pid)) - sent, usage.cpu_seconds(pid) - used

        for group in groups:
            group.ask("finish")
            group.process.stdin.close()
        verdicts = [verdict for group in groups for verdict in group.hear()]
        check(verdicts == [["succeeded", len(names), []]] * len(names), "the members did not all see the job succeed")
    work = f"the coordinator of {len(names):,} supervisors"
    megabytes, shares = zip(*samples, strict=True)
    yield Row(f"{work}: traffic both ways, with packet headers", "MB/s", megabytes, target=at_most(1))
    yield Row(f"{work}: CPU", "% of a core", shares, target=at_most(50))
    yield Row(f"{work}: CPU to start and connect", "s", [to_connect], target=at_most(12))  # the default lost_after
    yield Row(f"{work}: open files", "files", [descriptors])
    yield Row(f"{work}: traffic from a failure until all run again", "MB", [sent / MB])
    yield Row(f"{work}: CPU from a failure until all run again", "s", [used])


def start(stack, names):
    """The coordinator has a process to itself, so that what it uses can be told apart."""
    rules = Rules(
        members=names,
        grace=30,
        timeout=None,
        stall_timeout=3600,
        hang_timeout=None,
        lost_after=_TIMEOUT,
        silence_limit=_TIMEOUT,
        rejoin_within=0,
        restarts=1,
        keep_going=False,
        on_end=None,
    )
    job = {"rules": rules, "pem": make_credentials(), "descriptors": DESCRIPTORS}
    shares = [names[:1], names[1:CANDIDATES]]
    shares += [names[at : at + MEMBERS_PER_PROCESS] for at in range(CANDIDATES, len(names), MEMBERS_PER_PROCESS)]
    groups = [Members(stack, job | {"names": share}) for share in shares]
    contacts = {name: contact for group in groups for name, contact in group.hear().items()}
    for number, group in enumerate(groups):
        group.tell(contacts if number < 2 else {name: contacts[name] for name in names[:CANDIDATES]})
    return groups


def rates(pid):
    sent, used, began = sum(traffic(pid)), usage.cpu_seconds(pid), time.monotonic()
    time.sleep(_WINDOW)
    sent, used, seconds = sum(traffic(pid)) - sent, usage.cpu_seconds(pid) - used, time.monotonic() - began
    check(sent > 0, "no heartbeats were sent")
    return sent / MB / seconds, 100 * used / seconds


def traffic(pid):
    """The bytes that each of a process's connections has carried, by the kernel's count."""
    table = subprocess.run(["ss", "-HOtinp", "state", "established"], capture_output=True, text=True, check=True).stdout
    weights = {"bytes_sent": 1, "bytes_received": 1, "segs_out": _PACKET_HEADERS, "segs_in": _PACKET_HEADERS}
    return [
        sum(weights.get(name, 0) * int(count) for name, count in re.findall(r" (\w+):(\d+)", line))
        for line in table.splitlines()
        if f"pid={pid}," in line
    ]


def all_are(groups, attempt, phase):
    return all(standing == [attempt, phase] for group in groups for standing in group.ask("report"))


def wait_for(condition, what):
    deadline = time.monotonic() + _TIMEOUT
    while not condition():
        check(time.monotonic() < deadline, f"waited {_TIMEOUT:g} s for {what}")
        time.sleep(0.5)
