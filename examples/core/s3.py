"""Uploading to S3, or to anything that speaks its protocol."""

import os
import threading
from pathlib import Path

import boto3
from boto3.exceptions import Boto3Error
from botocore.exceptions import BotoCoreError, ClientError

from core import log
from core.errors import UserError


def upload(path: Path, bucket: str, key: str) -> None:
    endpoint = os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT") or None
    if endpoint and "://" not in endpoint:
        endpoint = f"https://{endpoint}"
    try:
        boto3.client("s3", endpoint_url=endpoint).upload_file(str(path), bucket, key, Callback=Progress(path))
    except (Boto3Error, BotoCoreError, ClientError, ValueError) as error:
        raise UserError(
            f"cannot upload {path} to s3://{bucket}/{key}: {str(error).rstrip('.')}",
            "Check the bucket, AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL",
        ) from error
    log.say(f"uploaded {path} to s3://{bucket}/{key}")


class Progress:
    """Prints a line at each tenth of the file. boto3 calls it from several threads."""

    def __init__(self, path: Path) -> None:
        self._path, self._size = path, path.stat().st_size
        self._sent = self._tenths_shown = 0
        self._lock = threading.Lock()

    def __call__(self, more_bytes: int) -> None:
        with self._lock:
            self._sent += more_bytes
            tenths = 10 * self._sent // self._size
            if tenths > self._tenths_shown:
                self._tenths_shown = tenths
                log.say(f"{self._path}: {10 * tenths}% of {self._size / 2**20:.1f} MiB")
