from dataclasses import fields

import pytest
import yaml

from spin.config import Node, SetConfig
from spin.config.keys import KEYS, RENAMED_KEYS
from spin.errors import UsageError

FULL = """\
activate: . .venv/bin/activate
env: {A: top, B: top}
lost_after: 1m
on_end: ./notify.sh
sets:
  s:
    nodes:
      - gpu[0-1]  # größe
      - {host: ubuntu@203.0.113.7:2222, name: big, address: 10.0.0.7, slots: 4}
    spares: [gpu8]
    transport: asyncssh
    identity: ~/.ssh/key.pem
    jump: me@a:22, b
    python: /opt/bin/python
    workdir: /scratch/{user}/{project}
    peer_ports: 29600-29699
    env: {B: own}
    shared: [./data//raw/, cache]
    log_limit: 64KB
    on_end:
"""
SET = "sets:\n  s:\n    nodes: a\n"


@pytest.fixture(params=["libyaml", "python"], autouse=True)
def either_parser(request, monkeypatch):
    if request.param == "python":
        monkeypatch.delattr(yaml, "CBaseLoader", raising=False)


def test_every_key(load, root, home):
    assert load(FULL) == SetConfig(
        name="s",
        nodes=(Node("gpu0", "gpu0"), Node("gpu1", "gpu1"), Node("big", "203.0.113.7", "ubuntu", 2222, "10.0.0.7", 4)),
        spares=(Node("gpu8", "gpu8"),),
        transport="asyncssh",
        identity=str(home / ".ssh/key.pem"),
        jump="me@a:22,b",
        python="/opt/bin/python",
        workdir="/scratch/{user}/{project}",
        peer_ports=(29600, 29699),
        activate=". .venv/bin/activate",
        env={"A": "top", "B": "own"},
        shared=("data/raw", "cache"),
        shared_folders=("data/raw",),
        on_end=None,
        lost_after=60,
        silence_limit=60,
        log_limit=65536,
        source=root / "spin.yaml",
    )


def test_the_key_table_matches_the_model():
    derived = {"name", "source", "shared_folders", "warnings", "silence_limit"}
    assert {field.name for field in fields(SetConfig)} - derived == {*KEYS, *RENAMED_KEYS} - {"hostfile"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_files_from_other_systems(load, encoding, line_end):
    assert load(("\ufeff" + FULL).replace("\n", line_end).encode(encoding)) == load(FULL)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
def test_a_file_with_nul_bytes_is_refused(load, encoding):
    with pytest.raises(UsageError, match=r"spin.yaml holds NUL bytes.*Save it as UTF-8"):
        load(FULL.encode(encoding))


def test_values_mean_what_was_typed(load):
    typed = ["no", "3.10", "007", "1:30", "null", "~", "1e3", "$HOME", "2024-01-02"]
    lines = "".join(f"  V{index}: {text}\n" for index, text in enumerate(typed))
    assert list(load(f"{SET}env:\n{lines}  EMPTY: ''").env.values()) == [*typed, ""]


def test_anchors_and_merges(load):
    config = load("sets:\n  base: &base {nodes: a, jump: gate}\n  s:\n    nodes: b\n    <<: *base\n")
    assert (config.nodes[0].name, config.jump) == ("b", "gate")


def test_a_broken_set_blocks_no_other(load):
    assert load(f"{SET}  other: {{hostfile: missing.txt}}").name == "s"


ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("content", "line", "words"),
    [
        (SET + "    identiy: k", 4, "unknown key 'identiy'. Did you mean 'identity'?"),
        (SET + "Env:\n  A: b", 4, "Did you mean 'env'?"),
        (SET + "jump: b", 4, "belongs to a set"),
        (SET + "    transport: ssh", 4, "Did you mean 'openssh'?"),
        (SET + "    nodes: b", 4, "already set on line 3"),
        (SET + "    hostfile: h", 4, "both `nodes` and `hostfile`"),
        (SET + "    workdir: ~/{projet}", 4, "Did you mean '{project}'?"),
        (SET + "    workdir: $SCRATCH/x", 4, "no shell expands"),
        (SET + "    peer_ports: 9-1", 4, "backwards"),
        (SET + "    python: -c", 4, "does not name a program"),
        (SET + "    spares: [a]", 4, "listed twice"),
        (SET + "lost_after: 0.5", 4, "minimum is 1s"),
        (SET + "log_limit: 63KB", 4, "minimum is 64KB"),
        (SET + "shared: [a/../..]", 4, "inside the project"),
        (SET + "shared: /data", 4, "inside the project"),
        (SET + "env: {HCA: mlx5_0,mlx5_1}", 4, "Quote a value that holds a comma"),
        (SET + "env: {A-B: c}", 4, "cannot name an environment variable"),
        (SET + "env: [A=b]", 4, "expected `key: value` pairs"),
        (SET + 'env: {A: "\\0"}', 4, "NUL"),
        (SET + "activate: [a, b]", 4, "expected text"),
        (SET + "activate: !!python/name:os.system x", 4, "tags"),
        (SET + "activate: echo a: b", 4, "in quotes"),
        (SET + "activate: \x1b", 4, "control character U+001B"),
        (SET + "project: ../up", 4, "cannot name a project"),
        (SET + "---\nproject: p", 5, "second YAML document"),
        (SET.encode() + b"# caf\xe9", 4, "not UTF-8"),
        ("sets:\n\ts: {}", 2, "tabs"),
        ("project:\xa0p\n# note\n" + SET, 1, "no-break"),
        (f"```yaml\n{SET}```", 1, "Markdown fence"),
        ("sets:\n  s:\n    nodes: [gpu[0-3]]", 3, "a range needs quotes"),
        ("sets:\n  s:\n    nodes:\n      - [::1]:22\n", 4, "IPv6 address in brackets needs quotes"),
        ("sets:\n  s:\n", 2, "has no nodes"),
        ("sets:\n  a/b: {nodes: a}", 2, "cannot name a set"),
        ("sets: &loop {s: *loop}", 1, "no earlier anchor"),
        pytest.param("env: " + "[" * 30 + "]" * 30, 1, "levels deep", id="deep"),
        pytest.param(ALIAS_BOMB, 6, "expands to more than", id="alias-bomb"),
    ],
)
def test_mistakes_are_placed_and_explained(load, root, content, line, words):
    with pytest.raises(UsageError) as caught:
        load(content)
    assert str(caught.value).startswith(f"{root}/spin.yaml:{line}: ")
    assert words in str(caught.value)
