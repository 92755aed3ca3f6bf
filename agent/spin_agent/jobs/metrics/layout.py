"""What the numbers in a line are, judged by its shape alone.

    step=10 loss=2.5                    iter 80: loss 3.5, time 838ms         {'loss': '0.91', 'epoch': 0.3}
    [eval] rank 1 | lm loss: 5.1 |      40%|####| 4/10 [00:01<00:02, 3it/s, loss=0.5]

A number that cannot be named with confidence is left out.
"""

from __future__ import annotations

import collections
import re
from typing import Iterator, Literal, NamedTuple

from spin_agent.jobs.metrics import names, numbers
from spin_agent.jobs.metrics.names import Name
from spin_agent.jobs.metrics.numbers import MARK, Ending
from spin_agent.shared.metrics import STEP_NAMES, normalise

_NOISE = re.compile(
    r"""^(?:\[rank\d+\]:\ ?)?(?:
        \[?[WE]\d{4}\ \S*\ \S*\ ?\S*(?:torch/|\.[ch]pp:)|\[[WE]\d{4}\   # torch's own warnings
        |spin:\                                                         # Spin's own remarks
        |\s*\([\w\0-]+\):\ \w+[\s(]                                    # print(model)
    )|\w(?:Error|Warning|Exception):\ |\ NCCL\ (?:INFO|WARN)\ """,
    re.VERBOSE,
)
_ASSIGNED = re.compile(r"=|[^\0]:\s[^:]{0,16}\0|['\"]:")
_BAR = re.compile(
    r"""(?:\0%\|\|\ *)?(?P<count>\0)[\w/.?]*\ \[\0:\0[^\],]*,\ *[\0?]\w*/\w+  # tqdm's
    |\0%\|\||(?:\0%\ *)?\u2501""",
    re.VERBOSE,
)
_CALL = re.compile(r"(?<![\w.])(?![Tt]ensor\(|[Aa]rray\()[A-Za-z_][\w.]*\((?=.{0,200}=)")
_ARGUMENT = re.compile(r"""([\w/]+)['"]?[=:] ?\S{0,12}?\0""")
_RANK = re.compile(r"(?i)\b(?:rank[_-]?|(?<=\[)(?:default|gpu))(\d+)\b(?!\s*[=:]\s*\0(?!\S*:))")
_PHASE = "|".join(sorted(names.PHASES, key=len, reverse=True))
_SAID_PHASE = re.compile(
    rf"""(?i)(?:\b(?:phase|split|mode|stage|set|subset):\s*|(?<!name)(?<!run)['"]?(?:=|['"]:\ ?(?=['"]))['"]?)
    ({_PHASE})(?![^\s,;|)}}'"])""",
    re.VERBOSE,
)
_BRACKETED_PHASE = re.compile(rf"(?i)[\[(]({_PHASE})[\])]")
_SAID_SUBJECT = re.compile(r"""(?i)\b(?:dataset|task)['"]?\s*[=:]\s*['"]?([a-z][\w-]{0,31})""")
_LABEL = re.compile(
    rf"""(?i)(?<![^\s|(\[{{:'"*])(?P<word>{_PHASE}|{"|".join(names.REMARKS)})(?![^\s|)\]:,!'"])(?!:\ (?:n/a|none))
    |\[(?P<tag>[a-z][a-z_]*\d*)\]|\ on\ (?P<subject>[a-z][\w-]*):|['"](?P<key>[a-z]\w*)['"]:\ *\{{|\}}""",
    re.VERBOSE,
)
_FIELD_END = re.compile(r"\s*(?:$|[,;|(\[)\]\u2502]|- )")


class Field(NamedTuple):
    name: str
    tag: str  # tells it from other numbers of that name: words such as train, eval, or one in brackets
    place: int  # among the parts that `numbers.split` gives
    multiplier: float = 1
    divisor: float = 1
    more: tuple[tuple[int, float], ...] = ()  # places to add, each with its multiplier. Place 0 stands for 1


class Layout(NamedTuple):
    fields: tuple[Field, ...] = ()
    step: Field | None = None
    epoch: Field | None = None
    rank: Field | int | None = None
    is_bar: bool = False  # it is drawn again and again, with values that may not be new
    is_rank_sure: bool = True  # a `rank=8` behind the loss may be LoRA's
    table: Literal["", "row", "cell"] = ""  # a row under a header, or a name and its value
    is_listed: bool = False  # it is indented under no heading of results, and has no step: settings look so
    form: int = 0  # equal for lines that one statement has printed


class _Pair(NamedTuple):
    name: Name
    start: int
    at: int  # where its number is
    ending: Ending


def layout_of(shape: str) -> Layout:
    if not (_ASSIGNED.search(shape) or names.may_be_about_training(shape)) or _NOISE.search(shape):
        return Layout()
    bar = _BAR.search(shape)
    text = _without_calls(without_bars(shape))
    pairs = _credible(_pairs(text), text)
    fields = _fields(pairs, text, shape)
    counters = {field.name: field for field in reversed(fields) if field.name in names.COUNTERS}
    step = next((counters[name] for name in STEP_NAMES if name in counters), None)
    epoch = counters.get("epoch")
    if bar and bar["count"] and not (step or epoch):
        step = Field("step", "", place_of(shape, bar.start("count")))
    rank: Field | int | None = next((counters[name] for name in names.RANKS if name in counters), None)
    if rank is None and (named := _RANK.search(text)):
        rank = int(named[1][:9])
    measured = tuple(field for field in fields if field not in (step, epoch) and field.name not in names.RANKS)
    is_rank_sure = not (isinstance(rank, Field) and measured and measured[0].place < rank.place)
    return Layout(measured, step, epoch, rank, bool(bar), is_rank_sure)


def place_of(shape: str, at: int) -> int:
    return 2 * shape.count(MARK, 0, at) + 1


def without_bars(shape: str) -> str:
    return _BAR.sub(lambda bar: "|".ljust(len(bar[0])), shape)


def _without_calls(text: str) -> str:
    """Blank out the likes of `Dropout(p=0.1)` and `Namespace(lr=3)`, but not `Result(loss=2)`."""
    stop = 0
    for call in _CALL.finditer(text):
        if call.start() < stop:
            continue
        depth, stop = 1, call.end()
        while depth and stop < len(text):
            depth += {"(": 1, ")": -1}.get(text[stop], 0)
            stop += 1
        inside = text[call.end() : stop]
        if "=" in inside and not any(names.is_quality(normalise(name)) for name in _ARGUMENT.findall(inside)):
            text = text[: call.start()] + "|" * (stop - call.start()) + text[stop:]
    return text


def _pairs(text: str) -> list[_Pair]:
    pairs: list[_Pair] = []
    start = passed = 0  # of the text that no pair has taken, and of that after the last number and its unit
    for number in re.finditer(MARK, text):
        at = number.start()
        if at < passed or (ending := numbers.ending(text, at + 1)) is None:
            continue
        name, passed = names.name_before(text[start:at], bool(pairs)), ending.stop
        if ":" in text[at - 3 : at] and (sentence := names.name_of_sentence(text[:at])):
            name = sentence._replace(start=at - start)
        if name is None and ending.unit.endswith(("/s", "/sec")) and ending.unit[0] != "/":  # 1200 tok/s
            name = Name(normalise(ending.unit), at - start, "=", is_doubtful=True)
        if name is None or (name.is_list and name.text not in names.COUNTERS and text[ending.stop :][:1] != "]"):
            continue
        if name.text in names.PHASES and name.sign != "=" and not _is_a_value(text, at, ending):
            continue  # a label, as in `Train: 3 [50/100]`
        if name.text in names.COUNTERS and ending.is_time:  # Step: 52ms
            name = name._replace(text=f"{name.text}_time")
        if ending.total and names.is_quality(name.text):  # 45/50 is an accuracy of 0.9, where a count would be 45
            total = ending.total.replace(",", "")
            if not (total.isdigit() and float(total)):
                continue
            ending = ending._replace(divisor=float(total))
        pairs.append(_Pair(name, start + name.start, at, ending))
        start = ending.stop
    return pairs


def _is_a_value(text: str, at: int, ending: Ending) -> bool:
    return text[at - 1] == " " and not text[at + 1 :].lstrip().startswith(("[", "/", "- "))


def _credible(pairs: list[_Pair], text: str) -> list[_Pair]:
    """A doubtful pair counts if it stands by itself, in a line that has a step, an epoch or a loss."""
    known = {pair.name.text for pair in pairs} - set(names.RANKS)
    is_about_training = any(name in names.COUNTERS or names.is_quality(name) for name in known)
    starts = {pair.start for pair in pairs}

    def stands_alone(stop: int) -> bool:
        return bool(_FIELD_END.match(text, stop)) or len(text) - len(text[stop:].lstrip()) in starts

    return [
        pair for pair in pairs if not pair.name.is_doubtful or (is_about_training and stands_alone(pair.ending.stop))
    ]


def _fields(pairs: list[_Pair], text: str, shape: str) -> list[Field]:
    fields: list[Field] = []
    seen: collections.Counter[tuple[str, str]] = collections.Counter()
    for pair, words in zip(pairs, _labels(pairs, text)):
        name, extra, ending = pair.name.text, pair.name.extra, pair.ending
        if extra and any(other.name.text.endswith(f"_{name}") for other in pairs):  # gen loss=1 disc loss=2
            name, extra = f"{extra}_{name}", ""
        said = re.split("[_/.]", name)
        words = [word for word in words if word not in said and not (word in names.PHASES and names.has_phase(name))]
        tag = " ".join(dict.fromkeys(filter(None, [*words, extra])))
        if ending.unit == "s/it" and "time" not in name:  # tqdm turns it/s over when it is slow
            name += "_s/it"
        seen[name, tag] += 1
        if name not in names.COUNTERS and seen[name, tag] > 1:
            name += f"_{seen[name, tag]}"
        more = [(place_of(shape, at), scale) for at, scale in ending.parts] + [(0, ending.seconds)] * bool(
            ending.seconds
        )
        fields.append(Field(name, tag, place_of(shape, pair.at), ending.multiplier, ending.divisor, tuple(more)))
    return fields


def _labels(pairs: list[_Pair], text: str) -> Iterator[list[str]]:
    """For each pair, the words in the line that say whose number it is."""
    said, bracketed, subject = (one.search(text) for one in (_SAID_PHASE, _BRACKETED_PHASE, _SAID_SUBJECT))
    phase = bracketed[1].lower() if bracketed and len(_BRACKETED_PHASE.findall(text)) == 1 else ""
    carried = remark = ""  # these hold only for losses and the like: in `val loss 2 acc 0.9 lr 1`, not for lr
    tags = [normalise(subject[1])] if subject else []
    keys: list[str] = []  # of the dicts that are open
    stop = 0
    for pair in pairs:
        for label in _LABEL.finditer(text, stop, pair.start):
            word = normalise(next(filter(None, label.groups()), ""))
            if word in names.PHASES:
                phase = word
            elif word in names.REMARKS:
                remark = word
            elif not word:
                phase, remark, keys = "", "", keys[:-1]
            elif label["key"]:
                keys.append(word)
            elif word not in names.LEVELS and not _RANK.search(label[0]):
                tags.append(word)
        name, stop = pair.name, pair.ending.stop
        if name.text in names.COUNTERS:
            phase = name.phase or phase
        else:
            carried = name.phase or carried
        if name.text in ("best_epoch", "best_step"):
            remark = "best"
        own = said[1].lower() if said else phase
        is_quality = names.is_quality(name.text)
        yield [remark * is_quality, own or carried * is_quality, *name.label.split(), *tags, *keys]
