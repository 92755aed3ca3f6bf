"""A small sample of all that Spin stores. A release that changes a format adds its own, and keeps the earlier ones:

python -m tests.formats.sample tests/formats/format-N.tar.gz
"""

import contextlib
import io
import sys
import tarfile
from pathlib import Path

from tests.cluster import CONTROLLER, LocalCluster
from tests.sync.files import put
from tests.world import SPINCTL, World

EXAMPLES = Path(__file__).parents[2] / "examples"
TRAIN = [
    *(sys.executable, EXAMPLES / "train.py", "--preset=tiny", "--data=text.txt", "--checkpoint=model.pt"),
    *("--layers=1", "--heads=1", "--width=8", "--feed_forward=8", "--context=8"),
]
_FILES = {
    "text.txt": "the quick brown fox jumps over the lazy dog\n" * 20,
    "work.sh": 'echo "step=1 loss=2.5 on $SPIN_NODE_NAME"; echo "result of $SPIN_NODE_NAME" >result\n',
    "crash.sh": 'echo "attempt $SPIN_ATTEMPT"; exit 7\n',
    "ranks.sh": "echo launching; for rank in 0 1; do RANK=$rank python3 -c \"print('rank $rank')\"; done\n",
    "save.sh": 'mkdir -p saves; echo "shard $SPIN_NODE_RANK" >"saves/$SPIN_NODE_RANK"\n',
    "data/set": "copied\n",
    ".spinignore": "/data\n/model.pt\n",
    "spin.yaml": "project: sample\nsetup: echo ran >>setups\n",
}
_KEPT = ["project", ".config/spin", ".local/state/spin/local", ".local/state/spin/nodes/*/jobs", "**/nodes/*/sweeps"]
_HOME = b"/home/sample"  # records hold absolute paths


@contextlib.contextmanager
def empty_world():
    with LocalCluster(2) as cluster, contextlib.closing(World(cluster)) as world:
        world.project = cluster.home(CONTROLLER) / "project"
        world.env["SPIN_USER"] = "sample"
        yield world


def unpack(archive, world):
    home = world.cluster.home(CONTROLLER)
    with tarfile.open(archive) as tar:
        for member in tar:
            data = tar.extractfile(member).read()
            put(home, {member.name: data.replace(_HOME, bytes(home)) if member.name.endswith(".json") else data})


def _use(world):
    world.write(_FILES)
    world.program([SPINCTL, "create", "myset", "node[0-1]", "--transport", "local"])
    world.write({"work.sh": "an earlier version, so that the ledger gets an amendment"})
    world.spin("push")
    world.write(_FILES)
    world.spin("push")
    world.spin("copy", "data", "--from", "local")
    world.spin("run", "--all", "--name", "plain", "--", "sh", "work.sh")
    world.spin("run", "--all", "--name", "isolated", "--isolate", "-e", "A=b", "--", "sh", "work.sh")
    world.spin("run", "--name", "crashed", "--restarts", "1", "--", "sh", "crash.sh", code=7)
    world.spin("run", "--name", "ranked", "--", "sh", "ranks.sh")
    world.spin("run", "--name", "lone", "--nodes", "1", "--", "python3", "-c", "print('alone')")
    world.spin("run", "--all", "--name", "saved", "--isolate", "--checkpoints", "saves", "--", "sh", "save.sh")
    world.spin("sweep", "--name", "grid", "-p", "loss=3,1,2", "--", "echo", "loss={loss}")
    world.program([*TRAIN, "--steps=3"])


def _pack(home, archive):
    with tarfile.open(archive, "w:gz") as tar:
        for path in sorted(inner for kept in _KEPT for top in home.glob(kept) for inner in top.rglob("*")):
            if path.is_file() and not path.is_symlink():
                data = path.read_bytes()
                data = data.replace(bytes(home), _HOME) if path.suffix == ".json" else data
                member = tarfile.TarInfo(str(path.relative_to(home)))
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))


if __name__ == "__main__":
    with empty_world() as world:
        _use(world)
        _pack(world.cluster.home(CONTROLLER), sys.argv[1])
