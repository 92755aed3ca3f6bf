"""Collecting the evidence that shared/ranks judges, from the reports that worker/reporter.py sends."""
