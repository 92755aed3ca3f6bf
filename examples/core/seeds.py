"""Random state as a function of (seed, purpose, step, rank), so that there is none to save in a checkpoint."""

import hashlib

import torch


def derive(*key: int | str) -> int:
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:8], "little")


def generator(*key: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(derive(*key))
