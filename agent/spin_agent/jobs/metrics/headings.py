"""Indented lines, and the heading above them that says which phase their numbers are of.

Validation results:        ***** eval metrics *****        12:00:01 INFO: == Test ==
    loss: 2.3                loss = 2.3                    12:00:01 INFO:     loss: 2.3
"""

from __future__ import annotations

import re

from spin_agent.jobs.metrics import names
from spin_agent.jobs.metrics.layout import Field, Layout

_RANK = re.compile(r"\[(?:rank|default)\d+\]: ?")
_LOGGER = re.compile(r"(?:INFO|DEBUG)(?:.{0,60}? >>|\S*[:\]]| +[-|](?: \S+ [-|])?) ?")
_LONGEST_PREFIX, _LONGEST_HEADING = 160, 200
_RESULTS = "metrics|results|result|scores|stats|statistics|summary|performance|report"
_HEADING = re.compile(
    rf"""(?i)(?:^|[-*\#\[|>]|==|[:\]\0]\s|\b(?:final|on|the)\ )\s*
    (?P<phase>{"|".join(sorted(names.PHASES))})(?:\ (?:set|data|split))?(?:\ (?:{_RESULTS}))?
    (?:[\s,(\[-]+(?:(?:at|after|for)\ )?(?:epoch|step|iter|iteration)[\s:=]*\0[\d/]*[)\]]?)?
    [\s:*=\#\]-]*$""",
    re.VERBOSE,
)
_IS_A_VALUE = re.compile(r"[a-z](?:: +|-)\w+\s*$")  # split: test
_ANNOUNCES_RESULTS = re.compile(rf"(?i)\b(?:{_RESULTS})[\s:*=#\]-]*$")
_ENDINGS = (*":*=#-])\0", *_RESULTS.split("|"), *names.PHASES)  # a quick test that spares most prose
UNNAMED = "results"  # stands for the phase under a heading such as `Results:`


def indent_of(shape: str) -> int:
    """How far a line's text is indented, behind the prefix of a rank or a logger."""
    prefix = _LOGGER.search(shape, 0, _LONGEST_PREFIX) or _RANK.match(shape)
    text = shape[prefix.end() if prefix else 0 :].expandtabs()
    return 0 if "%||" in text else len(text) - len(text.lstrip())  # a progress bar only pads its percentage


def heading_of(shape: str) -> tuple[str, int] | None:
    """The phase that a heading names, and the indent that the lines under it exceed."""
    if len(shape) > _LONGEST_HEADING or not shape.rstrip().lower().endswith(_ENDINGS):
        return None
    logger = _LOGGER.search(shape)
    text = shape[logger.end() if logger else 0 :]
    if (found := _HEADING.search(text)) and not _IS_A_VALUE.search(text):
        phase = found["phase"].lower()
    elif _ANNOUNCES_RESULTS.search(text):
        phase = UNNAMED
    else:
        return None
    return phase, indent_of(shape) if logger else 0  # some loggers indent every message


def under(phase: str, layout: Layout) -> Layout:
    """Label the numbers that name no phase themselves. Training's steps go on after other text, so they get none."""
    if phase == UNNAMED or (layout.step and phase in names.TRAINING):
        return layout
    return layout._replace(fields=tuple(_labelled(field, phase) for field in layout.fields))


def _labelled(field: Field, phase: str) -> Field:
    has_its_own = names.has_phase(field.name) or not names.PHASES.isdisjoint(field.tag.split())
    return field if has_its_own else field._replace(tag=f"{phase} {field.tag}".strip())
