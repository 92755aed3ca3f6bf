"""Sweeps, and jobs that are queued for any nodes: saying what the trials are, handing them over, and following them."""
