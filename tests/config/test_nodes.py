import json
import os
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spin.config import Node, SetConfig, fold_names, select_nodes
from spin.config.ranges import expand
from spin.errors import UsageError


@pytest.fixture
def nodes(load):
    return lambda listed, **keys: load(json.dumps({"sets": {"s": {"nodes": listed, **keys}}})).nodes


@pytest.fixture
def hostfile(load, root):
    def read(content):
        (root / "hosts").write_bytes(content)
        return load("sets: {s: {hostfile: hosts}}").nodes

    return read


@pytest.mark.parametrize(
    ("listed", "names"),
    [
        ("gpu[0-1,7], big", "gpu0 gpu1 gpu7 big"),
        ("n[08-10]", "n08 n09 n10"),
        ("r[1-2]n[9-10]", "r1n9 r1n10 r2n9 r2n10"),
        (["box:220[1-2]", "box", "other:22"], "box-2201 box-2202 box other"),
        ([{"host": "10.0.0.[4-5]", "name": "gpu[0-1]"}], "gpu0 gpu1"),
    ],
)
def test_names(nodes, listed, names):
    assert [node.name for node in nodes(listed)] == names.split()


@pytest.mark.parametrize(
    ("text", "user", "host", "port"),
    [
        ("ada@example.org@box:2222", "ada@example.org", "box", 2222),
        ("ssh://ada@box", "ada", "box", None),
        ("2001:db8::22", None, "2001:db8::22", None),
        ("ada@[fe80::1%eth0]:22", "ada", "fe80::1%eth0", 22),
    ],
)
def test_destinations(nodes, text, user, host, port):
    assert nodes(text) == (Node(host, host, user, port),)


@pytest.mark.parametrize(
    "text",
    ["-oProxyCommand=id", "a b", "a;id", "$(id)", "`id`", "a|b", "%h", "a/b", "..", "-l@a", "a b@c", "a@-b", "::1%$x"],
)
def test_nothing_that_ssh_or_a_shell_would_interpret_gets_through(nodes, text):
    with pytest.raises(UsageError, match="is not a valid"):
        nodes([text])
    with pytest.raises(UsageError, match="is not a valid"):
        nodes("a", jump=f"gate,{text}")
    with pytest.raises(UsageError, match="is not a valid"):
        nodes([{"host": "a", "address": text}])


@pytest.mark.parametrize(
    ("listed", "words"),
    [
        ("n[0-99999999999999]", "more than 4096"),
        ("[0-999][0-999][0-999]", "more than 4096"),
        (["a[1-4096]", "b"], "at most 4096"),
        ("n[3-1]", "backwards"),
        ("n[0-03]", "padded unevenly"),
        ("n[a-c]", "not a range"),
        ("n[0-3", "unbalanced"),
        ("a:65536", "not a port"),
        ("a:", "not a port"),
        ("n[0-1],n1", "n1 is listed twice"),
        ("ada@box,bob@box", "two nodes are named 'box'"),
        ("box,BOX", "two nodes are named"),
        ([{"host": "a", "name": "../x"}], "cannot name a node"),
        ([{"host": "a", "name": "1"}], "would read as a position"),
        ([{"host": "a[0-1]", "name": "x"}], "Give each host its own"),
        ([{"name": "x"}], "no `host`"),
    ],
)
def test_bad_lists(nodes, listed, words):
    with pytest.raises(UsageError, match=re.escape(words)):
        nodes(listed)


def test_hostfile(hostfile):
    content = "# rack 1\r\na\tslots=8 max_slots=8\r\n\r\n  b[1-2] slots = 2  # new\r\nc:2222"
    found = [(node.name, node.port, node.slots) for node in hostfile(content.encode("utf-16"))]
    assert found == [("a", None, 8), ("b1", None, 2), ("b2", None, 2), ("c", 2222, None)]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"a\nb c", "hosts:2: unexpected 'c'"),
        (b"a\nb slots=0", "hosts:2: slots must be"),
        (b"a\n\na", "hosts:3: a is listed twice"),
        (b"# none", "lists no hosts"),
    ],
)
def test_bad_hostfiles(hostfile, content, words):
    with pytest.raises(UsageError, match=words):
        hostfile(content)


def test_a_hostfile_must_be_a_file(load, root):
    os.mkfifo(root / "fifo")
    for name, words in [("missing", "No such file"), ("fifo", "not a regular file")]:
        with pytest.raises(UsageError, match=f"spin.yaml:1: .*{words}"):
            load(f"sets: {{s: {{hostfile: {name}}}}}")


def test_fold_names():
    assert (
        fold_names(["gpu3", "gpu0", "big", "gpu1", "gpu2", "n09", "n10", "n12", "x1"]) == "gpu[0-3],big,n[09-10,12],x1"
    )


@settings(derandomize=True, database=None, deadline=None)
@given(st.sets(st.tuples(st.sampled_from(["a", "a1-", "::"]), st.text("019", max_size=3), st.sampled_from(["", "x"]))))
def test_folding_loses_nothing(parts):
    names = {"".join(part) for part in parts}
    assert sorted(expand(fold_names(sorted(names)))) == sorted(names)


CONFIG = SetConfig("s", tuple(Node(name, name) for name in ["gpu0", "gpu1", "gpu2", "big"]), (Node("spare", "spare"),))


@pytest.mark.parametrize(
    ("selector", "names"),
    [
        (None, "gpu0 gpu1 gpu2 big"),
        ("0,2", "gpu0 gpu2"),
        ("2-3", "gpu2 big"),
        ("spare,gpu[1-2],1", "gpu1 gpu2 spare"),
    ],
)
def test_select_nodes(selector, names):
    assert [node.name for node in select_nodes(CONFIG, selector)] == names.split()


@pytest.mark.parametrize(
    ("selector", "words"),
    [("4", "from 0 to 3"), ("2-1", "backwards"), ("bug", "Did you mean 'big'"), ("", "names no node")],
)
def test_bad_selectors(selector, words):
    with pytest.raises(UsageError, match=words):
        select_nodes(CONFIG, selector)


def test_a_complaint_does_not_quote_all_of_a_long_text():
    with pytest.raises(UsageError) as caught:
        expand(f"n[{'x' * 5000}]")
    assert len(str(caught.value)) < 1000 and "is not a range" in str(caught.value)


def test_the_longest_folded_list_is_read_back():
    names = [f"n{number:09}" for number in range(0, 2 * 4096, 2)]
    assert expand(fold_names(names)) == names
