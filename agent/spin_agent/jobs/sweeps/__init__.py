"""Running a sweep's trials, and jobs that are queued for any nodes, on whichever nodes come free.

ledger, planner, halving, member, shares   the decisions, with no I/O
folder, driver, trial, room, service       what carries them out, in the agent
"""
