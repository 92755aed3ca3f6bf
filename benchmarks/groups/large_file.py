"""A small change inside a large file."""

import os

from .. import trees, usage
from ..lab import Lab
from ..registry import benchmark
from ..rows import MB, Row, at_most
from ..sampling import interleave, megabytes_sent, peak_megabytes, seconds

MEGABYTES = 2000
MEMORY = at_most(150)


@benchmark("change", repeats=1)
def change(settings):
    """Bytes sent and memory used when 1 MB changes inside 2 GB that do not compress."""
    megabytes = max(MEGABYTES // settings.shrink, 3)
    with Lab.open(2, on_disk=True) as lab:
        path = lab.project / "weights.bin"
        with path.open("wb") as file:
            file.writelines(os.urandom(MB) for _ in range(megabytes))

        def push():
            trees.settle()
            sample = lab.time_spin("push")
            trees.check_copies(lab.project, lab.workspaces())
            return sample

        def change_and_push():
            with path.open("r+b") as file:
                file.seek(megabytes * MB // 2)  # not on a power of two, so the change straddles chunks
                file.write(os.urandom(MB))
            return push()

        lab.connect()
        first = push()
        (changes,) = interleave(settings.repeats, change_and_push)
        agent = usage.peak_resident_megabytes(usage.agents(lab))
    work = f"1 MB changed in {megabytes:,} MB, on disk, 2 nodes, near, warm"
    yield Row(work, "s", seconds(changes), "its first push", seconds([first]))
    yield Row(f"{work}: sent", "MB", megabytes_sent(changes), target=at_most(5))
    controller = max(peak_megabytes([first, *changes]))
    yield Row(f"{work}: spinctl's peak memory, first push included", "MB", [controller], target=MEMORY)
    yield Row(f"{work}: an agent's peak memory, first push included", "MB", [agent], target=MEMORY)
