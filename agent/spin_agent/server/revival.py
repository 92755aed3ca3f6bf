"""Starting an agent with no controller, so that the work that waits on this node goes on."""

from __future__ import annotations

import contextlib
import time

from spin_agent.jobs import keepalive
from spin_agent.server import bridge
from spin_agent.shared.frames import Frame
from spin_agent.shared.operations import start
from spin_agent.shared.paths import NodePaths
from spin_agent.shared.rpc import Channel, request

_PAUSE = 0.2  # for the last agent to finish dying; it also slows down one that crashes again and again


def main(node: str, home: str, state: str, memory: str | None = None) -> None:
    supplies = keepalive.left_behind(int(memory)) if memory else {}
    time.sleep(_PAUSE)
    with contextlib.closing(Channel(bridge.connect(NodePaths(node, home, state)))) as agent:
        call = start.resupply(supplies=supplies)
        agent.send(request(0, call.name, call.arguments))
        reply = Frame({})
        while "id" not in reply.header:  # the greeting, and heartbeats
            reply = agent.receive()
