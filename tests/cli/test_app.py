"""The commands that need no node, and bad input to those that do."""

import json
from pathlib import Path

import click
import pytest

import spin
from spin.cli.app import spinctl
from spin.config import find_project, load_set
from spin.sync.ignore import Ignore
from spin.sync.scan import walk
from tests import reference
from tests.jobs.support import job_folder
from tests.world import SPINCTL

ROOT = Path(__file__).parents[2]


def test_sets_are_created_listed_and_deleted(ssh_world):
    def listed():
        sets = json.loads(ssh_world.program([SPINCTL, "list", "--json"]).stdout)["sets"]
        return {one["name"]: [node["name"] for node in one["nodes"]] for one in sets}

    ssh_world.program([SPINCTL, "create", "mine", "node[0-1]"])
    assert listed() == {"myset": ["node0", "node1"], "mine": ["node0", "node1"], "local": ["local0", "local1"]}
    job = ssh_world.program([SPINCTL, "run", "mine", "-d", "--", "sleep", "600"]).stdout.strip()
    assert f"job {job} is still running" in ssh_world.program([SPINCTL, "delete", "mine"]).stderr
    assert "mine" not in listed()
    assert ssh_world.json("stop", job)["state"] == "stopped"


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["push", "mysett"], "Did you mean 'myset'?"),
        (["psuh", "myset"], "No such command"),
        (["run", "myset"], "Put it after `--`"),
        (["run", "myset", "--nodes", "7", "--", "true"], "7"),
        (["run", "myset", "--all", "--nodes", "0", "--", "true"], "exclude each other"),
        (["run", "myset", "--timeout", "soon", "--", "true"], "soon"),
        (["run", "myset", "-e", "A", "--", "true"], "A=VALUE"),
        (["run", "myset", "--", "torchrun", "--nnodes=", "train.py"], "single quotes"),
        (["logs", "myset", "nosuchjob"], "spinctl jobs myset"),
        (["ls", "myset", "../.."], "outside the project"),
    ],
)
def test_bad_usage_exits_with_2_and_says_what_to_do(local_world, arguments, complaint):
    result = local_world.program([SPINCTL, *arguments], code=2)
    assert complaint in result.stderr and "Traceback" not in result.stderr and not result.stdout


def test_bad_yaml_is_reported_by_file_and_line_with_a_traceback_only_on_request(local_world):
    local_world.write({"spin.yaml": "env: {A: b}\nactivat: true\n"})
    error = local_world.spin("push", code=2).stderr
    assert "spin.yaml:2" in error and "'activate'" in error and "Traceback" not in error
    assert local_world.spin("push", code=2).stderr == error  # now from the cache
    assert "Traceback" in local_world.spin("push", "--debug", code=2).stderr


def test_init_seeds_an_ignore_file_that_means_what_git_meant(tmp_path):
    files = ["a.log", "a.py", "sub/b.tmp", "sub/keep.log", "sub/deep/b.tmp", "sub/top", "sub/deep/top", "b.tmp"]
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / ".gitignore").write_text("*.log\n")
    (tmp_path / "sub/.gitignore").write_text("*.tmp\n!keep.log\n/top\n")
    assert [path.name for path in spin.init(tmp_path)] == ["spin.yaml", ".spinignore"]
    assert set(walk(tmp_path, Ignore(tmp_path)).files) & set(files) == {"a.py", "b.tmp", "sub/keep.log", "sub/deep/top"}

    (tmp_path / "spin.yaml").write_text("project: mine\n")
    assert spin.init(tmp_path) == [] and (tmp_path / "spin.yaml").read_text() == "project: mine\n"


@pytest.mark.parametrize(
    ("files", "command"),
    [
        (["pyproject.toml", "uv.lock"], "uv sync --frozen"),
        (["requirements.txt"], "pip install -r requirements.txt"),
        (["pyproject.toml"], "pip install --editable ."),
    ],
)
def test_init_proposes_a_setup_from_what_it_finds(tmp_path, files, command):
    for name in files:
        (tmp_path / name).touch()
    spin.init(tmp_path)
    with (tmp_path / "spin.yaml").open("a") as file:
        file.write("sets: {myset: {nodes: a}}\n")
    config = load_set("myset", find_project(tmp_path))
    assert command in config.setup.run and list(config.setup.when) == files and ".venv" in config.activate


def test_init_copies_the_examples_but_overwrites_nothing(tmp_path):
    spin.init(tmp_path, example=True)
    assert (tmp_path / "train.py").read_bytes() == (ROOT / "examples/train.py").read_bytes()
    (tmp_path / "train.py").write_text("mine")
    with pytest.raises(spin.UsageError, match=r"train\.py"):
        spin.init(tmp_path, example=True)
    assert (tmp_path / "train.py").read_text() == "mine"


def test_every_command_has_an_example_and_the_reference_is_current():
    context = click.Context(spinctl)
    for name in spinctl.list_commands(context):
        assert f"spinctl {name}" in spinctl.get_command(context, name).help
    assert (ROOT / "docs/commands.md").read_text() == reference.render(), "run `make reference`"


def test_a_warm_command_imports_nothing_heavy(local_world):
    local_world.spin("push")
    imports = local_world.spin("run", "--push", "--", "true", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "spin.syncset" in loaded and not loaded & {
        "click",
        "torch",
        "rich",
        "asyncssh",
        "cryptography",
        "watchfiles",
        "asyncio",
        "yaml",
    }


@pytest.mark.parametrize("flags", [[], ["--all"], ["--push", "--all", "--warm"]])
def test_a_plain_run_starts_the_job_that_click_would(local_world, flags):
    def spec(*more):
        local_world.spin("run", *flags, *more, "--", "echo", "--all", "--", "$SPIN_NNODES")
        job = local_world.json("jobs")["jobs"][0]["id"]
        found = json.loads((job_folder(local_world, job) / "spec.json").read_text())
        return {
            key: value
            for key, value in found.items()
            if key not in ("id", "folder", "token", "submitted", "master_port")
        }

    local_world.spin("push")
    assert spec() == spec("--show-ranks")
