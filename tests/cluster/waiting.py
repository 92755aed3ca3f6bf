import time


def wait_until(condition, what, timeout=30.0):
    """Poll until the condition returns something true, and return that."""
    deadline = time.monotonic() + timeout
    while True:
        began = time.monotonic()
        if result := condition():
            return result
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what}")
        time.sleep(min(0.01 + 2 * (time.monotonic() - began), 0.5))  # a costly condition must not take a whole core
