"""A parent is used only while it holds just what a cold start would import."""

import os
import resource
import sys
from pathlib import Path

import psutil
import pytest

from spin_agent.jobs.warm import parents
from spin_agent.jobs.warm.pool import MOST_PARENTS
from spin_agent.jobs.warm.programs import parse
from tests.agent.worker.warm.conftest import LIBRARY, PROBE, Environment
from tests.cluster import wait_until

PYTHON = ("python", "probe.py")
AS_IF_A_GPU = "import sys; sys.modules.get('_spin_worker.warm.guards', sys).GPU_DEVICES = ('/dev/zero',)"


def goes_cold_once(environment, why, result, **options):
    first = environment.warm_up(*PYTHON, **options)
    assert why in first[0]
    assert first[-1] == f"cold {result}"
    assert environment.run(*PYTHON, **options) == ["heavy is loading", f"warm {result}"]


def test_a_changed_package_or_variable_means_a_new_parent(environment):
    goes_cold_once(environment, "nothing is loaded ahead", "1 None")
    assert environment.run(*PYTHON, flags=("--warm", "-e", "UNREAD=1"))[-1] == "warm 1 None"
    environment.install("heavy", LIBRARY.replace("version = 1", "version = 22"))
    goes_cold_once(environment, "heavy.py has changed", "22 None")
    goes_cold_once(environment, "HEAVY_THREADS has changed", "22 4", flags=("--warm", "-e", "HEAVY_THREADS=4"))


@pytest.mark.slow
def test_so_does_each_other_change(environment, tmp_path):
    world = environment.world
    environment.install("heavy", f"{LIBRARY}import importlib.util; importlib.util.find_spec('optional')")
    (libraries := tmp_path / "libraries").mkdir()
    world.configure(env={"PYTHONPATH": str(libraries)})
    environment.warm_up(*PYTHON)
    environment.install("another", "")
    goes_cold_once(environment, "a package was installed", "1 None")
    (libraries / "optional.py").touch()
    goes_cold_once(environment, "optional.py is new", "1 None")
    world.configure(activate=f". {environment.folder}/bin/activate; true")
    goes_cold_once(environment, "`activate` has changed", "1 None")
    world.configure(setup="true")
    goes_cold_once(environment, "`setup` has run", "1 None")
    goes_cold_once(Environment(world, tmp_path / "other"), "the interpreter has changed", "1 None")


@pytest.mark.slow
def test_a_package_that_goes_through_all_variables_depends_on_those_with_its_name(environment):
    collect = "threads = ''.join(value for name, value in dict(os.environ).items() if name.startswith('HEAVY_A'))"
    environment.install("heavy", f"{LIBRARY}{collect}")
    environment.warm_up(*PYTHON)
    assert environment.run(*PYTHON, flags=("--warm", "-e", "UNREAD=1"))[-1] == "warm 1 "
    goes_cold_once(environment, "HEAVY_AGE has changed", "1 7", flags=("--warm", "-e", "HEAVY_AGE=7"))
    secret = {"env": {"HEAVY_API_KEY": "hunter2-abcdef"}, "flags": ("--warm", "--secret", "HEAVY_API_KEY")}
    environment.warm_up(*PYTHON, **secret)
    lines = environment.run(*PYTHON, **secret)
    assert "heavy is not loaded ahead: it reads HEAVY_API_KEY" in lines[0] and lines[-1] == "cold 1 ***"


@pytest.mark.slow
def test_the_programs_of_one_script_each_keep_a_parent(environment):
    environment.world.write({"probe.py": f"import own\n{PROBE}", "own.py": "import indirect"})
    environment.install("indirect", "")
    runs = [environment.warm_up("sh", "-c", "python -c pass; python probe.py") for _ in range(3)]
    assert runs[-1] == ["heavy is loading", "warm 1 None"]
    assert sorted(one["packages"] for one in environment.parents()) == [[], ["indirect", "heavy"]]


@pytest.mark.slow
def test_a_variable_that_the_script_sets_before_its_import_counts(environment):
    environment.warm_up(*PYTHON)
    for threads in "12":
        environment.world.write({"probe.py": f"import os\nos.environ['HEAVY_THREADS'] = '{threads}'\n{PROBE}"})
        goes_cold_once(environment, "what it sets before them", f"1 {threads}")


@pytest.mark.slow
def test_so_does_one_that_another_file_sets(environment):
    world = environment.world
    world.write({"probe.py": f"import settings\n{PROBE}", "settings.py": ""})
    environment.warm_up(*PYTHON)
    world.write({"settings.py": "import os; os.environ['HEAVY_THREADS'] = '3'"})
    goes_cold_once(environment, "starting again, cold: the program sets HEAVY_THREADS", "1 3")

    world.write({"settings.py": "import os; os.environ['HEAVY_THREADS'] = os.urandom(4).hex()"})
    runs = [environment.warm_up(*PYTHON) for _ in range(3)]
    assert all(lines[-1].startswith("cold") for lines in runs)
    assert "prepares its imports differently each time" in runs[-1][0]


@pytest.mark.slow
def test_the_projects_code_and_editable_installs_are_never_loaded(environment, tmp_path):
    mark = "import os; pid = os.getpid()"
    (tmp_path / "editable").mkdir()
    (tmp_path / "editable/edited.py").write_text(mark)
    (environment.packages / "editable.pth").write_text(str(tmp_path / "editable"))
    environment.install("plugin_host", "import edited")
    check = "import own, plugin_host, edited, os\nassert own.pid == edited.pid == os.getpid()\n"
    environment.world.write({"probe.py": check + PROBE, "own.py": mark})
    environment.warm_up(*PYTHON)
    lines = environment.run(*PYTHON)
    assert "plugin_host is not loaded ahead: it imports" in lines[0]
    assert lines[-1] == "warm 1 None"

    environment.world.write({"heavy.py": LIBRARY.replace("version = 1", "version = 'own'")})
    lines = environment.run(*PYTHON)
    assert any("heavy.py has the name of an installed module" in line for line in lines)
    assert lines[-1] == "cold own None"


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()", "starts a thread"),
        ("import socket; kept = socket.socket()", "opens a connection"),
        ("import random; random.seed(0)", "uses the global random state"),
        (f"{AS_IF_A_GPU}; kept = open('/dev/zero')", "opens the GPU"),
        ("import os; rank = os.environ.get('RANK')", "reads RANK"),
        ("import os; 'SPIN_JOB_ID' in dict(os.environ.items()) or os.abort()", "died"),
    ],
)
@pytest.mark.slow
def test_an_import_that_a_fork_cannot_share_is_left_out(environment, text, why):
    environment.install("unsafe", f"{text}\nimport os; pid = os.getpid()")
    environment.world.write({"probe.py": f"import unsafe, os\nassert unsafe.pid == os.getpid()\n{PROBE}"})
    environment.warm_up(*PYTHON)
    lines = environment.run(*PYTHON)
    assert why in lines[0]
    assert lines[-1] == "warm 1 None"


@pytest.mark.slow
def test_cuda_is_not_initialised_in_a_parent(environment):
    (environment.packages / "torch").mkdir()
    environment.install("torch/__init__", "from . import _C, cuda")
    environment.install("torch/cuda", "")
    environment.install("torch/_C", f"def _cuda_init(): open('{environment.folder}/contexts', 'a').write('x')")
    environment.install("eager", "import torch; torch._C._cuda_init()")
    environment.world.write({"probe.py": f"import eager\n{PROBE}"})
    environment.warm_up(*PYTHON)
    assert "eager is not loaded ahead: it initialises CUDA" in environment.run(*PYTHON)[0]
    assert (environment.folder / "contexts").read_text() == "xx"  # by the two jobs


@pytest.mark.slow
def test_what_a_package_imports_is_loaded_though_that_is_left_out(environment):
    environment.install("unsafe", "import os, heavy; os.environ.get('RANK')")
    environment.world.write({"probe.py": f"import unsafe\n{PROBE}"})
    assert [environment.warm_up(*PYTHON)[-1] for _ in range(3)] == ["cold 1 None", "cold 1 None", "warm 1 None"]


@pytest.mark.slow
def test_a_package_that_is_no_longer_imported_is_dropped(environment):
    environment.install("patcher", "import heavy; heavy.version = 'patched'")
    environment.world.write({"probe.py": f"import patcher\n{PROBE}"})
    environment.warm_up(*PYTHON)
    environment.world.write({"probe.py": PROBE})
    goes_cold_once(environment, "the imports of probe.py", "1 None")


def test_no_secret_reaches_a_parent_or_another_job(environment):
    secret = {"env": {"TOKEN": "hunter2-abcdef"}, "flags": ("--warm", "--secret", "TOKEN")}
    command = ("sh", "-c", "COPY=x$TOKEN python probe.py")
    environment.warm_up(*command, **secret)
    assert environment.run(*command, **secret)[-1] == "warm 1 None"
    [parent] = environment.parents()
    with open(f"/proc/{parent['pid']}/mem", "rb", buffering=0) as memory:
        for line in Path(f"/proc/{parent['pid']}/maps").read_text().splitlines():
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            if line.split()[1].startswith("rw"):
                memory.seek(start)
                assert b"hunter2" not in memory.read(end - start)


@pytest.mark.slow
def test_stated_packages_are_the_only_ones_loaded(environment):
    for name in ("stated", "other"):
        environment.install(name, "")
    environment.world.configure(warm=["heavy", "stated"])
    environment.world.write({"probe.py": f"import other\n{PROBE}"})
    environment.warm_up(*PYTHON, flags=())
    assert {*environment.parents()[0]["packages"]} == {"heavy", "stated"}
    assert environment.run(*PYTHON, flags=())[-1] == "warm 1 None"
    assert environment.run(*PYTHON, flags=("--cold",)) == ["heavy is loading", "cold 1 None"]


@pytest.mark.slow
def test_parents_are_few_and_shown_and_disconnect_ends_them(environment):
    for number in range(MOST_PARENTS + 1):
        environment.warm_up(*PYTHON, flags=("--warm", "-e", f"PYTHONHASHSEED={number}"))
    shown = environment.parents()
    assert len(shown) == MOST_PARENTS
    assert all(parent["memory"] > 1 << 20 for parent in shown)
    assert "probe.py in" in environment.world.spin("status").stdout
    environment.world.spin("disconnect")
    assert not any(psutil.pid_exists(parent["pid"]) for parent in shown)


@pytest.mark.slow
def test_a_parent_exits_when_it_has_been_idle_and_not_while_a_job_runs(monkeypatch, tmp_path_factory):
    def start(name):
        stack = resource.getrlimit(resource.RLIMIT_STACK)
        python = {"executable": sys.executable, "options": [], "path": sys.path, "stack": stack}
        return parents.ParentProcess(f"{folder}/{name}", {**python, "processors": sorted(os.sched_getaffinity(0))}, {})

    assert parents.IDLE_LIMIT == 30 * 60
    folder = tmp_path_factory.mktemp("s")
    (busy := start("busy")).jobs.add("a job")
    idle = start("idle")
    monkeypatch.setattr(parents, "IDLE_LIMIT", 1.5)
    wait_until(lambda: not psutil.pid_exists(idle.pid), "the idle one to exit")
    assert psutil.pid_exists(busy.pid)
    busy.jobs.clear()
    wait_until(lambda: not psutil.pid_exists(busy.pid), "the other to exit")
    assert not list(folder.iterdir())


@pytest.mark.slow
def test_a_cold_job_that_keeps_waiting_for_imports_is_told_once(environment):
    for number in range(4):
        environment.install(f"slow{number}", "import time; time.sleep(0.3)")
    runs = [environment.run("python", "-c", "import slow0, slow1, slow2, slow3, heavy", flags=()) for _ in range(4)]
    assert [any("--warm" in line for line in lines) for lines in runs] == [False, False, True, False]


def test_only_what_comes_before_the_last_preparation_is_the_preamble():
    program = parse("p", "x", "import os, a.b as c\nos.environ['A'] = '1'  \nfrom d.e import f; os.environ['B'] == 2\n")
    assert program.imports == {"os", "a", "d"}
    assert program.preamble == ("import os, a.b as c", "os.environ['A'] = '1'")


def test_only_a_literal_is_a_constant():
    values = {"A": '"1"  # why', "B": "f'{rank}'", "C": "'a' + b + 'c'", "D": "name"}
    text = "".join(f"os.environ['{name}'] = {value}\n" for name, value in values.items())
    assert parse("p", "x", text).constants() == {"A"}
