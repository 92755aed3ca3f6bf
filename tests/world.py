"""A user at a terminal: one project, one set named `myset` on a test cluster, and the real `spinctl`."""

import contextlib
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import yaml

from tests.cluster import LocalCluster, wait_until
from tests.forked_spinctl import open_namespaces

SPINCTL = Path(sys.executable).with_name("spinctl")


class World:
    """Arguments are those of spinctl without the set's name: `world.spin("run", "--all", "--", "true")`."""

    def __init__(self, cluster, transport=None, nodes=2, forked=None):
        """With a ForkedSpinctl, the commands that are simply run to their end come from that."""
        self.cluster = cluster
        self.transport = "local" if isinstance(cluster, LocalCluster) else transport or "openssh"
        self.nodes = cluster.names[:nodes]
        self.project = cluster.root / "projects" / f"p{os.urandom(4).hex()}"
        self.project.mkdir(parents=True)
        self.env = dict(cluster.env)
        self._children = []
        self._forked = forked
        self._cleanup = contextlib.ExitStack()
        self._settings = {"nodes": self.nodes, "transport": self.transport}
        self._top_level = {}
        self.write({".spinignore": "/spin.yaml\n/.spinignore\n"})  # so that only a test's own files are counted
        self.configure()

    def configure(self, top_level=None, **settings):
        """Add keys to the set, or to the top level of spin.yaml."""
        self._settings.update(settings)
        self._top_level.update(top_level or {})
        self.write({"spin.yaml": yaml.safe_dump({**self._top_level, "sets": {"myset": self._settings}})})

    def write(self, files):
        for name, content in files.items():
            path = self.project / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)

    def home(self, node):
        if self.transport == "local":
            return Path(self.env["XDG_STATE_HOME"], "spin/local", node)
        return self.cluster.home(node)

    def workspace(self, node):
        return self.home(node) / "spin" / self.project.name

    def start(self, command, *arguments, **options):
        """Start a command on `myset`, and return its Popen. It is killed when the test ends."""
        return self.start_program([SPINCTL, command, "myset", *arguments], **options)

    def start_program(self, argv, *, env=None, cwd=None, **options):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        options = {**streams, "encoding": "utf-8", "errors": "surrogateescape", **options}
        argv = self.cluster.command(argv)
        self._children.append(subprocess.Popen(argv, env=self.env | (env or {}), cwd=cwd or self.project, **options))
        return self._children[-1]

    def spin(self, command, *arguments, **options):
        return self.program([SPINCTL, command, "myset", *arguments], **options)

    def program(self, argv, *, code=0, timeout=240, **options):
        """Run a program on the controller, and check its exit code unless `code` is None."""
        env = self.env | (options.get("env") or {})
        if self._forked and argv[0] == SPINCTL and options.keys() <= {"env", "cwd"} and self._forked.can_run(env):
            imports = ["spin.transport.ssh.builtin_ssh"] if self.transport == "asyncssh" else []
            cwd = options.get("cwd") or self.project
            done = self._forked.run(
                argv, env=env, cwd=cwd, timeout=timeout, namespaces=self._namespaces, imports=imports
            )
        else:
            child = self.start_program(argv, **options)
            outputs = child.communicate(timeout=timeout)
            done = subprocess.CompletedProcess(argv, child.returncode, *outputs)
        assert code in (None, done.returncode), f"{argv} exited with {done.returncode}:\n{done.stdout}\n{done.stderr}"
        return done

    @functools.cached_property
    def _namespaces(self):
        """The controller's, if it has any of its own."""
        enter = self.cluster.command([])
        return [self._cleanup.enter_context(file) for file in open_namespaces(enter)] if enter else []

    def json(self, command, *arguments, **options):
        return json.loads(self.spin(command, "--json", *arguments, **options).stdout)

    def detach(self, *arguments, **options):
        """`run -d`; returns the job's id."""
        return self.spin("run", "-d", *arguments, **options).stdout.strip()

    def await_log(self, job, text, count=1, timeout=120):
        wait_until(lambda: self.spin("logs", job).stdout.count(text) >= count, f"{text!r} in the log", timeout)

    def job_processes(self, node=None):
        """What jobs and `exec` have started and not ended, without Spin's own supervisors."""
        return list(filter(_belongs_to_job, self.cluster.processes(node)))

    def supervisors(self, node=None):
        return list(filter(_is_supervisor, self.cluster.processes(node)))

    def close(self):
        """Fail if the test left a job's process or a supervisor behind."""
        for child in self._children:
            child.kill()
            with child:
                pass
        self._cleanup.close()
        try:
            wait_until(lambda: not self._leftovers(), "the jobs to end", timeout=20)
        except TimeoutError:
            left = self._leftovers()
            for process in left:
                subprocess.run(["kill", "-KILL", str(process.pid)], check=False)
            raise AssertionError(f"processes were left behind: {[process.cmdline for process in left]}") from None

    def _leftovers(self):
        return [process for process in self.cluster.processes() if _belongs_to_job(process) or _is_supervisor(process)]


def _belongs_to_job(process):
    return "SPIN_MARKER" in process.environ


def _is_supervisor(process):
    """It shares a command line with the fork server that forked it, which unlike it leads a session."""
    with contextlib.suppress(ProcessLookupError):
        return "jobs.supervise.supervisor" in " ".join(process.cmdline) and os.getsid(process.pid) != process.pid
    return False
