"""Answers nvidia-smi's CSV queries from nodes.json beside it. As there, one unknown field fails the whole query."""

import json
import os
import sys
import time

HEALTHY = {
    "name": "NVIDIA H100 80GB HBM3",
    "driver_version": "550.54.15",
    "utilization.gpu": "0",
    "memory.used": "1",
    "memory.total": "81559",
    "temperature.gpu": "34",
    "power.draw": "71.20",
    "ecc.errors.uncorrected.volatile.total": "0",
    "clocks_throttle_reasons.active": "0x0000000000000001",
}

with open(os.path.join(os.path.dirname(__file__), "nodes.json")) as file:
    nodes = json.load(file)
node = nodes.get(os.environ.get("SPIN_NODE_NAME")) or nodes.get("all", {})
if node.get("hang"):
    time.sleep(600)
if "exit" in node:
    print("NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.")
    sys.exit(node["exit"])
assert sys.argv[2] == "--format=csv,noheader,nounits"
kind, _, fields = sys.argv[1].partition("=")
gpus = [{"index": str(at), "uuid": f"GPU-{at}", **HEALTHY, **gpu} for at, gpu in enumerate(node.get("gpus", []))]
for row in {"--query-gpu": gpus, "--query-compute-apps": node.get("apps", [])}[kind]:
    if unknown := [field for field in fields.split(",") if row.get(field) is None]:
        print(f'Field "{unknown[0]}" is not a valid field to query.')
        sys.exit(2)
    print(", ".join(str(row[field]) for field in fields.split(",")))
