"""Collecting the evidence that shared/ranks judges, from the pulses that worker/reporter.py sends."""
