"""Start empty Pythons as a launcher starts its workers, and print the median time in milliseconds."""

import os
import statistics
import subprocess
import sys
import time

env = {**os.environ, "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2"}
subprocess.run(
    [sys.executable, "-c", "import os; 'SPIN_WORKER' in os.environ and print('hooked')"], env=env, check=True
)
times = []
for _ in range(21):
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "pass"], env=env, check=True)
    times.append(1000 * (time.perf_counter() - began))
print(statistics.median(times))
