"""Which of the clusters that run a scheduler is up. They are costly, so it is one at a time."""

import sys

from .kubernetes import KubernetesCluster
from .slurm import SlurmCluster

KINDS = {"kubernetes": KubernetesCluster, "slurm": SlurmCluster}


class Schedulers:
    def __init__(self, nodes):
        self._nodes = nodes
        self._key = self._cluster = None

    def get(self, transport, **options):
        if self._key != (transport, options):
            self.close()
            self._cluster = KINDS[transport](self._nodes, venv=sys.prefix, **options)
            self._key = (transport, options)
        return self._cluster

    def close(self):
        cluster, self._key, self._cluster = self._cluster, None, None
        if cluster:
            cluster.close()
