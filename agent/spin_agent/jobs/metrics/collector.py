"""From lines to named series. Each rank's numbers, and each phase's, have tracks of their own, and are never mixed."""

from __future__ import annotations

import array
import collections
import functools
import math
import re
from typing import Any, NamedTuple, Sequence

from spin_agent.jobs.metrics import names, numbers, tables
from spin_agent.jobs.metrics.layout import Field, Layout, layout_of
from spin_agent.jobs.metrics.numbers import MARK
from spin_agent.jobs.metrics.track import WIDTH, Track
from spin_agent.shared.metrics import STEP_NAMES, compile_pattern, headline_first

MOST_NAMES = 200  # for each rank; twice as many if they are losses and the like, which may come only at the end
_LONGEST_LINE = 1 << 14
_MOST_LABELS = 64  # ranks that one stream can speak for
_NAN = math.nan
_RANK_PREFIX = r"^(?:\[rank\d+\]: ?)?"
_INDENTED = re.compile(rf"{_RANK_PREFIX}(?:\s|Parameter Group)(?<!\]: )")
_OPENS_A_BLOCK = re.compile(r"[({]\s*$")


class Key(NamedTuple):
    stream: int
    rank: int  # as the line itself says; -1 if it does not
    tag: str
    name: str


class Stream:
    """What the earlier lines of one attempt's stream mean for the next."""

    def __init__(self, number: int, attempt: int) -> None:
        self.number, self.attempt = number, attempt
        self.step = self.epoch = _NAN
        self.header: Sequence[str] = ()  # of the latest table
        self.block = ""  # in a "traceback", or in the "settings" that a printed object lists


@functools.lru_cache(maxsize=512)
def _judge(shape: str, header: tuple[str, ...], block: str) -> tuple[Layout, tuple[str, ...], str]:
    """A line's layout, and the header and the block that hold after it."""
    layout = Layout()
    if new_header := tables.header_of(shape):
        return layout, new_header, ""
    if not (block and _INDENTED.match(shape)):
        block = ""
    if block != "traceback" and MARK in shape:
        layout = tables.row_of(shape, header) or layout_of(shape)
    if block and not (layout.step or layout.epoch):
        layout = layout._replace(fields=tuple(field for field in layout.fields if names.is_quality(field.name)))
    if "Traceback (most recent call last)" in shape:
        return layout, header, "traceback"
    return layout, header, block or ("settings" if _OPENS_A_BLOCK.search(shape) else "")


class Collector:
    def __init__(self, patterns: Sequence[str] = (), folder: str = "") -> None:
        """`folder` is where long tracks are kept."""
        self.tracks: dict[Key, Track] = {}
        self.line = 0
        self.attempts = 1
        self._folder = folder
        self._patterns = [compile_pattern(pattern) for pattern in patterns]
        self._given = {name for _, groups in self._patterns for name in groups.values()}
        self._counts: collections.Counter[tuple[int, int]] = collections.Counter()

    def feed(self, stream: Stream, data: bytes, seconds: float) -> None:
        """`data` is whole lines."""
        self.attempts = max(self.attempts, stream.attempt + 1)
        header, block, split, join = tuple(stream.header), stream.block, numbers.split, MARK.join
        for line in numbers.lines(data):
            if not line or len(line) > _LONGEST_LINE:
                continue
            self.line += 1
            parts = split(line)
            layout, header, block = _judge(join(parts[::2]), header, block)
            if layout.fields or layout.step or layout.epoch or self._patterns:
                self._take(stream, line, parts, layout, seconds)
        stream.header, stream.block = header, block

    def _take(self, stream: Stream, line: str, parts: list[str], layout: Layout, seconds: float) -> None:
        fields, step_field, epoch_field, label, is_bar = layout
        step = _NAN
        if step_field and math.isfinite(found := _value(parts, step_field)):
            step = stream.step = found
        if epoch_field and math.isfinite(found := _value(parts, epoch_field)):
            stream.epoch = found
        rank = -1 if label is None else label if isinstance(label, int) else _whole(_value(parts, label))
        readings = [
            (tag, name, float(parts[place].replace(",", "")) * multiplier / divisor)
            for name, tag, place, multiplier, divisor in fields
        ]
        if self._patterns:
            step, readings = self._with_patterns(line, step, readings)
        if not readings:
            return
        if epoch_field:
            readings.append(("", "epoch", stream.epoch))
        is_counted, tracks, number = step == step or epoch_field is not None, self.tracks, stream.number
        for tag, name, value in readings:
            track = tracks.get((number, rank, tag, name))  # type: ignore[call-overload]  # quicker than a Key
            if track is None or track.attempt != stream.attempt or track.counted != is_counted or is_bar:
                self._add_with_care(Key(number, rank, tag, name), stream, step, seconds, value, is_counted, is_bar)
            else:
                track.add(step, seconds, value, stream.epoch)

    def _with_patterns(
        self, line: str, step: float, readings: list[tuple[str, str, float]]
    ) -> tuple[float, list[tuple[str, str, float]]]:
        """A name that the user has given a pattern means what the pattern finds, and nothing else."""
        readings = [reading for reading in readings if reading[1] not in self._given]
        for pattern, groups in self._patterns:
            if found := pattern.search(line):
                for group, name in groups.items():
                    if (value := numbers.value_of(found[group] or "")) is None:
                        continue
                    if name not in STEP_NAMES:
                        readings.append(("", name, value))
                    elif math.isfinite(value):
                        step = value
        return step, readings

    def _add_with_care(
        self, key: Key, stream: Stream, step: float, seconds: float, value: float, is_counted: bool, is_bar: bool
    ) -> None:
        track = self.tracks.get(key)
        if track is None and (track := self._new_track(key, stream, seconds)) is None:
            return
        if is_counted and not track.counted:
            if self._may_be_a_setting(key, track, 3):  # `lr=0.1` in a header is no point of `step=1 lr=0.01`
                track.replace(array.array("d"))
                track.at = [seconds, self.line]
            track.counted = True
        elif track.counted and not is_counted:
            if math.isnan(stream.step) and math.isnan(stream.epoch) and not names.is_quality(key.name):
                return  # a later attempt's header
            step = _NAN if math.isnan(track.recent[-WIDTH]) else stream.step
        if track.attempt != stream.attempt and is_counted:
            track.attempt = stream.attempt
            track.go_back_to(step, stream.epoch)
        if not (is_bar and track.recent and repr(value) == repr(track.last)):
            track.add(step, seconds, value, stream.epoch)

    def _new_track(self, key: Key, stream: Stream, seconds: float) -> Track | None:
        is_given, source = key.name in self._given, (key.stream, key.rank)
        if source not in self._counts and sum(one[0] == key.stream for one in self._counts) >= _MOST_LABELS:
            return None
        if self._counts[source] >= MOST_NAMES * (1 + names.is_quality(key.name)) and not is_given:
            return None
        self._counts[source] += 1
        track = self.tracks[key] = Track(self._folder, (seconds, self.line), stream.attempt, is_given)
        return track

    def _may_be_a_setting(self, key: Key, track: Track, repeats: int) -> bool:
        is_measured = track.counted or track.given or names.is_quality(key.name)
        return not is_measured and len(track) <= repeats * self.attempts

    def series(self) -> dict[str, tuple[Key, Track]]:
        """The track for each name: the lowest rank's, unless another rank has printed it over twice as often."""
        rivals: dict[tuple[str, str], list[tuple[Key, Track]]] = collections.defaultdict(list)
        for key, track in self._measurements():
            rivals[key.tag, key.name].append((key, track))
        tags = collections.Counter(name for _, name in rivals)
        series: dict[str, tuple[Key, Track]] = {}
        for (tag, name), found in sorted(rivals.items(), key=lambda item: bool(item[0][0])):
            most = max(len(track) for _, track in found)
            chosen = min((one for one in found if 2 * len(one[1]) >= most), key=lambda one: one[0])
            if tag and (tags[name] > 1 or tag.partition("_")[0] in names.EVALUATION):
                name = f"{tag}_{name}"
            series[name if name not in series else f"{name}_2"] = chosen
        return {name: series[name] for name in headline_first(sorted(series, key=lambda name: series[name][1].at))}

    def _measurements(self) -> list[tuple[Key, Track]]:
        """Leave out the settings: numbers with no step that are printed before training begins, and not again."""
        tracks = [(key, track) for key, track in self.tracks.items() if len(track)]
        counted = [track.at for _, track in tracks if track.counted]
        repeats = 3 if counted else 1  # a script may print its defaults, and then what overrides them
        measured = counted or [track.at for key, track in tracks if not self._may_be_a_setting(key, track, 1)]
        began = min(measured, default=[-math.inf])
        return [one for one in tracks if not (one[1].at < began and self._may_be_a_setting(*one, repeats))]

    def save(self) -> dict[str, Any]:
        tracks = [(key, track.save()) for key, track in self.tracks.items()]
        return {"line": self.line, "attempts": self.attempts, "tracks": tracks}

    def load(self, saved: dict[str, Any]) -> None:
        self.tracks = {Key._make(key): Track.load(self._folder, track) for key, track in saved["tracks"]}
        self.line, self.attempts = saved["line"], saved["attempts"]
        self._counts.update((key.stream, key.rank) for key in self.tracks)


def untangled(points: array.array[float]) -> array.array[float]:
    """One point for each step, if several ranks have written their steps to one stream, each at its own pace.

    Steps that start again with each epoch differ: they go back only to the first, and never leap ahead.
    """
    steps = points[::WIDTH]
    if any(map(math.isnan, steps)) or not all(map(math.isnan, points[3::WIDTH])):
        return points
    place = {step: index for index, step in enumerate(sorted(set(steps)))}
    moves = ((place[before], place[after]) for before, after in zip(steps, steps[1:]))
    if len(place) == len(steps) or all(after in (0, before, before + 1) for before, after in moves):
        return points
    latest = {step: index for index, step in enumerate(steps)}
    kept = array.array("d")
    for step in place:
        kept += points[latest[step] * WIDTH : (latest[step] + 1) * WIDTH]
    return kept


def _value(parts: list[str], field: Field) -> float:
    return float(parts[field.place].replace(",", "")) * field.multiplier / field.divisor


def _whole(value: float) -> int:
    return int(value) if value.is_integer() else -1
