"""A parent is used only while it holds just what a cold start would import."""

from pathlib import Path

import psutil
import pytest

from spin_agent.jobs.warm.pool import MOST_PARENTS
from spin_agent.jobs.warm.programs import parse
from tests.warm.conftest import LIBRARY, PROBE

PYTHON = ("python", "probe.py")


def goes_cold_once(environment, why, result, **options):
    first = environment.warm_up(*PYTHON, **options)
    assert why in first[0]
    assert first[-1] == f"cold {result}"
    assert environment.run(*PYTHON, **options) == ["heavy is loading", f"warm {result}"]


def test_each_change_means_a_new_parent(environment):
    world = environment.world
    goes_cold_once(environment, "nothing is loaded ahead", "1 None")
    assert environment.run(*PYTHON, flags=("--warm", "-e", "UNREAD=1"))[-1] == "warm 1 None"
    environment.install("heavy", LIBRARY.replace("version = 1", "version = 22"))
    goes_cold_once(environment, "heavy.py has changed", "22 None")
    environment.install("another", "")
    goes_cold_once(environment, "a package was installed", "22 None")
    goes_cold_once(environment, "HEAVY_THREADS has changed", "22 4", flags=("--warm", "-e", "HEAVY_THREADS=4"))
    world.configure(activate=f". {environment.folder}/bin/activate; true")
    goes_cold_once(environment, "`activate` has changed", "22 None")


def test_a_variable_that_the_script_sets_before_its_import_counts(environment):
    environment.warm_up(*PYTHON)
    for threads in "12":
        environment.world.write({"probe.py": f"import os\nos.environ['HEAVY_THREADS'] = '{threads}'\n{PROBE}"})
        goes_cold_once(environment, "what it sets before them", f"1 {threads}")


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
        ("import os; rank = os.environ.get('RANK')", "reads RANK"),
        ("import os; 'SPIN_JOB_ID' in dict(os.environ.items()) or os.abort()", "died"),
    ],
)
def test_an_import_that_a_fork_cannot_share_is_left_out(environment, text, why):
    environment.install("unsafe", f"{text}\nimport os; pid = os.getpid()")
    environment.world.write({"probe.py": f"import unsafe, os\nassert unsafe.pid == os.getpid()\n{PROBE}"})
    environment.warm_up(*PYTHON)
    lines = environment.run(*PYTHON)
    assert why in lines[0]
    assert lines[-1] == "warm 1 None"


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


def test_stated_packages_are_the_only_ones_loaded(environment):
    for name in ("stated", "other"):
        environment.install(name, "")
    environment.world.configure(warm=["heavy", "stated"])
    environment.world.write({"probe.py": f"import other\n{PROBE}"})
    environment.warm_up(*PYTHON, flags=())
    assert {*environment.parents()[0]["packages"]} - {"torch"} == {"heavy", "stated"}
    assert environment.run(*PYTHON, flags=())[-1] == "warm 1 None"
    assert environment.run(*PYTHON, flags=("--cold",)) == ["heavy is loading", "cold 1 None"]


def test_parents_are_few_and_shown_and_disconnect_ends_them(environment):
    for number in range(MOST_PARENTS + 1):
        environment.warm_up(*PYTHON, flags=("--warm", "-e", f"PYTHONHASHSEED={number}"))
    parents = environment.parents()
    assert len(parents) == MOST_PARENTS
    assert all(parent["memory"] > 1 << 20 for parent in parents)
    assert "probe.py in" in environment.world.spin("status").stdout
    environment.world.spin("disconnect")
    assert not any(psutil.pid_exists(parent["pid"]) for parent in parents)


def test_a_cold_job_that_keeps_waiting_for_imports_is_told_once(environment):
    for number in range(4):
        environment.install(f"slow{number}", "import time; time.sleep(0.3)")
    runs = [environment.run("python", "-c", "import slow0, slow1, slow2, slow3, heavy", flags=()) for _ in range(4)]
    assert [any("--warm" in line for line in lines) for lines in runs] == [False, False, True, False]


def test_only_what_comes_before_the_last_preparation_is_the_preamble():
    program = parse("x", "import os, a.b as c\nos.environ['A'] = '1'  \nfrom d.e import f; x = os.environ['B'] == 2\n")
    assert program.imports == {"os", "a", "d"}
    assert program.preamble == ("import os, a.b as c", "os.environ['A'] = '1'")
