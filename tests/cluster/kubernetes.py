import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from . import cgroups, control_plane, machine, processes
from .base import CONTROLLER, MARKER, SYSTEM_PATH, Cluster, node_path
from .namespace import NamespaceCluster
from .network import SYSTEM_ENV, Network
from .pod_image import BUSYBOX, python_files, write_image
from .waiting import wait_until

IMAGE = "localhost/busybox:1"  # it has no Python, until `lend_python` mounts this machine's
PYTHON_IMAGE = "localhost/python:1"
SELECTOR = "app=nodes"
_MACHINE = "machine"
_FIRST_PROCESS = ["/busybox", "sh", "-c", "while :; do /busybox sleep 3600 & wait; done"]


class KubernetesCluster(Cluster):
    """A real Kubernetes (API server, kubelet, containerd) on one machine of its own, with a pod for each node.

    The pods match SELECTOR. Each has its home (/srv) on this machine's disk. `sent()` counts what the controller sends
    to the API server, which is all that it can reach.
    """

    _parent_folder = "/var/tmp"

    def __init__(self, count, *, venv=None):
        if reason := self.available():
            raise RuntimeError(reason)
        self._venv = venv or sys.prefix
        self._network = None
        super().__init__(count)

    @staticmethod
    def available():
        tools = [control_plane.TOOLS / "kubelet", control_plane.CNI / "bridge", BUSYBOX, "containerd", "runc"]
        if not all(shutil.which(tool, path=SYSTEM_PATH) for tool in tools):
            return "Kubernetes is not installed: run .ci/install-clusters"
        return NamespaceCluster.available() or cgroups.unavailable()

    def command(self, argv):
        return [*self._network.enter(CONTROLLER), *super().command(argv)]

    def sent(self):
        return self._network.sent(CONTROLLER)

    def kubectl(self, *arguments, input=""):
        argv = self.command(["kubectl", *arguments])
        result = subprocess.run(argv, env=self.env, input=input, capture_output=True, text=True, timeout=180)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def apply(self, *objects):
        self.kubectl("apply", "-f", "-", input=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))

    def await_ready(self, *pods):
        self.kubectl("wait", "--for=create", "--timeout=150s", *(f"pod/{name}" for name in pods))
        self.kubectl("wait", "--for=condition=Ready", "--timeout=150s", *(f"pod/{name}" for name in pods))

    def pod(self, name, labels, **container):
        """The manifest of a pod that has no Python."""
        container = {"name": "main", "image": IMAGE, "command": _FIRST_PROCESS, **container}
        spec = {"containers": [container], "terminationGracePeriodSeconds": 0}
        return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": labels}, "spec": spec}

    def lend_python(self, spec):
        """Change a pod's spec so that its first container sees this machine's programs and the test's Python."""
        folders = {Path("/usr"), Path("/etc/alternatives"), *machine.python_folders(self._venv)}
        for folder in sorted(folders):
            _mount(spec, folder, folder, readOnly=True)
        return spec

    def _start(self):
        folder = self.root / _MACHINE
        folder.mkdir()
        (self.root / "bin").mkdir()
        (self.root / "bin/kubectl").symlink_to(control_plane.TOOLS / "kubectl")
        self.env |= {"KUBECONFIG": str(folder / "kubeconfig"), "PATH": f"{self.root}/bin:{self.env['PATH']}"}
        self._network = Network(self.root.name, [_MACHINE])
        self._cleanup.callback(self._network.remove)
        self._network.build()
        common = {
            "env": {"PATH": node_path(self._venv), "HOME": machine.HOME},
            "user_lines": f"root:x:0:0::{machine.HOME}:/bin/sh\n",
        }
        write_image(folder / "busybox.tar", IMAGE, **common)
        write_image(folder / "python.tar", PYTHON_IMAGE, **common, host_files=python_files())
        self._boot(folder, control_plane.configure(folder, self._network.addresses[_MACHINE], IMAGE))
        if self.names:
            self.apply(*map(self._node_pod, self.names))
            self.await_ready(*self.names)

    def _boot(self, folder, script):
        groups = cgroups.Cgroups(self.root.name)
        self._cleanup.callback(groups.remove)
        groups.create()
        enter = [*self._network.enter(_MACHINE), "unshare", "--uts", "--ipc", "--pid", "--fork", "--mount-proc"]
        with (folder / "log").open("w") as log:
            streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
            first = subprocess.Popen(groups.command(enter, script), env=SYSTEM_ENV, start_new_session=True, **streams)
        self._cleanup.callback(first.communicate)
        self._cleanup.callback(processes.kill_all, lambda: self._network.pids([_MACHINE]))

        def started():
            if first.poll() is not None:
                raise RuntimeError(f"Kubernetes did not start:\n{(folder / 'log').read_text()}")
            return (folder / "started").exists()

        wait_until(started, "Kubernetes to start", timeout=180)

    def _node_pod(self, name):
        self.home(name).mkdir(parents=True)
        pod = self.pod(name, dict([SELECTOR.split("=")]), env=[{"name": MARKER, "value": str(self.root / name)}])
        _mount(self.lend_python(pod["spec"]), self.home(name), machine.HOME)
        _mount(pod["spec"], self.root, self.root)  # as on the other clusters, tests may put files there
        return pod


def _mount(spec, source, target, **options):
    volumes = spec.setdefault("volumes", [])
    name = f"host-{len(volumes)}"
    volumes.append({"name": name, "hostPath": {"path": os.fspath(source)}})
    mounts = spec["containers"][0].setdefault("volumeMounts", [])
    mounts.append({"name": name, "mountPath": os.fspath(target), **options})
