"""A worker whose job fails on its first attempt, on rank 1, and succeeds on the second."""

import os
import signal
import time

if os.environ["SPIN_ATTEMPT"] != "0":
    print("running", time.time(), flush=True)
elif os.environ["RANK"] == "1":
    time.sleep(1)  # for the other worker to start
    print("crashed", time.time(), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
else:
    signal.pause()
