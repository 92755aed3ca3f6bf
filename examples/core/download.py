"""Fetching a file so that it is either whole and right, or absent."""

import hashlib
from pathlib import Path

import requests

from core.errors import UserError
from core.files import atomic_write, locked

TIMEOUTS = (3.05, 30)  # seconds to connect, and between bytes


def download(url: str, path: Path, sha256: str | None = None) -> None:
    """Fetch `url` into `path`, unless that exists or another process gets there first."""
    with locked(path):
        if path.exists():
            return
        digest = hashlib.sha256()
        with atomic_write(path) as file:
            try:
                with requests.get(url, stream=True, timeout=TIMEOUTS) as response:
                    response.raise_for_status()
                    for chunk in response.iter_content(2**20):
                        digest.update(chunk)
                        file.write(chunk)
            except requests.RequestException as error:
                raise _failure(url, path, _describe(error)) from error
            if sha256 and digest.hexdigest() != sha256:
                raise _failure(url, path, "its sha256 is not the expected one")


def _describe(error: requests.RequestException) -> str:
    if error.response is not None:
        return f"HTTP {error.response.status_code}"
    if isinstance(error, requests.exceptions.ChunkedEncodingError):
        return "the transfer was cut short"
    return "timed out" if isinstance(error, requests.Timeout) else "no connection"


def _failure(url: str, path: Path, reason: str) -> UserError:
    return UserError(f"cannot download {url}: {reason}", f"Try again, or save the file as {path} yourself")
