"""What a supervisor works with, and how it gets that: from the agent at a job's start, or from the record later."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Callable

from spin_agent.jobs import membership
from spin_agent.jobs.folder import JobFolder, first_state
from spin_agent.jobs.run.runner import Runner
from spin_agent.jobs.supervise.heartbeats import Heartbeats, raise_descriptor_limit
from spin_agent.jobs.supervise.memory import Revival
from spin_agent.jobs.supervise.presence import CANDIDATES
from spin_agent.jobs.supervise.rejoin.peering import Peering
from spin_agent.jobs.supervise.resources import Resources
from spin_agent.jobs.troubles import Troubles
from spin_agent.links import peers
from spin_agent.shared.jobs import Contact, Login, NodeParams, Spec, State, may_rejoin

if TYPE_CHECKING:
    from spin_agent.jobs.supervise.rejoin.readiness import Readiness


class Member:
    def __init__(
        self,
        folder: JobFolder,
        resources: Resources,
        spec: Spec,
        params: NodeParams,
        workspace: str,
        cwd: str,
        port: int | None = None,
    ) -> None:
        """`port` is where the peers knew this member before."""
        self.folder, self.resources, self.spec, self.params = folder, resources, spec, params
        self.name, self._workspace = params["name"], workspace
        self.troubles = troubles = Troubles()
        self.heartbeats: Heartbeats | None = None  # only if it has peers
        self.peering: Peering | None = None  # only in a job that a member may come back to
        self.readiness: Readiness | None = None  # only in a successor
        members = spec["members"]
        if params["pem"] and self.name not in members[CANDIDATES : spec["size"]]:  # it may become the coordinator
            login = params["login"] or Login(env={}, limits={}, umask=None, definitions="", warnings=[])
            # Only the supervisor needs the raised limit. The command keeps the original one.
            params["login"] = {**login, "limits": {**raise_descriptor_limit(len(members)), **login["limits"]}}
        stacks_file = f"{resources.socket_path}.stacks"
        self.runner = Runner(spec, params, folder, workspace, cwd, stacks_file, resources.pipe, troubles)
        if params["pem"]:
            credentials = peers.credentials(params["pem"])
            self.heartbeats = heartbeats = Heartbeats(
                credentials, spec["id"], self.name, members, spec["peer_ports"], spec["loopback"], troubles, port
            )
            if checkpoints := self.runner.checkpoints:
                checkpoints.connect(credentials, lambda: {**heartbeats.contacts, self.name: heartbeats.contact})
                heartbeats.on_call = checkpoints.answer

    @classmethod
    def from_record(cls, folder: JobFolder, resources: Resources, workspace: str, kept: dict[str, Any]) -> Member:
        """`kept` are the parameters that the last supervisor handed over."""
        from spin_agent.jobs.supervise.rejoin.readiness import folder_of  # here, since the first one does not need it

        spec, own = folder.spec(), membership.read(folder.path)
        assert own, "a member without one gets no successor"
        params = own["params"]
        params.update(kept)  # type: ignore[typeddict-item]
        spec["master_addresses"] = own["master_addresses"]
        known_as = own["contacts"].get(params["name"])
        port = known_as["port"] if known_as else None
        member = cls(folder, resources, spec, params, workspace, folder_of(spec, workspace), port)
        member._meet_peers(own)
        return member

    @property
    def contact(self) -> Contact | None:
        contact, address = self.heartbeats.contact if self.heartbeats else None, self.params["address"]
        return {**contact, "addresses": [address]} if contact and address and not self.spec["loopback"] else contact

    def join(self, contacts: dict[str, Contact], in_allocation: bool) -> State:
        """Become a member of a job that is starting. Return its first record."""
        spec = self.spec
        if self.heartbeats:
            self.heartbeats.contacts = contacts
        if may_rejoin(spec):
            if contact := self.contact:
                contacts[self.name] = contact
            own = membership.new(self.params, contacts, spec["master_addresses"], in_allocation)
            with self.troubles.noting("it cannot come back after a reboot"):
                membership.write(self.folder.path, own)
            self._meet_peers(own)
        return first_state(spec, self.name, self._workspace, self.runner.marker, self.resources.socket_path)

    def rejoin(self, earlier: State, on_change: Callable[[], object]) -> tuple[State, Revival]:
        """Take the place of a dead supervisor. `on_change` is called whenever the member lacks something else."""
        from spin_agent.jobs.supervise.rejoin import readiness, revival

        assert self.peering, "only a member from the record rejoins"
        state = revival.next_state(earlier, self.folder, self.runner.marker, self.resources.socket_path)
        self.runner.log_sizes.update(state["log_sizes"])
        if self.runner.checkpoints:
            self.runner.checkpoints.notices.hear(earlier["saves"])
        claim, handover = self.resources.claim, self.resources.handover
        self.readiness = readiness.Readiness(
            self.spec,
            self.params,
            claim,
            handover,
            self._workspace,
            self.runner,
            self.peering,
            self.troubles,
            on_change,
        )
        if contact := self.contact:
            self.peering.announce(contact)
        return state, revival.revival_of(state, self.folder, self.peering.membership)

    def _meet_peers(self, own: membership.Membership) -> None:
        self.resources.handover.leave(self.params, self.resources.claim)
        self.peering = Peering(self.spec, self.params, self.folder.path, self._workspace, own, self.troubles)
        if heartbeats := self.heartbeats:
            heartbeats.contacts = own["contacts"]
            heartbeats.on_call = functools.partial(self.peering.answer, heartbeats.on_call)
