"""The one error that crosses the wire."""

from __future__ import annotations

import errno
import os

_REMEDIES = {
    errno.ENOSPC: "Free some space there (`spinctl clean` removes Spin's leftovers) and try again.",
    errno.EDQUOT: "Free some of your quota there and try again.",
    errno.EROFS: "Spin needs a writable home folder and `workdir:`.",
    errno.EACCES: "Check its permissions, or set `workdir:` to a folder that you can write.",
    errno.ENAMETOOLONG: "Shorten the name, or ignore the file.",
}


class AgentError(Exception):
    """A request that cannot be met. `code` is for programs, the rest for people."""

    def __init__(self, cause: str, next_step: str = "", code: str = "refused") -> None:
        super().__init__(cause)
        self.cause = cause
        self.next_step = next_step
        self.code = code

    @classmethod
    def of(cls, error: Exception) -> AgentError:
        if isinstance(error, AgentError):
            return error
        if isinstance(error, OSError):
            path = error.filename2 or error.filename
            where = f": {os.fsdecode(path)}" if isinstance(path, (str, bytes)) else ""
            return cls(f"{error.strerror or error}{where}", _REMEDIES.get(error.errno or 0, ""), "os")
        if isinstance(error, ModuleNotFoundError) and (error.name or "").startswith("spin_agent."):
            return cls("some of the agent's files have been removed", "`spinctl disconnect`, and try again.", "os")
        return cls(f"internal error: {error!r}", "This is a bug in Spin; agent.log on the node has the details.", "bug")
