"""Throwaway clusters on one machine, for tests and benchmarks. `Cluster` is the interface that all three share.

>>> with NamespaceCluster(2) as cluster:
...     subprocess.run(cluster.command(["ssh", "node0", "hostname"]), env=cluster.env)
"""

from .base import CONTROLLER, Cluster
from .local import LocalCluster
from .loopback import LoopbackCluster
from .namespace import NamespaceCluster
from .processes import Process
from .waiting import wait_until

__all__ = ["CONTROLLER", "Cluster", "LocalCluster", "LoopbackCluster", "NamespaceCluster", "Process", "wait_until"]
