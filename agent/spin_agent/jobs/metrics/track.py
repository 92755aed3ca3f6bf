"""The points of one number, as one rank printed it. A long track keeps all but its latest points in a file."""

from __future__ import annotations

import array
import base64
import contextlib
import math
import os
from typing import Any

from spin_agent.shared import records

WIDTH = 4  # doubles in a point: step, seconds, value, epoch. A step or an epoch that is not known is nan
MOST_POINTS = 100_000
_POINT_SIZE = 8 * WIDTH
_KEPT_AT_HAND = 256
_SAVED = ("at", "counted", "attempt", "stored", "edition", "stride", "skipped", "is_measured", "is_listed", "form")


class Track:
    def __init__(self, folder: str, at: tuple[float, int], attempt: int, is_measured: bool = False) -> None:
        self._folder = folder
        self.at = list(at)  # when it first came: the time, and the line
        self.attempt = attempt  # the latest that has added to it
        self.is_measured = is_measured  # it is surely no setting
        self.is_listed = False  # it first came in an indented line, before any loss or step
        self.form = 0  # of the line that its last point is from
        self.counted = False  # its lines have a step or an epoch
        self.edition = os.urandom(4).hex()  # names the file, and changes if any point but the last does
        self.stored = 0  # points in the file. Those in `recent` follow them
        self.recent = array.array("d")
        self.stride, self.skipped = 1, 0  # one point is kept of every `stride`, and always the latest

    def __len__(self) -> int:
        return self.stored + len(self.recent) // WIDTH

    @property
    def last(self) -> float:
        return self.recent[-2]

    def add(self, step: float, seconds: float, value: float, epoch: float, form: int) -> None:
        """The same line for the same step replaces its point: it is another rank's, or a bar that is drawn again."""
        recent = self.recent
        if recent and step == recent[-4] and form == self.form and (epoch == recent[-1] or epoch != epoch):
            recent[-3], recent[-2] = seconds, value
            return
        self.form = form
        if self.stride > 1:
            self.skipped = (self.skipped + 1) % self.stride
            if self.skipped and (value == value or recent[-2] != recent[-2]) and not self._has_just_diverged():
                del recent[-WIDTH:]
        recent.extend((step, seconds, value, epoch))
        if self.stored * WIDTH + len(recent) > MOST_POINTS * WIDTH:
            self.replace(spread(self.points(), MOST_POINTS // 2 + 1))
            self.stride *= 2

    def go_back_to(self, step: float, epoch: float) -> None:
        """A new attempt goes on from a checkpoint, so the points that it makes again replace the old ones."""
        points = self.points()
        stop = len(points)
        while stop:
            old_step, old_epoch = points[stop - 4], points[stop - 1]
            if math.isnan(step):
                is_redone = old_epoch > epoch or (old_epoch == epoch and not self._has_steps_within(points, epoch))
            else:
                is_redone = old_epoch > epoch or (old_step >= step and not old_epoch < epoch)
            if not is_redone:
                break
            stop -= WIDTH
            if stop and points[stop - 4] > old_step and math.isnan(epoch):  # steps start again with each epoch
                break
        if stop < len(points):
            self.replace(points[:stop])

    def points(self, start: int = 0) -> array.array[float]:
        points = array.array("d")
        if start < self.stored:
            with open(self._path, "rb") as file:
                file.seek(start * _POINT_SIZE)
                points.fromfile(file, (self.stored - start) * WIDTH)
        return points + self.recent[max(start - self.stored, 0) * WIDTH :]

    def replace(self, points: array.array[float]) -> None:
        self.recent, self.stored, self.edition = points, 0, os.urandom(4).hex()

    def save(self) -> dict[str, Any]:
        if len(self.recent) > _KEPT_AT_HAND * WIDTH:
            older = self.recent[: -2 * WIDTH]
            with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.seek(self.stored * _POINT_SIZE)
                older.tofile(file)
                file.flush()
                os.fsync(file.fileno())  # nothing could tell later that a power cut had torn it
            self.stored, self.recent = self.stored + len(older) // WIDTH, self.recent[-2 * WIDTH :]
        return {**{key: getattr(self, key) for key in _SAVED}, "recent": base64.b64encode(self.recent).decode()}

    @classmethod
    def load(cls, folder: str, saved: dict[str, Any]) -> Track:
        track = cls(folder, (0, 0), 0)
        vars(track).update({key: saved[key] for key in _SAVED})
        track.recent.frombytes(base64.b64decode(saved["recent"]))
        if track.stored and os.stat(track._path).st_size < track.stored * _POINT_SIZE:
            raise ValueError("its file is short")
        return track

    @property
    def _path(self) -> str:
        return f"{self._folder}/{self.edition}.points"

    def _has_just_diverged(self) -> bool:
        return math.isnan(self.recent[-2]) and not (len(self.recent) > WIDTH and math.isnan(self.recent[-6]))

    @staticmethod
    def _has_steps_within(points: array.array[float], epoch: float) -> bool:
        """Whether an epoch has many points. Nothing tells which of those are made again."""
        return points[3::WIDTH].count(epoch) > 1


def spread(points: array.array[float], most: int) -> array.array[float]:
    """About `most` of the points, evenly spread, with the last and the first nan among them."""
    count = len(points) // WIDTH
    if count <= most:
        return points
    first_nan = next((index for index, value in enumerate(points[2::WIDTH]) if value != value), 0)
    kept = array.array("d")
    for index in sorted({*range(0, count, math.ceil(count / most)), first_nan, count - 1}):
        kept += points[index * WIDTH : (index + 1) * WIDTH]
    return kept


def remove_other_files(folder: str, tracks: list[Track]) -> None:
    used = {f"{track.edition}.points" for track in tracks}
    with contextlib.suppress(FileNotFoundError):
        for name in os.listdir(folder):
            if name.endswith(".points") and name not in used:
                records.remove(f"{folder}/{name}")
