"""One network namespace per host, each with a cable to a switch that has a namespace of its own.

Nothing is plugged into the machine's real network, so no traffic can leave.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

from . import processes
from .base import CONTROLLER, SYSTEM_PATH
from .waiting import wait_until

SWITCH = "switch"
SYSTEM_ENV = {"PATH": SYSTEM_PATH}


def run(*argv, input=""):
    result = subprocess.run(argv, input=input, env=SYSTEM_ENV, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{' '.join(map(str, argv))} exited with {result.returncode}: {result.stderr.strip()}")
    return result.stdout


class Network:
    def __init__(self, name, nodes):
        self._name = name
        self._nodes = nodes
        self._wire = None
        self.addresses = {CONTROLLER: "10.77.0.1"} | {
            node: f"10.77.{index // 200 + 1}.{index % 200 + 10}" for index, node in enumerate(nodes)
        }

    def namespace(self, host):
        return f"{self._name}-{host}"

    def enter(self, host):
        """The argv prefix that runs a program on the host's network, with mounts of its own."""
        return [shutil.which("ip", path=SYSTEM_PATH), "netns", "exec", self.namespace(host)]

    def pids(self, hosts):
        return processes.in_network_namespaces(map(self._handle, hosts))

    def build(self):
        run("ip", "-batch", "-", input="".join(f"netns add {self.namespace(h)}\n" for h in (SWITCH, *self.addresses)))
        cables = ["link add name br0 up type bridge"]
        for host in self.addresses:
            cables.append(f"link add name {host} up master br0 type veth peer name eth0 netns {self.namespace(host)}")
        self._ip(SWITCH, *cables)
        for host, address in self.addresses.items():
            self._ip(host, f"address add {address}/16 dev eth0", "link set dev eth0 up", "link set dev lo up")

    def limit(self, host, megabits):
        """What the host sends."""
        bucket = f"tbf rate {megabits}mbit burst 128k latency 200ms"
        run("tc", "-n", self.namespace(host), "qdisc", "add", "dev", "eth0", "root", *bucket.split())

    def delay(self, host, milliseconds, socket_path):
        """Splice a slow wire into one host's cable. It is in user space, as many kernels lack netem."""
        self._ip(
            SWITCH,
            "link add name br1 up type bridge",
            f"link set dev {host} master br1",
            "tuntap add dev near mode tap",
            "link set dev near master br1 up",
            "tuntap add dev far mode tap",
            "link set dev far master br0 up",
        )
        run(*self.enter(SWITCH), "vde_switch", "--daemon", "--hub", "--tap", "near", "--sock", socket_path)
        self._wire = subprocess.Popen(
            [*self.enter(SWITCH), "wirefilter", "-v", f"{socket_path}:tap://far", "-d", str(milliseconds)],
            env=SYSTEM_ENV,
            stdin=subprocess.PIPE,  # its console: it exits when that closes
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def await_links(self):
        def all_forwarding():
            return all(port["state"] == "forwarding" for port in json.loads(self._bridge("-json link show")))

        wait_until(all_forwarding, "the switch's ports to come up")

    def set_cable(self, host, *, connected):
        """Neither end notices: the link stays up and carries nothing."""
        self._bridge(f"link set dev {host} state {3 if connected else 0}")

    def partition(self, groups):
        """Let nodes reach only those of their own group. The nodes in no group form one more."""
        groups = [list(group) for group in groups]
        groups.append(sorted(set(self._nodes).difference(*groups)))
        members = ["{ " + ", ".join(f'"{node}"' for node in group) + " }" for group in groups if len(group) > 1]
        rules = [f"iifname {group} oifname {group} accept" for group in members]
        script = [
            "flush ruleset",
            "add table bridge cluster",
            "add chain bridge cluster peers { type filter hook forward priority 0; }",
            *(f"add rule bridge cluster peers {rule}" for rule in [*rules, 'iifname "node*" oifname "node*" drop']),
        ]
        run(*self.enter(SWITCH), "nft", "-f", "-", input="\n".join(script) + "\n")

    def sent(self, host):
        (link,) = json.loads(run("ip", "-n", self.namespace(host), "-json", "-stats", "link", "show", "dev", "eth0"))
        return link["stats64"]["tx"]["bytes"]

    def remove(self):
        processes.kill_all(lambda: self.pids([SWITCH]))
        if self._wire:
            self._wire.communicate()
        built = [host for host in (SWITCH, *self.addresses) if os.path.exists(self._handle(host))]
        run("ip", "-batch", "-", input="".join(f"netns delete {self.namespace(host)}\n" for host in built))

    def _handle(self, host):
        return Path("/run/netns", self.namespace(host))

    def _ip(self, host, *commands):
        run("ip", "-n", self.namespace(host), "-batch", "-", input="\n".join(commands) + "\n")

    def _bridge(self, arguments):
        return run("bridge", "-n", self.namespace(SWITCH), *arguments.split())
