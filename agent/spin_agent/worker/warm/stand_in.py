"""What a Python of a warm job does first: hand its work to a parent, or say why it starts cold."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` would import enum
import os
import resource
import sys

from .. import identity
from . import learning, packages, variables, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from _socket import socket
    from typing import Literal, NoReturn

    from .messages import Choice, Interpreter, Offer, Process, Refusal, Work

_POOL_TIMEOUT = 5.0
_PARENT_TIMEOUT = 120.0  # it may still be importing, which a cold start would have to do too
_NAME = b"spin-stand-in"
_CATCHABLE = _signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP}


class Cold(Exception):
    """Why a process cannot be replaced by a fork."""


def start() -> None:
    """Returns only if this process is to run the program itself."""
    os.environ.pop(wire.FORKED, None)
    arguments = identity.own_arguments()
    me = identity.at_start(os.environ, arguments, identity.Claim.inherited(os.environ, os.getpid()))
    if me is None or f"{__package__}.worker" in sys.modules:  # a rank's helper, or the fork itself
        return
    try:
        process, pool = _describe(arguments, me.is_launcher), os.environ[wire.POOL]
        choice: Choice = wire.ask(pool, _POOL_TIMEOUT, "start", process=process)
        if (offer := choice["offer"]) and choice["is_ready"]:
            _say(choice["notes"])
            choice = wire.ask(
                pool, _POOL_TIMEOUT, "start", process=process, refused=(offer, _hand_over(process, offer))
            )
        _say(choice["notes"])
        if choice["offer"]:
            sys.meta_path.insert(0, learning.Observer(choice["offer"]))
    except Cold as reason:
        _say([f"starting cold: {reason}"])
    except OSError as error:
        _say([f"starting cold: Spin's agent does not answer ({error.strerror or error})"])


def confinement() -> dict[str, str]:
    """What a fork of another process could not take on from this one."""
    with open("/proc/self/status") as status, open("/proc/self/cgroup") as groups:
        kept = [line for line in status if line.startswith(("Uid:", "Gid:", "Groups:", "NoNewPrivs:", "Seccomp:"))]
        found = {"user or sandbox": "".join(kept), "control group": groups.read()}
    found["container"] = " ".join(os.readlink(f"/proc/self/ns/{kind}") for kind in ("mnt", "net", "pid", "ipc"))
    if os.path.exists("/proc/self/numa_maps"):
        with open("/proc/self/numa_maps") as maps:
            found["NUMA policy"] = maps.readline().split()[1]
    return found


def _say(notes: list[str]) -> None:
    for note in notes:
        os.write(2, os.fsencode(f"spin: {note}\n"))


def _describe(arguments: list[str], is_launcher: bool) -> Process:
    if sys.platform != "linux":
        raise Cold("warm starts need Linux")
    if any(map(os.isatty, range(3))):
        raise Cold("a terminal cannot be handed to another process")
    options, kind, target = _split(arguments)
    env, workspace = variables.shareable(), os.environ["SPIN_WORKSPACE"] + "/"
    interpreter: Interpreter = {
        "executable": sys.executable,
        "options": [one for one in options if not (one == "-u" and env.get("PYTHONUNBUFFERED"))],
        "path": [one for one in sys.path if packages.is_installed(one) or not f"{one}/".startswith(workspace)],
        "variables": sorted(
            one for one in env.items() if one[0].startswith(variables.AT_START) and one[0] != "PYTHONPATH"
        ),
        "processors": sorted(os.sched_getaffinity(0)),
        "stack": resource.getrlimit(resource.RLIMIT_STACK),
    }
    return {
        "job": os.environ["SPIN_JOB_ID"],
        "attempt": os.environ["SPIN_ATTEMPT"],
        "pid": os.getpid(),
        "is_launcher": is_launcher,
        "interpreter": interpreter,
        "confinement": confinement(),
        "env": env,
        "secrets": variables.secret_names(),
        "workspace": workspace,
        "cwd": os.getcwd(),
        "kind": kind,
        "target": target,
    }


def _split(arguments: list[str]) -> tuple[list[str], Literal["-m", "-c", "file"], str]:
    """The interpreter's options; "-m", "-c" or "file"; and the module, code or file to run."""
    first = sys.argv[0]
    if first in ("", "-") or sys.flags.inspect:
        raise Cold("Python reads its program from standard input")
    *options, target = arguments[: len(arguments) - len(sys.argv) + 1]
    if first not in ("-m", "-c"):
        if (
            not os.path.isfile(first)
            or first.endswith((".pyc", ".pyz", ".zip"))
            or sys.flags.isolated
            or "-x" in options
        ):
            raise Cold(f"{first} is not a plain script")
        return options, "file", first
    if not options or not (options[-1].startswith("-") and options[-1].endswith(first[1])):
        raise Cold(f"no space follows {first}")
    joined = options.pop()[:-1]  # as in -um
    return [*options, joined] if joined != "-" else options, "-m" if first == "-m" else "-c", target


def _hand_over(process: Process, offer: Offer) -> Refusal:
    """Returns only if the parent does not take the work, and then says why."""
    descriptors = [number for number in map(int, os.listdir("/proc/self/fd")) if _is_inherited(number)]
    if len(descriptors) > wire.MOST_DESCRIPTORS or descriptors[:3] != [0, 1, 2]:
        raise Cold("Python was started with unusual file descriptors")
    try:
        sock = wire.connect(offer["parent"], _PARENT_TIMEOUT)
        try:
            wire.send(sock, _own_work(process, offer, descriptors))
            refusal: Refusal | None = wire.receive(sock)
            return refusal or _stand_in(sock, descriptors)
        finally:
            sock.close()
    except OSError:
        return {"reason": "the process that held the imports has gone", "is_outdated": True}


def _is_inherited(descriptor: int) -> bool:
    try:
        return os.get_inheritable(descriptor)
    except OSError:  # the one with which the folder was listed
        return False


def _own_work(process: Process, offer: Offer, descriptors: list[int]) -> Work:
    umask = os.umask(0)
    os.umask(umask)
    with open("/proc/self/cmdline", "rb") as cmdline, open("/proc/self/comm", "rb") as comm:
        command, own_name = cmdline.read(), comm.read().rstrip(b"\n")
    limits = {getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")}
    return {
        "process": process,
        "offer": offer,
        "command": command,
        "name": own_name,
        "env": dict(os.environ),
        "argv": sys.argv,
        "path": sys.path,
        "modules": list(sys.modules),
        "umask": umask,
        "limits": {limit: resource.getrlimit(limit) for limit in limits},
        "niceness": os.nice(0),
        "ignored": [number for number in _CATCHABLE if _signal.getsignal(number) == _signal.SIG_IGN],
        "blocked": list(_signal.pthread_sigmask(_signal.SIG_BLOCK, ())),
        "leads_group": os.getpgrp() == os.getpid(),
        "descriptors": descriptors,
        "forked": "",
    }


def _stand_in(sock: socket, descriptors: list[int]) -> NoReturn:
    """Once the descriptors are sent the program may be running, so there is no way back to a cold start."""
    wire.send_descriptors(sock, descriptors)
    _signal.pthread_sigmask(_signal.SIG_BLOCK, _CATCHABLE)
    sock.settimeout(None)
    worker, status = None, _signal.SIGKILL
    try:
        worker = wire.receive(sock)["pid"]
        for descriptor in descriptors:
            os.close(descriptor)
        _forward_signals(worker)
        _rename()
        status = wire.receive(sock)["status"]
    except OSError:  # the reaper was killed
        if worker:
            os.kill(worker, _signal.SIGKILL)
    finally:
        _end_like(status)


def _forward_signals(worker: int) -> None:
    # A signal does not say whether it was sent to a process or to its group. torchrun's are always to the group.
    to_group = "TORCHELASTIC_RUN_ID" in os.environ and os.getpgrp() == os.getpid()

    def forward(number: int, _: object) -> None:
        try:  # noqa: SIM105  (contextlib is slow to import)
            os.kill(-worker if to_group else worker, number)
        except ProcessLookupError:
            pass

    for number in _CATCHABLE:
        _signal.signal(number, forward)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())


def _rename() -> None:
    """The worker has this process's name now. A signal that is sent by name must not reach it twice."""
    try:
        with open("/proc/self/stat", "rb") as file:
            begin, end = map(int, file.read().rpartition(b")")[2].split()[45:47])  # of the arguments, in memory
        with open("/proc/self/mem", "r+b", buffering=0) as memory, open("/proc/self/comm", "wb") as name:
            name.write(_NAME)
            memory.seek(begin)
            memory.write(_NAME[: end - begin - 1].ljust(end - begin, b"\0"))
    except OSError:  # a hardened kernel, on which the old name has to stay
        pass


def _end_like(status: int) -> NoReturn:
    if os.WIFSIGNALED(status):
        number = os.WTERMSIG(status)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # only the worker's core is of use
        if number in _CATCHABLE:
            _signal.signal(number, _signal.SIG_DFL)
        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [number])
        os.kill(os.getpid(), number)
    os._exit(os.WEXITSTATUS(status))
