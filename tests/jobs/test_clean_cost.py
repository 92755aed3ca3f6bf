"""What `clean` costs where all nodes share a home."""

import os

import pytest

from spin.jobs.clean import clean
from spin_agent.jobs.folder import JobFolder
from spin_agent.shared.paths import NodePaths
from tests.jobs.test_following_cost import Nodes
from tests.sync.files import put


def sharing_a_home(folder, count, shared_workspace):
    """Each has the record of one job that stays. The home has an old agent, and each workspace a half-made copy."""
    nodes = Nodes(folder, count)
    for name in nodes.names:
        nodes.paths[name] = NodePaths(name, f"{folder}/{'all' if shared_workspace else name}", f"{folder}/state")
        nodes.finish(name, nodes.names, witnesses=count)
        put(folder / nodes.paths[name].home, {"work/.spin/jobs/job/out": b"1", "work/.spin/jobs/0badf00d.tmp/a": b"1"})
    put(folder, {f"state/agents/{'0' * 16}/a.py": b"1"})
    return nodes


@pytest.mark.parametrize("shared_workspace", [True, False])
def test_neither_bytes_nor_reads_for_each_node_grow_with_the_nodes(tmp_path, monkeypatch, shared_workspace):
    reads, spec, costs = [], JobFolder.spec, []
    monkeypatch.setattr(JobFolder, "spec", lambda folder: reads.append(folder) or spec(folder))
    for count in (6, 24):
        nodes = sharing_a_home(tmp_path / str(count), count, shared_workspace)
        reads.clear()
        assert clean(nodes.context, 3600, None).bytes_freed == 1 + (1 if shared_workspace else count)
        assert all(os.listdir(f"{paths.home}/work/.spin/jobs") == ["job"] for paths in nodes.paths.values())
        costs.append((sum(nodes.sizes) / count, len(reads) / count))
    assert all(large < 1.1 * small for small, large in zip(*costs, strict=True)), costs
