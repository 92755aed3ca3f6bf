"""A trial's job, from its sweep's. A value arrives exactly as it was given: no shell and no expansion sees it."""

from __future__ import annotations

import re
from typing import Collection, Mapping, Sequence

from spin_agent.shared.jobs import Spec
from spin_agent.shared.shell_text import shell_text_position

SPIN_VARIABLE = r"\$\{?SPIN_(NNODES|NODE_RANK|MASTER_ADDR|MASTER_PORT|NPROC_PER_NODE)"
_PLACEHOLDER = r"(?<!\$)\{([^{}]+)\}"  # `${lr}` belongs to a shell, or to Hydra


def variable_of(name: str) -> str:
    return "SPIN_PARAM_" + re.sub(r"[^A-Z0-9]", "_", name.upper())


def used_in(texts: Collection[str], names: Collection[str]) -> set[str]:
    placeholders = placeholders_in(texts)
    words = {word for text in texts for word in re.findall(r"SPIN_PARAM_\w+", text)}
    return {name for name in names if name in placeholders or variable_of(name) in words}


def placeholders_in(texts: Collection[str]) -> set[str]:
    return {name for text in texts for name in re.findall(_PLACEHOLDER, text)}


def needing_plain_values(command: Sequence[str]) -> set[str]:
    """The placeholders in shell text whose quoting cannot be told, as in a here-document or in `$(...)`."""
    text = "" if (script := shell_text_position(command)) is None else command[script]
    intricate = re.search(r"<<|\$\(|\$'|`|(^|\s)#", text)
    return placeholders_in([text[intricate.start() :]]) if intricate else set()


def is_plain(value: str) -> bool:
    """Whether it means the same to a shell inside and outside quotes."""
    return bool(re.fullmatch(r"[A-Za-z0-9_.,:/+=@%-]+", value))


def filled_command(command: Sequence[str], values: Mapping[str, str]) -> list[str]:
    script = shell_text_position(command)
    return [_filled(text, values, at == script) for at, text in enumerate(command)]


def with_parameters(spec: Spec, index: int, values: Mapping[str, str]) -> Spec:
    env = {name: _filled(text, values, False) for name, text in spec["env"].items()}
    env.update({variable_of(name): value for name, value in values.items()})
    env.update(SPIN_SWEEP=spec["name"] or spec["id"], SPIN_TRIAL=str(index))
    # Otherwise a value that reads like one of Spin's variables would be expanded.
    literal = spec["literal"] or not any(re.search(SPIN_VARIABLE, text) for text in spec["command"])
    name = spec["name"] and f"{spec['name']}.{index}"
    return {**spec, "command": filled_command(spec["command"], values), "env": env, "literal": literal, "name": name}


def _filled(text: str, values: Mapping[str, str], is_shell_text: bool) -> str:
    def value(match: re.Match[str]) -> str:
        if match[1] not in values:
            return match[0]
        if is_shell_text and not is_plain(values[match[1]]):
            return _reference(variable_of(match[1]), text[: match.start()])
        return values[match[1]]

    return re.sub(_PLACEHOLDER, value, text)


def _reference(variable: str, before: str) -> str:
    """Shell text for a variable's value as one word. Were the quotes misjudged, the value would still not be run."""
    unclosed = re.sub(r"""\\.|'[^']*'|"(\\.|[^"\\])*"|(['"]).*""", r"\2", before, flags=re.DOTALL)[-1:]
    return {'"': f"${{{variable}}}", "'": f"'\"${{{variable}}}\"'"}.get(unclosed, f'"${{{variable}}}"')
