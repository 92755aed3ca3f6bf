"""stopwatch.py READING CMD...: run a command, write its time and memory to the file READING, and exit as it did."""

import json
import os
import signal
import sys
import time

reading, *argv = sys.argv[1:]
began = time.monotonic()
pid = os.posix_spawnp(argv[0], argv, os.environ, setsigdef=[signal.SIGPIPE])
_, status, usage = os.wait4(pid, 0)
seconds = time.monotonic() - began
with open(reading, "w") as file:
    json.dump({"began": began, "seconds": seconds, "memory": usage.ru_maxrss * 1024}, file)
sys.exit(os.waitstatus_to_exitcode(status))
