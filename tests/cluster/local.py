from .base import CONTROLLER, Cluster


class LocalCluster(Cluster):
    """Only a controller, for Spin's `local` transport, whose nodes share the controller's home and processes."""

    def _start(self):
        """Spin makes these nodes itself."""

    def home(self, node):
        return super().home(CONTROLLER)

    def processes(self, node=None):
        """A node's processes are those of its jobs, which carry its name."""
        everything = super().processes()
        if node in (None, CONTROLLER):
            return everything
        return [process for process in everything if process.environ.get("SPIN_NODE_NAME") == node]
