"""What a job's command gets: its arguments and its environment."""

from __future__ import annotations

import os
import re
import shutil
from typing import Mapping, NamedTuple, Sequence

from spin_agent.jobs.run import arguments, launchers, stacks, work, workers
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import AttemptPlan, NodeParams, Spec
from spin_agent.shared.paths import warm_socket
from spin_agent.system import gpus, processes, programs, shell
from spin_agent.system.capture import Shell
from spin_agent.worker import identity, link

_COUNT = "SPIN_NPROC_PER_NODE"
_USES_THE_COUNT = rf"\btorchrun\b|torch\.distributed\.(run|launch)|{_COUNT}"
_STATES_A_COUNT = r"--nproc[-_]per[-_]node[= ]\d"


class Command(NamedTuple):
    program: str
    argv: list[str]
    shell: Shell
    warnings: Sequence[str] = ()


class _Count(NamedTuple):
    """How many processes a launcher is to start on this node."""

    processes: int | None
    problem: AgentError | None = None  # why that is unknown
    warnings: Sequence[str] = ()


def build(spec: Spec, params: NodeParams, plan: AttemptPlan, folder: str, marker: str, stacks_file: str) -> Command:
    """`folder` is the workspace, or an isolated job's copy. A spare builds rank 0's command, to find errors early."""
    before = {**(params["base_env"] or {}), **spec["env"]}
    count = _count(spec, params, before)
    own = _own_variables(spec, params, plan, folder, marker, count)
    activated = _activate(spec, params, own, folder)
    env = {**activated.env, "PWD": activated.cwd, **spec["env"], **params["secrets"], **params["gpu_env"]}
    if _view_of_gpus(env) != _view_of_gpus(before):
        count = _count(spec, params, env)
        revised = _own_variables(spec, params, plan, folder, marker, count)
        for name in (_COUNT, "PET_NPROC_PER_NODE"):
            if env.get(name) == own.get(name) and name not in spec["env"]:  # else the user has set it
                env.pop(name, None)
                env.update({name: revised[name]} if name in revised else {})

    env.update(launchers.late_defaults(spec, params, plan, env))
    env[processes.MARKER] = marker
    _add_hook(env, spec, params["name"], folder, stacks_file)

    words = spec["command"] if spec["literal"] else arguments.substitute(spec["command"], {**own, **env})
    asked = work.parse(spec["role"], words)
    env.update(asked.variables(env))
    argv = asked.argv(env)
    programs.check_sizes(argv, env)
    about_the_count = () if isinstance(asked, work.Setup) else _about_the_count(spec, count, env)
    warnings = [*about_the_count, *programs.warnings(argv, activated.cwd)]
    return Command(programs.locate(argv[0], env, activated.cwd), argv, activated._replace(env=env), warnings)


def before_claim(spec: Spec, params: NodeParams, plan: AttemptPlan, folder: str, marker: str) -> dict[str, str]:
    """The environment that says which GPUs the job may claim, since `activate` and `env:` can narrow them."""
    own = _own_variables(spec, params, plan, folder, marker, _Count(spec["gpus"]))
    return {**_activate(spec, params, own, folder).env, **spec["env"]}


def _add_hook(env: dict[str, str], spec: Spec, node: str, folder: str, stacks_file: str) -> None:
    for name in (
        stacks.VARIABLE,
        link.FOLDER,
        identity.CLAIM,
        "SPIN_WARM",
    ):  # inherited, if another job started this one
        env.pop(name, None)
    if spec["worker_hook"]:
        env.update({stacks.VARIABLE: stacks_file, link.FOLDER: workers.folder_beside(stacks_file)})
        if spec["warm"] is not None:
            env.update(SPIN_WARM=warm_socket(node), SPIN_SECRETS=" ".join(spec["secrets"]))
    if spec["worker_hook"] or spec["isolate"]:  # sitecustomize.py also keeps an isolated job's imports in its copy
        search_path = [stacks.HOOK_FOLDER, folder if spec["isolate"] else "", env.get("PYTHONPATH", "")]
        env["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))


def _own_variables(
    spec: Spec, params: NodeParams, plan: AttemptPlan, folder: str, marker: str, count: _Count
) -> dict[str, str]:
    own = {
        "SPIN_NNODES": str(len(plan["ranks"])),
        "SPIN_NODE_RANK": str(plan["ranks"].index(params["name"]) if params["name"] in plan["ranks"] else 0),
        "SPIN_MASTER_ADDR": spec["master_addresses"][plan["ranks"][0]],
        "SPIN_MASTER_PORT": str(plan["port"]),
        _COUNT: str(count.processes or "gpu"),  # with "gpu", torchrun counts them itself, and fails if there are none
        "SPIN_NODE_NAME": params["name"],
        "SPIN_SET": spec["set_name"],
        "SPIN_JOB_ID": spec["id"],
        "SPIN_ATTEMPT": str(plan["attempt"]),
        "SPIN_WORKSPACE": folder,
        "PYTHONUNBUFFERED": "1",
        processes.MARKER: marker,
        **params["gpu_env"],
    }
    if git := spec["git"]:
        own.update(SPIN_GIT_COMMIT=str(git["commit"]), SPIN_GIT_DIRTY="1" if git["dirty"] else "0")
    if spec["torch_env"]:
        own.update(launchers.torch_variables(spec, params, own))
    if "GLOO_SOCKET_IFNAME" in (params["base_env"] or {}):  # keep the site's own setting
        own.pop("GLOO_SOCKET_IFNAME", None)
    if count.processes is None:
        del own[_COUNT]
    return own


def _activate(spec: Spec, params: NodeParams, own: Mapping[str, str], folder: str) -> Shell:
    # Secrets are added after `activate`, because its environment is written to a file.
    left_out = {*params["secrets"], "SPIN_GIT_COMMIT", "SPIN_GIT_DIRTY"}
    base = {name: value for name, value in (params["base_env"] or {}).items() if name not in left_out}
    cwd = os.path.normpath(os.path.join(folder, spec["subdir"]))
    os.makedirs(cwd, exist_ok=True)
    return shell.activate(spec["activate"], {**base, **own}, folder, cwd, params["login"])


def _count(spec: Spec, params: NodeParams, env: Mapping[str, str]) -> _Count:
    if stated := len(params["devices"] or ()) or params["slots"]:
        return _Count(stated)
    if spec["gpus"] and not spec["gpus_optional"]:  # the GPUs are not claimed yet, so this is only a trial
        return _Count(spec["gpus"])
    warnings: list[str] = []
    try:
        return _Count(gpus.count(env, warn=warnings.append) or 1, None, warnings)
    except AgentError as error:
        return _Count(None, error)


def _view_of_gpus(env: Mapping[str, str]) -> list[str | None]:
    return [shutil.which("nvidia-smi", path=env.get("PATH")), *map(env.get, gpus.VISIBILITY)]


def _about_the_count(spec: Spec, count: _Count, env: Mapping[str, str]) -> Sequence[str]:
    """Raise if the command needs a GPU count that is unknown. Others only warn, since they may be fixing the driver."""
    if count.problem is None:
        return count.warnings
    text = " ".join(spec["command"])
    is_stated = _COUNT in env or (
        _COUNT not in text and (re.search(_STATES_A_COUNT, text) or env.get("PET_NPROC_PER_NODE", "").isdecimal())
    )
    if re.search(_USES_THE_COUNT, text) and not is_stated:
        raise count.problem
    return [f"{count.problem.cause.rstrip('.')}. {count.problem.next_step}"]
