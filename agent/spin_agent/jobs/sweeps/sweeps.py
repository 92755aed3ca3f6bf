"""All the sweeps that this agent has. One thread keeps them in touch with their members, and one looks for room."""

from __future__ import annotations

import collections
import contextlib
import hmac
import sys
import threading
import time
from typing import Any, Callable, Iterator, Mapping

from spin_agent.jobs import lease
from spin_agent.jobs.folder import is_alive, this_process
from spin_agent.jobs.submit import isolation, queue_records
from spin_agent.jobs.submit.service import StartService
from spin_agent.jobs.supervise import shapes
from spin_agent.jobs.sweeps.driver import Driver, Host
from spin_agent.jobs.sweeps.folder import Membership, SweepFolder, all_sweeps
from spin_agent.jobs.sweeps.member import Status
from spin_agent.jobs.sweeps.room import Room
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import Contact
from spin_agent.shared.operations.outages import Supplies
from spin_agent.shared.rpc import in_background
from spin_agent.sync.workspace import Workspace

_TICK = 0.1
_LINGER = 5.0  # seconds for which a sweep at rest stays in memory, since the members' last calls are still to come
_CONTACT = {"name": str, "addresses": list, "port": int}


class Sweeps:
    def __init__(self, start: StartService) -> None:
        self.lock = threading.Condition()
        self.drivers: dict[str, Driver] = {}
        self._start, self._node_paths = start, start.node_paths
        self._host = Host(start.node_paths, self.lock, start.submit)
        self._room = Room(start.node_paths, start.jobs.queue)
        self._contacts: dict[object, dict[str, Contact]] = {}  # by the members' credentials
        self._resting: dict[str, float] = {}  # since when
        self._loops: set[Callable[[], None]] = set()

    def is_idle(self) -> bool:
        return all(driver.is_at_rest for driver in list(self.drivers.values()))

    def adopt_all(self) -> None:
        """Take over the sweeps whose agent has died."""
        for folder in all_sweeps(self._node_paths):
            if folder.exists() and not folder.at_rest():
                with _logging_errors(), self.lock:
                    self.get(folder.id)

    def get(self, sweep: str, contacts: Mapping[str, Contact] | None = None) -> Driver | None:
        """None if another version's agent has it, or if it was left behind by a Slurm allocation."""
        if sweep not in self.drivers:
            folder = SweepFolder(self._node_paths, sweep)
            if not (membership := self._take(folder)):
                return None
            known = self._contacts.setdefault(membership["params"]["pem"], {})
            known.update({**membership["contacts"], **known})
            driver = Driver(self._host, folder, membership, known)
            self._listen(driver)
            self.drivers[sweep] = driver
            self._start.jobs.keepalive.hold(held_as(sweep), None)
            self._run(self._keep_in_touch)
            self._run(self._look_for_room)
        self._learn(self.drivers[sweep], contacts or {})
        return self.drivers[sweep]

    def supply(self, driver: Driver, supplies: Supplies) -> None:
        driver.supplies = supplies
        self._start.jobs.keepalive.hold(held_as(driver.folder.id), supplies)

    def answer(self, sweep: str, sender: Contact, status: Status, token: str, wants_secrets: bool) -> dict[str, Any]:
        shapes.check(sender, _CONTACT)
        with self.lock:
            driver = self.get(sweep)
            # Every node of the set has the peer credentials, but only a member has the token.
            if not (driver and hmac.compare_digest(token, driver.spec["token"])):
                raise AgentError("this agent does not have that sweep, or the caller is no member of it")
            self._learn(driver, {sender["name"]: sender})
            return driver.answer(sender["name"], status, wants_secrets)

    def forget(self, sweep: str) -> None:
        self.drivers.pop(sweep, None)
        self._resting.pop(sweep, None)
        self._start.jobs.keepalive.release(held_as(sweep))
        lease.remove(self._node_paths.jobs, sweep)

    def _take(self, folder: SweepFolder) -> Membership | None:
        with queue_records.adopting(self._node_paths):
            membership, me = folder.membership(), this_process()
            if tuple(membership["holder"]) != me:
                has_moved = not queue_records.may_adopt(self._node_paths, membership["holder"][0])
                if has_moved or (is_alive(membership["holder"]) and not folder.at_rest()):
                    return None
                membership["holder"] = me
                folder.write("membership", membership)
            folder.wake()
            return membership

    def _listen(self, driver: Driver) -> None:
        """On the port that the others know, if that is free. Otherwise they learn the new one from its calls."""
        params, spec = driver.membership["params"], driver.spec
        if params["pem"]:
            port = driver.contacts[params["name"]]["port"]
            own = self._start.peers.listen_again(params["pem"], spec["peer_ports"], spec["loopback"], port)
            addresses = [params["address"]] if params["address"] and not spec["loopback"] else own["addresses"]
            driver.contacts[params["name"]] = Contact(name=own["name"], addresses=addresses, port=own["port"])

    def _learn(self, driver: Driver, contacts: Mapping[str, Contact]) -> None:
        membership = driver.membership
        driver.contacts.update({name: one for name, one in contacts.items() if name != membership["params"]["name"]})
        if any(driver.contacts[name]["port"] != one["port"] for name, one in membership["contacts"].items()):
            membership["contacts"] = {name: driver.contacts[name] for name in membership["contacts"]}
            with contextlib.suppress(OSError):
                driver.folder.write("membership", membership)

    def _run(self, step: Callable[[], None]) -> None:
        def loop() -> None:
            while True:
                with _logging_errors():
                    step()
                time.sleep(_TICK)
                with self.lock:
                    if not self.drivers:
                        self._loops.remove(step)
                        return

        if step not in self._loops:
            in_background(loop)
            self._loops.add(step)

    def _keep_in_touch(self) -> None:
        with self.lock:
            for sweep, driver in [
                item for item in self.drivers.items() if item[1].is_busy or not item[1].ledger.is_placing
            ]:
                with _logging_errors():
                    if driver.is_busy:
                        self._heed_order_on_disk(driver)
                        driver.step()
                    if not driver.is_at_rest:
                        self._resting.pop(sweep, None)
                    elif time.monotonic() - self._resting.setdefault(sweep, time.monotonic()) > _LINGER:
                        self._put_to_rest(driver)

    def _heed_order_on_disk(self, driver: Driver) -> None:
        """That is how an agent of another version passes one on."""
        if (order := driver.folder.order(driver.spec)) != driver.order:
            driver.take_order(order)

    def _put_to_rest(self, driver: Driver) -> None:
        with contextlib.suppress(OSError):  # then the next agent reads the journal
            driver.folder.rest(driver.spec, driver.summary())
        if driver.definition["kind"] == "job":  # its own folder has the code by now
            isolation.unfreeze(Workspace(self._node_paths.resolve(driver.spec["workdir"])), driver.folder.id)
        self.forget(driver.folder.id)

    def _look_for_room(self) -> None:
        with self.lock:
            drivers = sorted(self.drivers.values(), key=lambda driver: (driver.spec["submitted"], driver.folder.id))
            by_id = {driver.folder.id: driver for driver in drivers}
            wants = []
            ahead: collections.Counter[object] = collections.Counter()
            for driver in drivers:  # of a thousand queued jobs, only as many as there are devices can get one
                if ahead[driver.demand] < len(driver.membership["devices"]) and (want := driver.want()).runs:
                    wants.append(want)
                    ahead[driver.demand] += 1

        def env_of(sweep: str) -> dict[str, str]:
            supplies = by_id[sweep].supplies
            return {**self._start.login.get(supplies and supplies["base_env"]), **by_id[sweep].spec["env"]}

        capacities = self._room.capacities(wants, env_of) if wants else {}
        with self.lock:
            for sweep, driver in by_id.items():
                if driver.capacity != capacities.get(sweep, 0) and sweep in self.drivers:
                    self._heed_order_on_disk(driver)
                    driver.capacity = capacities.get(sweep, 0)
                    driver.step()


def held_as(sweep: str) -> str:
    """Its name with the keepalive, where a job that was queued for any nodes also has its own."""
    return f"sweep {sweep}"


_logged: set[str] = set()


@contextlib.contextmanager
def _logging_errors() -> Iterator[None]:
    """One sweep's trouble must not end the others. It is written to agent.log, once."""
    try:
        yield
    except Exception as error:
        if repr(error) not in _logged:
            _logged.add(repr(error))
            sys.excepthook(type(error), error, error.__traceback__)
