"""The name of a number, from the words before it, and what Spin knows about the words that trainers use."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from spin_agent.shared.metrics import STEP_NAMES, normalise

TRAINING = {"train", "training", "train_inner", "trn"}
EVALUATION = {"val", "valid", "validation", "validating", "validate", "eval", "evaluation", "evaluating", "dev"}
EVALUATION |= {"test", "testing"}
PHASES = TRAINING | EVALUATION
# A line that has one of these before a loss tells of another model's, or of another time's.
REMARKS = {"best", "lowest", "highest", "target", "goal", "previous", "prev", "baseline", "resuming", "resumed"}
REMARKS |= {"restoring", "restored"}
LEVELS = {"debug", "info", "notice", "warn", "warning", "error", "critical", "root", "stdout", "stderr"}
RANKS = ("rank", "global_rank", "local_rank")
COUNTERS = {*STEP_NAMES, *RANKS, "epoch"}

_QUALITIES = (
    r"loss(?:es)?|acc(?:uracy)?|ppl|perplexity|nll|bp[bc]|score|rew(?:ard)?|bleu|rougel?|f1|au(?:ro)?c|m?iou|map|r?mse|mae"
    r"|[wc]er|psnr|ssim|fid|dice|precision|recall|objective|top_?[15]|(?<=.)err(?:or)?"
)
_QUALITY = re.compile(rf"(?:^|[_/.])(?:{_QUALITIES})\d{{0,2}}(?:$|[_/.@])")
_HINT = re.compile(rf"(?<![a-z])(?:{_QUALITIES}|top-|step|iter|itr|epoch|updates)")
_SETTING = re.compile(r"scale|weight|coef|interval|steps|every|factor|threshold|type")
_NOT_METRICS = {"pid", "port", "line", "lineno", "errno", "exitcode", "v_num", "timestamp", "cuda", "localhost"}
_QUALIFIERS = PHASES | REMARKS | {"avg", "average", "mean", "max", "min", "total", "running", "smoothed", "ema", "last"}
_QUALIFIERS |= {"warmup", "micro", "start", "next", "first", "inner", "outer"}
_PROSE = {"a", "an", "and", "are", "as", "at", "be", "by", "for", "from", "got", "has", "have", "in", "is", "new"}
_PROSE |= {"now", "on", "than", "that", "the", "then", "to", "using", "was", "will", "with", "complete", "completed"}
_PROSE |= {"current", "done", "final", "finished", "found", "loaded", "loading", "reached", "saved", "saving", "wrote"}
_PROSE |= {"after", "before", "during", "every", "into", "over", "within"}
_LONGEST_LEAD, _MOST_WORDS = 120, 6

_WRAPPER = r"""(?:(?:[Tt]ensor|[Aa]rray|(?:np|numpy|jnp)\.(?:float|int)\d*)\()?(?P<list>\[\ *)?['"]?$"""
_QUOTED = re.compile(rf"""(['"])(?P<words>[^\W\d][^'"\0]{{0,63}})\1\s*(?P<sign>[:=])\s*{_WRAPPER}""", re.VERBOSE)
_WORD = r"[^\W\d][\w./@-]{0,63}"
_PLAIN = re.compile(
    rf"""(?<![^\s,;|(\[{{:'"\]*>\u2502])  # not the tail of a word, a flag, a URL or another key's value
    (?P<words>{_WORD}(?:\ {_WORD})*)(?:\ ?\((?P<note>[\w/%]+)\))?(?P<sign>\s*[=:]\s*|\s+){_WRAPPER}""",
    re.VERBOSE,
)


_SENTENCE = re.compile(
    r"(?<=\w) (?:(?P<when>at|after) (?:[a-z]+ \0|\0 (?:steps|iterations|epochs))|o[fn] (?P<what>[\w \0-]{1,60})) ?: ?$"
)


class Name(NamedTuple):
    text: str
    start: int  # of the words that make it. Those before may be labels
    sign: str  # "=", ":", or "" for none
    is_doubtful: bool = False  # it counts only if the rest of the line is clearly about training
    is_list: bool = False
    phase: str = ""  # the `val` of `val loss` or of `Epoch(val)`
    extra: str = ""  # words before a loss that may be its name, as in `policy loss=1`, or only the logger's
    label: str = ""  # what a sentence says that it is of


@functools.lru_cache(maxsize=4096)
def is_quality(name: str) -> bool:
    """Whether it says how good a model is. Such a number is never taken for a setting or for prose."""
    return bool(_QUALITY.search(name)) and not _SETTING.search(name)


def may_be_about_training(shape: str) -> bool:
    """A quick test, which spares most prose a closer look."""
    return bool(_HINT.search(shape.lower()))


def has_phase(name: str) -> bool:
    return not PHASES.isdisjoint(re.split("[_/.]", name))


def name_before(lead: str, follows_a_value: bool) -> Name | None:
    """`lead` is the text since the last number."""
    skipped = max(len(lead) - _LONGEST_LEAD, 0)
    if found := _QUOTED.search(lead, skipped):
        name: Name | None = Name(_as_counter(normalise(found["words"])), found.start(), "=")
    elif found := _PLAIN.search(lead, skipped):
        name = _from_words(found, follows_a_value)
    else:
        return None
    if name is None or not name.text or name.text in _NOT_METRICS or name.text.endswith(".py"):
        return None
    return name._replace(is_list=bool(found["list"]))


def name_of_sentence(text: str) -> Name | None:
    """For `Loss at step 100: ` and `Accuracy on the 900 test images: `, whose name is not next to the number."""
    found = _SENTENCE.search(text, max(len(text) - _LONGEST_LEAD, 0))
    name = found and name_before(f"{text[: found.start()]}: ", False)
    if not (found and name and (found["when"] or is_quality(name.text))):
        return None
    words = [word for word in normalise(found["what"] or "").split("_") if word not in _PROSE | {"of", "set"}]
    phase = next((word for word in words if word in PHASES), "")
    return name._replace(label=" ".join(filter(None, [phase, "_".join(word for word in words if word != phase)])))


def _as_counter(name: str) -> str:
    above, _, last = name.rpartition("/")
    return last if last in COUNTERS and above in ("train", "trainer") else name


def _from_words(found: re.Match[str], follows_a_value: bool) -> Name | None:
    words, sign, note = found["words"].lower().split(" "), found["sign"].strip(), (found["note"] or "").lower()
    stop, before = found.end("words"), found.string[: found.start()]
    if not sign and len(words) > 1 and words[-1] in ("is", "was", "of") and is_quality(words[-2]):
        stop -= len(words.pop()) + 1
    last = _as_counter(normalise(words[-1]))
    if last in COUNTERS and "per" not in words and (len(words) == 1 or words[-2] not in _QUALIFIERS - PHASES):
        counter = "global_step" if words[-2:] == ["global", "step"] else last
        return Name(counter, stop - len(words[-1]), sign, phase=note if note in PHASES else "")

    own = _own_words(words, before, sign, follows_a_value)
    if not own:
        return None
    start, extra = stop - len(" ".join(own)), ""
    if sign == "=" and not follows_a_value and is_quality(last) and _QUALIFIERS.isdisjoint(own[:-1]):
        own, extra = own[-1:], normalise(" ".join(own[:-1]))
    text = normalise(" ".join([*own, note]))
    is_prose = not _PROSE.isdisjoint(words) or len(words) > _MOST_WORDS
    if not is_quality(text) and is_prose and sign != "=":
        return None
    # A bare number is common in prose, `host:80` in addresses, and `rank  : 0` in reports.
    is_doubtful = not is_quality(text) and sign != "=" and not re.match(r":\s", found["sign"])
    phase = own[0] if own[0] in PHASES and len(own) > 1 else ""
    return Name(text, start, sign, is_doubtful, phase=phase, extra=extra)


def _own_words(words: list[str], before: str, sign: str, follows_a_value: bool) -> list[str]:
    """The last words that belong to the name, and not to a log's prefix, a sentence or the value before."""
    own = [words[-1]]
    if sign != "=" and (own[0] in _PROSE or own[0].rstrip(".") != own[0]):
        return []
    is_whole = bool(re.search("[_/]", own[0]))  # whoever writes val_loss has named it in full
    for word in reversed(words[-_MOST_WORDS:-1]):
        is_prefix = word in LEVELS or "." in word or word[0] == "_"
        adds = word in _QUALIFIERS and not (word in PHASES and has_phase(own[0]))
        if word in _PROSE or is_prefix or (is_whole and not adds):
            break
        own.insert(0, word)
    if len(own) == len(words) > 1 and own[0] not in _QUALIFIERS:
        is_a_value = follows_a_value and re.search(r"\w: $", before)  # status: ok loss: 2
        if is_a_value or re.search(r"(?:^|\s)\0 $", before):  # 32 samples loss=2
            del own[0]
    return own
