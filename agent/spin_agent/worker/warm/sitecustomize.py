"""A parent's sitecustomize. It hides the user's own, which runs in each worker instead."""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path.remove(_here)
sys.modules["_spin_worker"] = type(sys)("_spin_worker")
sys.modules["_spin_worker"].__path__ = [os.path.dirname(_here)]
