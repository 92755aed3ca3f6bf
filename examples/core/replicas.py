"""Keeping one file the same on every node, through the process group. All of these are collectives."""

from contextlib import ExitStack
from pathlib import Path

from core import log
from core.errors import UserError
from core.files import CHUNK_BYTES, atomic_write, sha256
from core.world import World


def replicate(world: World, path: Path) -> bool:
    """Give `path` to the nodes that lack it, and confirm that all hold the same. False if no node has it."""
    holders = world.gather(path.is_file())
    if not any(holders):
        return False
    if not all(holders):
        log.say(f"copying {path} from rank {holders.index(True)} to the nodes that lack it")
        send(world, path, source=holders.index(True), wanted=not holders[world.rank])
    confirm(world, path)
    return True


def confirm(world: World, path: Path) -> None:
    if world.size == 1:
        return
    with world.together():
        mine = sha256(path)
    digests = world.gather(mine)
    for rank, digest in enumerate(digests):
        if digest != digests[0]:
            raise UserError(
                f"{path} differs between rank 0 (sha256 {digests[0][:12]}) and rank {rank} ({digest[:12]})",
                "Delete the wrong copy, and it will be replaced",
            )


def send(world: World, path: Path, source: int, wanted: bool) -> None:
    """Stream rank `source`'s copy of `path` onto each node where it is `wanted`."""
    with ExitStack() as files:
        with world.together():
            reader = files.enter_context(path.open("rb")) if world.rank == source else None
            writer = files.enter_context(atomic_write(path)) if wanted and world.leads_node else None
        while chunk := world.broadcast(reader.read(CHUNK_BYTES) if reader else None, source):
            with world.together():
                if writer:
                    writer.write(chunk)
        with world.together():
            files.close()
