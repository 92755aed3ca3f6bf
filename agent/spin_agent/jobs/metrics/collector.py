"""From lines to named series. Each rank's numbers, and each phase's, have tracks of their own, and are never mixed."""

from __future__ import annotations

import array
import collections
import math
from typing import Any, Collection, NamedTuple, Sequence

from spin_agent.jobs.metrics import names, numbers
from spin_agent.jobs.metrics.layout import Layout
from spin_agent.jobs.metrics.stream import Stream, value_of
from spin_agent.jobs.metrics.track import WIDTH, Track
from spin_agent.shared.metrics import STEP_NAMES, compile_pattern, headline_first

MOST_NAMES = 200  # for each rank; twice as many if they are losses and the like, which may come only at the end
_MOST_LABELS = 64  # ranks that one stream can speak for
_SEVERAL = 3  # indented names that make a list of settings
_NAN = math.nan


class Key(NamedTuple):
    stream: int
    rank: int  # as the line itself says; -1 if it does not
    tag: str
    name: str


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
        for line, parts, layout in stream.lines(data, wants_all=bool(self._patterns)):
            self.line += 1
            self._take(stream, line, parts, layout, seconds)

    def _take(self, stream: Stream, line: str, parts: list[str], layout: Layout, seconds: float) -> None:
        step = _NAN
        if layout.step and math.isfinite(found := value_of(parts, layout.step)):
            step = stream.step = found
        if layout.epoch and math.isfinite(found := value_of(parts, layout.epoch)):
            stream.epoch = found
        readings = [(field.tag, field.name, value_of(parts, field)) for field in layout.fields]
        if self._patterns:
            step, readings = self._with_patterns(line, step, readings)
        if not readings:
            return
        first_tag, rank = readings[0][0], -1 if layout.rank is None else stream.rank_in(parts, layout)
        if layout.epoch:
            readings.append(("", "epoch", stream.epoch))
        is_counted, number = step == step or layout.epoch is not None, stream.number
        is_plain = not (layout.is_bar or stream.evaluation)
        for tag, name, value in readings:
            track = self.tracks.get((number, rank, tag, name))  # type: ignore[call-overload]  # quicker than a Key
            if (
                is_plain
                and track is not None
                and track.attempt == stream.attempt
                and track.counted == is_counted
                and (track.is_measured or not track.is_listed)
            ):
                track.add(step, seconds, value, stream.epoch, layout.form)
            else:
                key = Key(number, rank, tag, name)
                key = key if is_counted else self._as_summary(key, stream, layout)
                self._add_with_care(key, stream, layout, step, seconds, value)
        stream.evaluation = first_tag if first_tag and not names.EVALUATION.isdisjoint(first_tag.split()) else ""

    def _as_summary(self, key: Key, stream: Stream, layout: Layout) -> Key:
        """A bare `* Acc@1 9.5` that follows an evaluation's lines sums them up, unless training prints that line."""
        summed, training = key._replace(tag=stream.evaluation), self.tracks.get(key)
        is_summary = not key.tag and summed in self.tracks and training is not None and training.form != layout.form
        return summed if is_summary else key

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
        self, key: Key, stream: Stream, layout: Layout, step: float, seconds: float, value: float
    ) -> None:
        track, is_counted = self.tracks.get(key), not math.isnan(step) or layout.epoch is not None
        if track is None and (track := self._new_track(key, stream, layout, seconds)) is None:
            return
        if track.is_listed and not self._may_be_a_setting(key, track, 3):
            track.is_measured = True
        elif track.is_listed and not layout.is_listed and self._has_begun(key.stream):
            track.replace(array.array("d"))  # the setting is no point of what training prints under its name
            track.at, track.is_measured = [seconds, self.line], True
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
        if not (layout.is_bar and track.recent and repr(value) == repr(track.last)):
            track.add(step, seconds, value, stream.epoch, layout.form)

    def _new_track(self, key: Key, stream: Stream, layout: Layout, seconds: float) -> Track | None:
        is_given, source = key.name in self._given, (key.stream, key.rank)
        if source not in self._counts and sum(one[0] == key.stream for one in self._counts) >= _MOST_LABELS:
            return None
        if self._counts[source] >= MOST_NAMES * (1 + names.is_quality(key.name)) and not is_given:
            return None
        self._counts[source] += 1
        is_measured = is_given or bool(layout.table)
        track = self.tracks[key] = Track(self._folder, (seconds, self.line), stream.attempt, is_measured)
        track.is_listed = layout.is_listed and not self._has_begun(key.stream)  # this track counts too
        return track

    def _has_begun(self, stream: int) -> bool:
        return any(
            key.stream == stream and (one.counted or names.is_quality(key.name)) for key, one in self.tracks.items()
        )

    def _may_be_a_setting(self, key: Key, track: Track, repeats: int) -> bool:
        is_measured = track.counted or track.is_measured or names.is_quality(key.name)
        return not is_measured and len(track) <= repeats * self.attempts

    def series(self) -> dict[str, tuple[Key, Track]]:
        """The track for each name: the lowest rank's, unless another rank has printed it over twice as often."""
        rivals: dict[tuple[str, str], list[tuple[Key, Track]]] = collections.defaultdict(list)
        for key, track in self._measurements():
            rivals[key.tag, key.name].append((key, track))
        tags = collections.defaultdict(list)
        for tag, name in rivals:
            tags[name].append(tag.split())
        series: dict[str, tuple[Key, Track]] = {}
        for (tag, name), found in sorted(rivals.items(), key=lambda item: bool(item[0][0])):
            most = max(len(track) for _, track in found)
            chosen = min((one for one in found if 2 * len(one[1]) >= most), key=lambda one: one[0])
            name = "_".join([*_telling(tag.split(), tags[name]), name])
            series[name if name not in series else f"{name}_2"] = chosen
        return {name: series[name] for name in headline_first(sorted(series, key=lambda name: series[name][1].at))}

    def _measurements(self) -> list[tuple[Key, Track]]:
        """Leave out the settings: numbers with no step that are printed before training begins, and not again."""
        tracks = [(key, track) for key, track in self.tracks.items() if len(track)]
        if len({key.name for key, track in tracks if track.is_listed}) >= _SEVERAL:  # even before training begins
            tracks = [one for one in tracks if not (one[1].is_listed and self._may_be_a_setting(*one, 3))]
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


def _telling(words: list[str], rivals: Collection[list[str]]) -> list[str]:
    """The words of a tag that go into the name: those that tell it from its rivals, and the likes of eval and best."""
    always = names.EVALUATION | names.REMARKS
    return [word for word in words if word in always or not all(word in other for other in rivals)]
