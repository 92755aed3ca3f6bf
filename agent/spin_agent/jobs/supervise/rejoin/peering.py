"""What the supervisors of a job ask each other when one has come back: where it is now, the secrets, and the code.

These calls arrive on the heartbeats' port, and so need the set's key. They also need the job's token, since the set's
other nodes have that key too.
"""

from __future__ import annotations

import contextlib
import hmac
import socket
import threading
import time
from typing import Any, Callable, Mapping

from spin_agent.jobs import membership as memberships
from spin_agent.jobs.membership import Membership
from spin_agent.jobs.supervise import shapes
from spin_agent.jobs.troubles import Troubles
from spin_agent.links import peers
from spin_agent.shared.errors import AgentError
from spin_agent.shared.frames import Frame
from spin_agent.shared.jobs import Contact, NodeParams, Spec
from spin_agent.shared.operations.outages import Whereabouts
from spin_agent.shared.rpc import Channel, Handlers, answer, in_background, serve_in_order
from spin_agent.system import network

_TIMEOUT, _IDLE_LIMIT, _LONGEST_PAUSE = 10.0, 600.0, 30.0
_WHEREABOUTS = {"contact": {"name": str, "addresses": list, "port": int}, "master_address": str}


class Peering:
    def __init__(
        self, spec: Spec, params: NodeParams, folder: str, workspace: str, membership: Membership, troubles: Troubles
    ) -> None:
        """It keeps the membership's contacts and master addresses up to date, in place and on disk."""
        self.moved: Whereabouts | None = None  # this member's, if the others must be told
        self._spec, self._params, self._folder, self._workspace = spec, params, folder, workspace
        self.membership, self._troubles = membership, troubles
        self._me = params["name"]
        self._lock = threading.Lock()
        self._offer: Handlers | None = None

    @property
    def others(self) -> list[Contact]:
        contacts = self.membership["contacts"]
        return [contacts[member] for member in self._spec["members"] if member != self._me and contacts.get(member)]

    def announce(self, contact: Contact) -> None:
        """If the members know this one by another contact, tell each of them, however long it takes to come back."""
        membership = self.membership
        if contact != membership["contacts"].get(self._me) or membership["has_moved"]:
            membership["has_moved"] = True
            self.moved = Whereabouts(contact=contact, master_address=self._master_address(contact))
            self._note({self._me: self.moved})
            in_background(self._tell_all)

    def learn(self, moved: Mapping[str, Whereabouts]) -> None:
        self._note(
            {member: moved[member] for member in self._spec["members"] if member in moved and member != self._me}
        )

    def fetch_secrets(self) -> dict[str, str] | None:
        for contact in self.others:
            reply = self._meet(contact, wants_secrets=True)
            if reply and reply["secrets"].keys() == set(self._spec["secrets"]):
                return dict(reply["secrets"])
        return None

    def answer(self, otherwise: Callable[[socket.socket, Frame], object], sock: socket.socket, request: Frame) -> None:
        """Take a call from the heartbeats' thread."""
        arguments = request.header.get("args")
        token = arguments.get("token") if isinstance(arguments, dict) else None
        if isinstance(token, str) and hmac.compare_digest(ascii(token), ascii(self._spec["token"])):
            in_background(self._serve, sock, request)
        else:
            otherwise(sock, request)

    def _note(self, moved: Mapping[str, Whereabouts]) -> None:
        with self._lock:
            contacts = self.membership["contacts"]
            news = {member: where for member, where in moved.items() if contacts.get(member) != where["contact"]}
            for member, where in news.items():
                contacts[member] = where["contact"]
                self.membership["master_addresses"][member] = where["master_address"]
            if news and memberships.exists(self._folder):
                with self._troubles.noting("a node's new address could not be stored"):
                    memberships.write(self._folder, self.membership)

    def _master_address(self, contact: Contact) -> str:
        """The tested address if this node still has it. Else the one from which it reaches another tested one."""
        tested = self.membership["master_addresses"]
        if tested.get(self._me) in (*contact["addresses"], network.LOOPBACK):
            return tested[self._me]
        towards = (network.source_towards(address) for member, address in tested.items() if member != self._me)
        usable = (address for address in towards if address in contact["addresses"])
        return next(usable, None) or [*contact["addresses"], network.LOOPBACK][0]

    def _tell_all(self) -> None:
        told: set[str] = set()
        pause = 1.0
        while untold := [contact for contact in self.others if contact["name"] not in told]:
            told.update(contact["name"] for contact in untold if self._meet(contact, wants_secrets=False))
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _meet(self, contact: Contact, wants_secrets: bool) -> dict[str, Any] | None:
        credentials = peers.credentials(self._params["pem"] or "")
        with contextlib.suppress(OSError, AgentError, RuntimeError):
            with contextlib.closing(peers.dial(credentials, contact, _TIMEOUT)) as channel:
                reply = channel.call(
                    "meet", token=self._spec["token"], member=self._me, moved=self.moved, wants_secrets=wants_secrets
                ).header
            shapes.check(reply, {"secrets": dict})
            return reply
        return None

    def _serve(self, sock: socket.socket, request: Frame) -> None:
        sock.settimeout(_IDLE_LIMIT)
        handlers = {"meet": self._met} if request.header["op"] == "meet" else self._code()
        with contextlib.closing(Channel(sock)) as channel, contextlib.suppress(OSError):
            channel.send(answer(handlers, request))
            serve_in_order(channel, handlers)

    def _met(self, token: str, member: str, moved: Whereabouts | None, wants_secrets: bool) -> dict[str, Any]:
        if member not in self._spec["members"]:
            raise AgentError("that node is no member of this job")
        if moved:
            shapes.check(moved, _WHEREABOUTS)
            self.learn({member: moved})
        return {"secrets": self._params["secrets"] if wants_secrets else {}}

    def _code(self) -> Handlers:
        from spin_agent.jobs.supervise.rejoin.code import CodeOffer  # here, since few jobs ever need it

        self._offer = self._offer or CodeOffer(self._spec, self._workspace).handlers()
        return self._offer
