"""The `metrics` key: patterns for numbers that Spin does not find by itself."""

from __future__ import annotations

from spin.config.value import Value

_EXAMPLE = r"""Write one like `bleu: 'BLEU4 = ([\d.]+)'`, in single quotes."""


def read_metrics(value: Value) -> tuple[str, ...]:
    """A mapping of names to patterns, or a list of patterns with named groups. Each becomes `NAME=REGEX`."""
    from spin_agent.shared.metrics import compile_pattern, normalise

    named = value.mapping().items() if isinstance(value.content, dict) else [(None, item) for item in value.items()]
    patterns = []
    for name, item in named:
        if name is not None and not normalise(name):
            raise item.key_error(f"{name!r} cannot name a metric", "Use letters, digits and _.")
        patterns.append(f"{normalise(name or '')}={item.text()}")
        try:
            compile_pattern(patterns[-1])
        except ValueError as error:
            raise item.error(f"this pattern cannot be used: {error}", _EXAMPLE) from None
    return tuple(patterns)
