"""The rules about imports that import-linter cannot state. The others are its contracts, in pyproject.toml."""

import ast
import graphlib
import importlib.util
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


class _ForTypeCheckers(ast.NodeTransformer):
    """Drops the imports of typing_extensions that never run."""

    def visit_If(self, node):
        if ast.unparse(node.test) == "TYPE_CHECKING":
            node.body = [one for one in node.body if getattr(one, "module", "") != "typing_extensions"]
        return self.generic_visit(node)


def imports(folder, package):
    """For each module of a package, the dotted names that it imports, in functions too."""
    found = {}
    for path in (ROOT / folder / package).rglob("*.py"):
        *parents, stem = path.relative_to(ROOT / folder).with_suffix("").parts
        names = found[".".join([*parents, stem]).removesuffix(".__init__")] = set()
        for node in ast.walk(_ForTypeCheckers().visit(ast.parse(path.read_text()))):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), ".".join(parents))
                names.update(f"{module}.{alias.name}" for alias in node.names)
    assert found
    return found


def test_the_agent_imports_only_the_standard_library():
    allowed = {*sys.stdlib_module_names, "spin_agent"}
    used = [(module, name) for module, names in imports("agent", "spin_agent").items() for name in names]
    assert [(module, name) for module, name in used if name.split(".")[0] not in allowed] == []


@pytest.mark.parametrize(("folder", "package"), [(".", "spin"), ("agent", "spin_agent"), ("examples", "core")])
def test_no_cycle_passes_through_an_init_file(folder, package):
    """import-linter compares siblings, so it misses a cycle between a package and a module inside it."""
    modules = imports(folder, package)
    graph = {
        module: {name if name in modules else name.rpartition(".")[0] for name in names}
        for module, names in modules.items()
    }
    assert list(graphlib.TopologicalSorter(graph).static_order())  # raises CycleError, which names the modules


# All that a warm command may import, beside Spin's modules and what these import themselves. Each addition costs every
# command time: import it in the function that needs it instead.
_FOR_PUSH = (
    "__future__, atexit, bisect, concurrent.futures, dataclasses, fcntl, gc, getpass, glob, hashlib, json, math"
    ", pathlib, pwd, resource, shlex, signal, socket, struct, typing, zlib"
)
_FOR_RUN = f"{_FOR_PUSH}, click, heapq, locale"


def imported_by(result):
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines() if line.startswith("import time:")}


@pytest.mark.parametrize(
    ("command", "libraries", "most_of_spins"),
    [(["push"], _FOR_PUSH, 72), (["run", "--push", "--all", "--", "true"], _FOR_RUN, 110)],
    ids=["push", "run"],
)
def test_a_warm_command_imports_little(ssh_world, command, libraries, most_of_spins):
    profile = {"PYTHONPROFILEIMPORTTIME": "1"}
    ssh_world.spin(*command)
    ssh_world.write({"edited": "1"})
    loaded = imported_by(ssh_world.spin(*command, env=profile))
    allowed = imported_by(ssh_world.program([sys.executable, "-c", f"import {libraries}"], env=profile))
    spins = {name for name in loaded if name.partition(".")[0] in ("spin", "spin_agent")}
    assert loaded - spins - allowed == set()
    assert 0 < len(spins) <= most_of_spins, sorted(spins)
