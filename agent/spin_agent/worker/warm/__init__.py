"""Warm starts: running a job's Python in a fork of a *parent* that has its imports done. This part runs in that Python.

    torchrun ──► stand-in ── request, descriptors ──► parent ──► reaper ──► worker
                     ▲                                              │
                     └─────────────── exit status ──────────────────┘

- The `python` that the job started becomes a *stand-in*. It passes signals on, and ends as the worker does.
- The parent forks before it reads a request, so it never sees a job's environment.
- The *reaper* waits for the worker, so a running job does not depend on the parent.
- Every Python of a warm job reports its imports to the agent's pool (jobs/warm), which has the parent repeat them.
"""
