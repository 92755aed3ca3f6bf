"""Some members of one job, each with a supervisor's own heartbeats and consensus, and no command to run.

It talks to benchmarks/groups/thousand.py in lines of JSON: it gets the job, prints its contacts, gets the others', and
then answers each order. When its input ends it prints what each member decided.
"""

import collections
import json
import resource
import sys
import time

from spin_agent.jobs.supervise.consensus import Consensus
from spin_agent.jobs.supervise.heartbeats import Heartbeats, raise_descriptor_limit
from spin_agent.jobs.supervise.part import Phase
from spin_agent.jobs.supervise.presence import CANDIDATES
from spin_agent.jobs.troubles import Troubles
from spin_agent.links.peers import Credentials
from spin_agent.shared.jobs import AttemptPlan, fault, outcome
from spin_agent.shared.rpc import in_background

_ROUND = 0.5  # seconds between the turns of members that share a process, as for an idle supervisor


class Member:
    def __init__(self, name, rules, credentials):
        self.name, self.rules, self.troubles = name, rules, Troubles()
        self.heartbeats = Heartbeats(credentials, "job", name, rules["members"], None, True, self.troubles)
        self.heard = set()
        self.endings = {}  # how its command ends in each attempt, once that is known

    def start(self, contacts):
        self.heartbeats.contacts = contacts
        plan = AttemptPlan(attempt=0, ranks=self.rules["members"], spares=[], port=1, delay=0, after=None)
        self.consensus = Consensus(self.rules, self.name, plan, time.monotonic(), lambda memory: True)

    def turn(self, timeout):
        """Return whether it has left."""
        consensus = self.consensus
        for status in self.heartbeats.wait(timeout):
            consensus.receive(status, time.monotonic())
            self.heard.add(status["sender"])
        ending = self.endings.get(consensus.plan["attempt"])
        if consensus.phase is Phase.ENDING or (consensus.phase is Phase.RUNNING and ending):
            consensus.part.exited(ending or outcome(143, consensus.part.halted_by), time.monotonic(), time.monotonic())
            consensus.part.cleared(time.monotonic())
        for member, status in consensus.advance(time.monotonic()):
            self.heartbeats.post(member, status)
        if consensus.may_leave():
            self.heartbeats.leave(1.0)
        return consensus.may_leave()


def run(members):
    """Members that share a process take turns, evenly spread, so that their messages arrive one by one."""
    staying, due = collections.deque(members), time.monotonic()
    while staying:
        member = staying.popleft()
        if len(members) > 1:
            due += _ROUND / len(members)
            time.sleep(max(due - time.monotonic(), 0))
        if not member.turn(0 if len(members) > 1 else _ROUND):
            staying.append(member)


def say(value):
    print(json.dumps(value), flush=True)


def main():
    job = json.loads(input())
    resource.setrlimit(resource.RLIMIT_NOFILE, (job["descriptors"], resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    if job["names"][0] in job["rules"]["members"][:CANDIDATES]:
        raise_descriptor_limit(len(job["rules"]["members"]))
    credentials = Credentials(job["pem"])
    members = [Member(name, job["rules"], credentials) for name in job["names"]]
    say({member.name: member.heartbeats.contact for member in members})

    contacts = json.loads(input())
    for member in members:
        member.start(contacts)
    thread = in_background(run, members)
    for order in map(json.loads, sys.stdin):
        if order == "count":
            say(len(members[0].heard))
            continue
        if order == "fail":
            members[-1].endings[0] = outcome(1, None, fault("exit", "exit", "exited with code 1"))
        elif order == "finish":
            for member in members:
                member.endings[1] = outcome(0)
        say([[member.consensus.plan["attempt"], member.consensus.phase.value] for member in members])
    thread.join()
    say(
        [
            [member.consensus.verdict["state"], len(member.consensus.verdict["nodes"]), member.troubles.all()]
            for member in members
        ]
    )


if __name__ == "__main__":
    main()
