import os
import shlex


class FakeGpus:
    """A folder with an nvidia-smi in it, which answers in the real one's formats."""

    def __init__(self, folder, count):
        self.folder = folder
        self._uuids = [f"GPU-{os.urandom(8).hex()}" for _ in range(count)]
        folder.mkdir(parents=True)
        rows = [f"{index}, {uuid}, NVIDIA H100, 0, 4, 81559\n" for index, uuid in enumerate(self._uuids)]
        (folder / "gpus").write_text("".join(rows))
        self.set_users({})
        (folder / "nvidia-smi").write_text(
            '#!/bin/sh\ncase "$1" in --query-gpu=*) cat "${0%/*}/gpus";; *) cat "${0%/*}/apps";; esac\n'
        )
        (folder / "nvidia-smi").chmod(0o755)

    @classmethod
    def on_node(cls, home, count):
        """Put it on the PATH of a node's login shell."""
        (home / ".profile").write_text("PATH=~/bin:$PATH\n")
        return cls(home / "bin", count)

    def set_users(self, pids_by_gpu):
        rows = [f"{self._uuids[index]}, {pid}, 20000\n" for index, pid in pids_by_gpu.items()]
        (self.folder / "apps").write_text("".join(rows))


def until(path):
    """Shell text that blocks until the test creates a file."""
    return f"until [ -e {shlex.quote(str(path))} ]; do sleep 0.05; done"
