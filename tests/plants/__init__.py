"""Faults planted in real training jobs, to score `spinctl ranks` and the verdict. Run it with `make plants`."""
