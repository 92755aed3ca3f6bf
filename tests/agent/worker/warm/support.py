"""What the tests and benchmarks of warm starts share."""

from tests.cluster import wait_until

# On PYTHONPATH, this makes each Python say how it started, whatever its script.
TELLTALE = "import os, sys; os.write(2, b'forked\\n' * ('_spin_worker.warm.worker' in sys.modules))"


def parents(world):
    return [parent for node in world.json("status")["nodes"] for parent in node["warm"]]


def await_parents(world):
    wait_until(lambda: all(one["idle"] and not one["loading"] for one in parents(world)), "the imports", 240)


def cold_and_warm(world, arguments, *, pythons, result):
    """Run a job cold and then warm, and return `result(output)` for each. In the second, `pythons` must be forks."""

    def run(how):
        return world.spin("run", "--push", how, "-e", "PYTHONPATH=telltale", *arguments).stdout

    world.write({"telltale/sitecustomize.py": TELLTALE})
    output = run("--cold")
    assert "] forked" not in output
    cold = result(output)
    result(run("--warm"))
    await_parents(world)
    output = run("--warm")
    assert output.count("] forked") == pythons and "] spin: " not in output, output
    return cold, result(output)
