"""Runs on the node, sent as text: install the agent unless this version is there, then bridge to it.

It must parse on any Python 3, if only to say that the Python is too old.
"""

import io
import json
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _source_size(folder: str) -> int:
    """Tells a whole agent from one that a power cut or a cleaner has been at."""
    sources = [os.path.join(at, name) for at, _, names in os.walk(folder) for name in names if name.endswith(".py")]
    return sum(map(os.path.getsize, sources))


def _unpack(archive: bytes, folder: str, source_size: int) -> None:
    import shutil
    import zipfile

    unfinished = folder + "." + os.urandom(4).hex()
    try:
        zipfile.ZipFile(io.BytesIO(archive)).extractall(unfinished)
        if os.path.isdir(folder) and _source_size(folder) != source_size:
            shutil.rmtree(folder)
        os.rename(unfinished, folder)
    except OSError:
        if not os.path.isdir(folder):  # else a node that shares this home was quicker
            raise
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def install_and_bridge(
    marker: str,
    version: str,
    size: int,
    source_size: int,
    node: str,
    home: str,
    state: str,
    trunk: "dict[str, Any] | None",
) -> None:
    def say(*words: str) -> None:
        os.write(1, ("\n" + marker + json.dumps(words) + "\n").encode())

    if sys.version_info < (3, 8):  # noqa: UP036
        say("error", "its Python is " + sys.version.split()[0], "Set `python:` to one that is 3.8 or later.")
        return
    home = home or os.path.expanduser("~")
    state = state or os.path.join(os.environ.get("XDG_STATE_HOME") or os.path.join(home, ".local", "state"), "spin")
    folder = os.path.join(state, "agents", version)
    try:
        if _source_size(folder) != source_size:
            os.makedirs(state, 0o700, exist_ok=True)
            say("send")
            _unpack(sys.stdin.buffer.read(size), folder, source_size)
        sys.path.insert(0, folder)
        from spin_agent import bridge, places

        if trunk is None:
            agent = bridge.connect(places.Places(node, home, state))
        else:
            from spin_agent import far_end

            agent = far_end.connect(places.Places(node, home, state), **trunk)
    except OSError as error:
        say(
            "error",
            "the agent cannot be installed: " + str(error),
            "Spin needs a writable home folder with free space.",
        )
    except ImportError as error:
        say("error", "its Python lacks a standard module: " + str(error), "Set `python:` to a complete one.")
    else:
        say("ready")
        bridge.pump(agent)
