import contextlib
import socket

import pytest

from spin_agent.jobs.supervise.rejoin.peering import Peering
from spin_agent.jobs.troubles import Troubles
from spin_agent.shared.rpc import Channel, request, result_of


@pytest.mark.parametrize("token", ["right", "wrong", "", "rïght", None, ["right"]])
def test_only_a_caller_with_the_jobs_token_gets_its_secrets(token):
    spec, params = {"members": ["a", "b"], "token": "right"}, {"name": "a", "secrets": {"KEY": "value"}}
    peering, passed_on = Peering(spec, params, "", "", {}, Troubles()), []
    meet = request(1, "meet", {"token": token, "member": "b", "moved": None, "wants_secrets": True})
    ours, theirs = socket.socketpair()
    with theirs, contextlib.closing(Channel(ours)) as channel:
        peering.answer(lambda *call: passed_on.append(call), theirs, meet)
        assert bool(passed_on) == (token != "right")
        assert passed_on or result_of(channel.receive()).header["secrets"] == params["secrets"]
