"""The real torchrun without the time that its imports take: `forked_torchrun.py SOCKET ARGUMENTS`.

`forked_torchrun.py SOCKET` is the server, which has imported torch. It forks torchrun, which forks its workers where it
would start new Pythons. Each then runs sitecustomize, as a new Python would. The client stands in for torchrun: it
passes on TERM and the exit code, and if it is killed, so are they.
"""

import contextlib
import json
import os
import signal
import socket
import sys


def client(path, arguments):
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(path)
        socket.send_fds(server, [b"."], [1, 2])
        server.sendall(json.dumps([arguments, dict(os.environ), os.getcwd()]).encode() + b"\n")
        signal.signal(signal.SIGTERM, lambda *_: server.send(b"."))
        sys.exit(server.recv(1)[0])


def serve(path):
    import gc

    import torch._dynamo
    import torch.distributed.fsdp
    import torch.distributed.run
    import torch.distributed.tensor  # noqa: F401

    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.create_server(path, family=socket.AF_UNIX)
    print("ready", flush=True)
    while True:
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            try:
                attend(connection)
            finally:
                os._exit(0)
        connection.close()


def attend(connection):
    import select

    import psutil

    _, outputs, _, _ = socket.recv_fds(connection, 1, 2)
    arguments, env, cwd = json.loads(connection.makefile().readline())
    os.dup2(outputs[0], 1)
    os.dup2(outputs[1], 2)
    os.chdir(cwd)
    torchrun = Forked(["torchrun", *arguments], env, run_torchrun)
    while torchrun.poll() is None:
        if select.select([connection], [], [], 0.1)[0]:
            if connection.recv(1):
                torchrun.terminate()
                continue
            for process in [*torchrun.children(recursive=True), torchrun]:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            return
    connection.send(bytes([torchrun.poll() % 256]))


def run_torchrun():
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

    SubprocessHandler._popen = lambda _, argv, env: Forked(argv[2:], env, run_script)  # less `python -u`
    run.main()


def run_script():
    import runpy

    sys.path.insert(0, os.getcwd())
    runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")


class Forked:
    """As much of Popen as torchrun uses."""

    unhooked = None  # torch's module as it was before Spin's hook wrapped parts of it

    def __init__(self, argv, env, main):
        import psutil

        self.pid, self.returncode = os.fork(), None
        if self.pid == 0:
            self._start_afresh(argv, env)
            os._exit(self._run(main))
        process = psutil.Process(self.pid)
        self.terminate, self.kill, self.children = process.terminate, process.kill, process.children

    def poll(self):
        if self.returncode is None and (found := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.returncode = os.waitstatus_to_exitcode(found[1])
        return self.returncode

    def wait(self, timeout=None):
        import subprocess
        import time

        began = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() > began + timeout:
                raise subprocess.TimeoutExpired("a worker", timeout)
            time.sleep(0.02)
        return self.returncode

    @staticmethod
    def _start_afresh(argv, env):
        import atexit

        from torch.distributed import distributed_c10d

        os.setsid()
        atexit._clear()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
            signal.signal(number, signal.SIG_DFL)
        Forked.unhooked = Forked.unhooked or dict(vars(distributed_c10d))
        vars(distributed_c10d).update(Forked.unhooked)
        os.environ.clear()
        os.environ.update(env)
        sys.argv, sys.orig_argv, sys.excepthook = list(argv), [sys.executable, *argv], sys.__excepthook__
        for name in [name for name in sys.modules if name.startswith(("_spin_worker", "sitecustomize"))]:
            del sys.modules[name]
        sys.path[:0] = env["PYTHONPATH"].split(os.pathsep)
        import sitecustomize  # noqa: F401

    @staticmethod
    def _run(main):
        import atexit

        try:
            main()
            return 0
        except BaseException as error:
            sys.last_value = error  # as the interpreter does
            sys.excepthook(*sys.exc_info())
            return 1
        finally:
            atexit._run_exitfuncs()
            sys.stdout.flush()
            sys.stderr.flush()


if __name__ == "__main__":
    client(sys.argv[1], sys.argv[2:]) if sys.argv[2:] else serve(sys.argv[1])
