"""Running a sweep's trials, and jobs that are queued for any nodes, on whichever nodes come free.

member, ledger, planner, failures, halving, shares   the decisions, with no I/O
service, sweeps, driver, trial, room, folder         what carries them out, in the agent
"""
