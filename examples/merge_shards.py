"""Turn a sharded checkpoint into the ordinary single file. It needs no GPU, and memory for the whole.

    python merge_shards.py ckpt/shards/shakespeare_transformer

Under torchrun, the nodes first give each other the shards that they lack.
"""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from core import checkpoint, cli, log, shards
from core.errors import UserError
from core.world import World


def main(world: World, args: Namespace) -> None:
    newest = checkpoint.share_newest(world, [args.folder / shards.INDEX, *shards.indexes(args.folder)], job=None)
    if newest is None:
        raise UserError(f"there is no whole save in {args.folder}", "Give a folder such as ckpt/shards/<name>")
    index = checkpoint.load(newest)
    folder = newest.resolve().parents[1]
    out = args.out or folder.parents[1] / f"{folder.name}.pt"
    with world.together():
        if not args.out and out.exists():
            there = checkpoint.load(out, mmap=True)
            if (there["began"], there["step"]) > (index["began"], index["step"]):
                raise UserError(f"{out} is newer than {newest.parent}", "Name another file with --out")

    shards.collect(world, newest.parent, index.pop("files"))
    state = shards.load(world, newest.parent, {"model": 0, "optimizer": 0, "scaler": 0})
    with world.together():
        if world.leads_node:
            checkpoint.save(out, {"scaler": {}} | index | state)
    log.say(f"saved {out} at step {index['step']}")


def parse_args(argv: Sequence[str] | None = None) -> Namespace:
    parser = cli.new_parser(__doc__)
    parser.add_argument("folder", type=Path, help="shards/<name> for its newest save, or one of the saves in it")
    parser.add_argument("--out", type=Path, help="instead of <name>.pt")
    return parser.parse_args(argv)


if __name__ == "__main__":
    cli.launch(main, parse_args())
