"""What nvidia-smi prints, in answer to each of Spin's three questions."""

import json
from unittest import mock

from spin_agent import gpus

HEALTHY = "0, GPU-good, NVIDIA H100 80GB HBM3, 97, 1024, 81559"
SEEDS = [
    f"{HEALTHY}\n1, GPU-b, Tesla T4, rev 2, [N/A], [Not Supported], 15360\n".encode(),
    b"GPU-a, 4242, 512\nGPU-a, [N/A], [Insufficient Permissions]\n",
    b"0, 550.54.15, 41, 71.50, 0, 0x0000000000000068\r\n1, 550.54.15, [GPU requires reset], [N/A], 3, 0x04\r\n",
    b'Unable to determine the device handle for GPU0000:3B:00.0: Unknown Error\n"2", "a,b", c, 1, 2, 3\n\xff',
]


def checker(scratch):
    def check(data):
        output = data.decode(errors="replace")
        with mock.patch.object(gpus, "_ask", lambda env, question: (output, None)):
            found, apps, health = gpus.query({})[0], gpus.compute_apps({}), gpus.health({})
            devices = gpus.visible({})
        json.dumps([found, apps, health], allow_nan=False)
        assert all(device.isascii() and device.isdigit() for device in devices), "CUDA_VISIBLE_DEVICES takes these"
        amounts = [gpu[key] for gpu in found for key in ("utilization", "memory_used", "memory_total")]
        assert all(amount is None or amount >= 0 for amount in [*amounts, *(app["memory"] for app in apps)])
        assert gpus.parse(f"{output}\n{HEALTHY}\n") == [*found, *gpus.parse(HEALTHY)], "no line hides the next"

    return check
