import contextlib
import socket

import pytest

from spin_agent.jobs.supervise.rejoin.peering import Peering
from spin_agent.jobs.troubles import Troubles
from spin_agent.shared.frames import Frame
from spin_agent.shared.rpc import Channel


@pytest.mark.parametrize("token", ["right", "wrong", "", "rïght", None, ["right"]])
def test_only_a_caller_with_the_jobs_token_gets_its_secrets(token):
    spec, params = {"members": ["a", "b"], "token": "right"}, {"name": "a", "secrets": {"KEY": "value"}}
    request = {"op": "meet", "args": {"token": token, "member": "b", "moved": None, "wants_secrets": True}}
    ours, theirs = socket.socketpair()
    passed_on = []
    with theirs, contextlib.closing(Channel(ours)) as channel:
        Peering(spec, params, "", "", {}, Troubles()).answer(
            lambda *call: passed_on.append(call), theirs, Frame(request)
        )
        assert bool(passed_on) == (token != "right")
        assert passed_on or channel.receive().header["secrets"] == params["secrets"]
