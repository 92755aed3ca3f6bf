"""What a successor makes of the record that it finds."""

from __future__ import annotations

import time

from spin_agent.jobs.folder import JobFolder, this_process
from spin_agent.jobs.membership import Membership, began_on_end
from spin_agent.jobs.output import log
from spin_agent.jobs.supervise.memory import Revival
from spin_agent.shared import verdict
from spin_agent.shared.jobs import State


def next_state(earlier: State, folder: JobFolder, marker: str, socket_path: str) -> State:
    found = {str(number): log.end(folder.attempt(number)) for number in folder.attempts()}
    return {
        **earlier,
        "supervisor": this_process(),
        "marker": marker,
        "socket": socket_path,
        "incarnation": max(earlier["incarnation"] + 1, int(time.time() * 1000)),  # higher even after a lost disk
        "log_sizes": {number: max(size, earlier["log_sizes"].get(number, 0)) for number, size in found.items()},
        "waiting_for": None,
        "lacks": "supervisor",
    }


def revival_of(state: State, folder: JobFolder, membership: Membership) -> Revival:
    return Revival(
        incarnation=state["incarnation"],
        memory=state["memory"],
        outcome=state["outcome"] or verdict.lost("its supervisor was gone"),
        elapsed=max(time.time() - state["started"], 0.0),
        lost_record=membership["lost_record"] and state["memory"] is None,
        began_on_end=began_on_end(folder.path),
    )
