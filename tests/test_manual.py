"""The README's commands work as written, and the manual's links, options and configuration are real."""

import re
import shlex
import subprocess
from pathlib import Path

import click
import pytest

from spin.cli.app import spinctl
from spin.config import find_project, list_sets
from tests.world import SPINCTL

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [README, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", ROOT / "examples/README.md", *MANUAL]


def readme_commands(program):
    lines = re.findall(rf"(?m)^    ({program} .*)", README.read_text())
    assert lines
    return [shlex.split(line, comments=True) for line in lines]


@pytest.mark.slow
def test_the_readmes_spinctl_commands_train_a_model_on_two_hosts(own_world):
    world = own_world(2, installed=False)
    *four_commands, init = readme_commands("spinctl")
    world.program([SPINCTL, *init[1:]], cwd=world.project.parent)
    project = world.project.parent / init[-1]
    (project / "data").mkdir()
    (project / "data/input.txt").write_text((ROOT / "docs/jobs.md").read_text())  # the nodes have no internet
    aliases = "".join(f"Host gpu{rank}\n  HostName {world.cluster.address(f'node{rank}')}\n" for rank in (0, 1))
    world.cluster.ssh_config.write_text(aliases + world.cluster.ssh_config.read_text())

    *_, ran, logged = [world.program([SPINCTL, *command[1:]], cwd=project).stdout for command in four_commands]
    first, *_, last = map(float, re.findall(r"\[gpu0\] step=\d+ loss=(\S+)", ran))
    assert last < first - 1 and "[gpu1] saved ckpt/" in ran
    assert sorted(logged.splitlines()) == sorted(ran.splitlines())


def test_the_readmes_make_targets_run_the_demo_and_the_tests():
    plans = [
        subprocess.check_output([*command, "--dry-run"], cwd=ROOT, text=True) for command in readme_commands("make")
    ]
    assert "spinctl demo" in plans[0] and "pytest" in plans[1]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_examples_use_commands_and_options_that_exist(page):
    for name, rest in re.findall(r"(?m)(?:^ *|^\$ |`)spinctl ([a-z]+)([^`#&\n]*)", page.read_text()):
        command = spinctl.get_command(click.Context(spinctl), name)
        assert command, name
        known = {"--help", *(flag for option in command.params for flag in option.opts)}
        assert {word for word in shlex.split(rest.partition(" -- ")[0]) if word.startswith("-")} <= known, rest


def test_the_examples_of_spin_yaml_load(tmp_path):
    examples = [text for page in MANUAL for text in re.findall(r"(?s)```yaml\n(.*?)```", page.read_text())]
    assert examples
    for text in examples:
        (tmp_path / "spin.yaml").write_text(text)
        assert list_sets(find_project(tmp_path), warn=pytest.fail)


def test_the_files_that_contributors_are_sent_to_exist():
    paths = re.findall(r"`((?:spin|agent|tests)/[\w/.]+)`", (ROOT / "CONTRIBUTING.md").read_text())
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in MANUAL if f"(docs/{page.name})" not in README.read_text()] == []
