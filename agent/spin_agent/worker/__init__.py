"""Code that runs inside the user's Python. This folder is put on a job's PYTHONPATH.

sitecustomize.py imports it as the package `_spin_worker`, so its modules import each other relatively, and nothing else
from Spin. Every Python in a job pays for what they import at the top, so slow modules are imported where they are used.
"""
