"""Resuming on other nodes than those that hold the checkpoints.

A job's supervisors make the checkpoint paths the same on its own nodes. What other nodes hold is brought to them first.
"""
