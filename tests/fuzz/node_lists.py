"""Node lists: as a range, a jump, a selector, a hostfile, and YAML."""

import contextlib
import re

from spin.config import SetConfig, fold_names, select_nodes
from spin.config.document import parse_document
from spin.config.hosts import parse_jump
from spin.config.nodes import name_nodes, read_hostfile, read_nodes
from spin.config.ranges import MAX_NODES, expand
from spin.config.text import read_text
from spin.config.value import Value
from spin.errors import UsageError

SEEDS = [
    b"gpu[0-3,7],big",
    b"r[1-2]n[08-10],box:220[1-2]",
    b"ssh://ada@example.org@[fe80::1%eth0]:22,2001:db8::7",
    b"0,2-3,gpu[1-2]",
    b"# rack 1\r\na\tslots=8 max_slots=8\r\n\r\nb[1-2] slots = 2  # new\r\n",
    "a\nb slots=2\n".encode("utf-16"),
    b'- gpu[0-1]\n- &b {host: "10.0.0.[4-5]", name: "n[0-1]", address: "a[1-2]", slots: 4}\n- {<<: *b, host: "c,d"}\n',
    b'["n[0-99999999999]", "\\u00e9", !!str x]',
]
INERT = re.compile(r"[\w:][\w.+@:%-]*", re.ASCII)  # to a shell and to getopt
FOUR_NODES = SetConfig("s", name_nodes(read_nodes(Value("gpu[0-2],big"))))


def checker(scratch):
    path = scratch / "hosts"

    def check(data):
        text = data.decode(errors="surrogateescape")  # as on a command line
        path.write_bytes(data)
        for one in (check_range, check_jump, check_selector):
            with contextlib.suppress(UsageError):
                one(text)
        check_list(lambda: read_nodes(Value(text)), place="")
        check_list(lambda: read_hostfile(Value(str(path))), place=str(path))
        check_list(lambda: read_nodes(parse_document(path, read_text(path))), place=str(path))

    return check


def check_range(text):
    names = expand(text)
    assert len(names) <= MAX_NODES and all(names)


def check_jump(text):
    jump = parse_jump(text)
    assert all(INERT.fullmatch(re.sub(r"[\[\]]", "", hop)) for hop in jump.split(","))
    assert must_parse(parse_jump, jump) == jump


def check_selector(text):
    chosen = select_nodes(FOUR_NODES, text)
    assert chosen and list(chosen) == [node for node in FOUR_NODES.nodes if node in chosen]


def check_list(read, place):
    try:
        nodes = name_nodes(read())
    except UsageError as error:
        assert place in error.cause
        assert len(str(error)) < len(place) + 1000, "a message quotes only the start of a long text"
        return
    names = [node.name for node in nodes]
    assert len({name.lower() for name in names}) == len(nodes) <= MAX_NODES
    for node in nodes:
        assert all(INERT.fullmatch(text) for text in (node.name, node.host, node.user or "u", node.address or "a"))
        assert node.port is None or 0 < node.port < 65536
    if nodes:  # what Spin prints of a set, it takes back as --nodes
        assert must_parse(select_nodes, SetConfig("s", nodes), fold_names(names)) == nodes


def must_parse(parser, *arguments):
    try:
        return parser(*arguments)
    except UsageError as error:
        raise AssertionError(f"Spin refuses its own spelling {arguments[-1]!r}") from error
