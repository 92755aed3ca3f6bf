"""A spare that does not answer holds a push up only briefly."""

import contextlib
import dataclasses
import socket
import threading

import pytest

from spin import SyncSet
from spin.sync import push
from spin.transport.link import Link
from spin_agent.shared.rpc import Channel
from tests.cluster import wait_until
from tests.sync.files import contents


@pytest.mark.parametrize("silent", ["its login", "its warm connection"])
def test_a_silent_spare_is_left_out_and_catches_up_when_it_is_back(local_world, syncset, monkeypatch, caplog, silent):
    local_world.write({"a": "1"})
    syncset.push()
    first, spare = syncset.config.nodes
    monkeypatch.setattr(push, "SPARE_TIMEOUT", 0.1)
    with contextlib.ExitStack() as stack:
        settings = dataclasses.replace(syncset.config, nodes=(first,), spares=(spare,))
        fresh = stack.enter_context(SyncSet(settings, syncset.project))
        transport, is_back = fresh._context.connections.transport, threading.Event()
        stack.callback(is_back.set)
        connect_warm = transport.connect_warm
        near, far = map(stack.enter_context, socket.socketpair())

        def connect_silently(node):
            if node == spare and not is_back.is_set():
                if silent == "its warm connection":
                    return Link(node.name, Channel(near))
                is_back.wait()
            return connect_warm(node)

        monkeypatch.setattr(transport, "connect_warm", connect_silently)
        local_world.write({"a": "2"})
        assert [node.name for node in fresh.push().nodes] == ["node0"]
        assert "the spare node1 is left out: it does not answer" in caplog.text

        is_back.set()
        far.close()
        wait_until(lambda: len(fresh.push().nodes) == 2, "the spare to take a push")
        assert contents(local_world.workspace("node1")) == {"a": b"2"}
