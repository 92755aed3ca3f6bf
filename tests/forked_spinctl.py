"""spinctl, forked from a process that has imported Spin already. Imports are most of what a command costs.

Each command is still a process of its own, with its own environment, folder, streams and namespaces.
This file is also the program that forks them.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import pkgutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

_READ_AT_START = ("PYTHON", "LANG", "LC_", "TZ", "LD_")  # so a fork cannot be given other values
_LIBRARIES = ["cryptography.x509", "dotenv", "rich.console", "rich.table", "yaml"]
_ONLY_IF_ASKED = ("spin.__main__", "spin.transport.ssh.builtin_ssh")


class ForkedSpinctl:
    """The server starts with the first command, and takes its settings for Python from that one's environment."""

    def __init__(self):
        self._server = self._socket = self._settings = None

    def can_run(self, env):
        settings = {name: value for name, value in env.items() if name.startswith(_READ_AT_START)}
        if self._server is None and sys.platform == "linux" and not any(name.startswith("PYTHON") for name in env):
            self._settings, (self._socket, theirs) = settings, socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                command = [sys.executable, "-I", __file__]
                self._server = subprocess.Popen(command, stdin=theirs, stdout=subprocess.PIPE, env=settings)
        return settings == self._settings

    def run(self, argv, *, env, cwd, timeout, namespaces=(), imports=()):
        """Like subprocess.run with its output captured. `namespaces` are open files of /proc/PID/ns."""
        request = {"argv": list(map(os.fspath, argv)), "env": env, "cwd": cwd, "imports": imports}
        with contextlib.ExitStack() as stack:
            pipes = [os.pipe() for _ in range(3)]
            stdout, stderr, status = (stack.enter_context(open(end, "rb")) for end, _ in pipes)
            ends = [end for _, end in pipes]
            message = json.dumps(request, default=os.fspath).encode()
            socket.send_fds(self._socket, [message], [*ends, *(file.fileno() for file in namespaces)])
            for end in ends:
                os.close(end)
            pid = int(status.readline())
            readers = stack.enter_context(ThreadPoolExecutor())
            code, *outputs = (readers.submit(file.read) for file in (status, stdout, stderr))
            try:
                texts = [_text(output.result(timeout)) for output in outputs]
                return subprocess.CompletedProcess(argv, int(code.result(timeout)), *texts)
            finally:
                if not code.done():
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)

    def close(self):
        if self._server:
            self._socket.close()
            self._server.communicate()


def open_namespaces(enter):
    """The network and mount namespaces that the argv prefix `enter` leads into. They last until these are closed."""
    with subprocess.Popen([*enter, "sh", "-c", "echo; read _"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        shell.stdout.readline()
        return [open(f"/proc/{shell.pid}/ns/{kind}", "rb") for kind in ("net", "mnt")]


def _text(output):
    return output.decode(errors="surrogateescape").replace("\r\n", "\n").replace("\r", "\n")  # as Popen does


def _serve():
    spin = importlib.import_module("spin")
    modules = [module.name for module in pkgutil.walk_packages(spin.__path__, "spin.")]
    for name in [*_LIBRARIES, *(name for name in modules if name not in _ONLY_IF_ASKED)]:
        importlib.import_module(name)
    gc.freeze()
    requests, statuses = socket.socket(fileno=os.dup(0)), {}
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def report_exits(*_):
        for pid in list(statuses):
            if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                with contextlib.suppress(BrokenPipeError), open(statuses.pop(pid), "w") as status:
                    status.write(str(os.waitstatus_to_exitcode(ended[1])))

    signal.signal(signal.SIGCHLD, report_exits)
    while (received := socket.recv_fds(requests, 1 << 20, 8))[0]:
        request, (stdout, stderr, status, *namespaces) = json.loads(received[0]), received[1]
        for name in request.pop("imports"):
            importlib.import_module(name)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        if not (pid := os.fork()):
            _be_spinctl(stdout, stderr, namespaces, [requests.detach(), status, *statuses.values()], **request)
        os.write(status, b"%d\n" % pid)
        statuses[pid] = status
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        for descriptor in (stdout, stderr, *namespaces):
            os.close(descriptor)


def _be_spinctl(stdout, stderr, namespaces, unwanted, argv, env, cwd):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    for namespace in namespaces:
        if ctypes.CDLL(None, use_errno=True).setns(namespace, 0):
            raise OSError(ctypes.get_errno(), "setns failed")
    for descriptor in (stdout, stderr, *namespaces, *unwanted):
        os.close(descriptor)
    os.chdir(cwd)
    os.environ.update(env)
    sys.argv = argv
    sys.modules["spin.cli"].main()


if __name__ == "__main__":
    _serve()
