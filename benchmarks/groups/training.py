"""The examples' training step. `benchmarks/training.py` has the method, and runs by itself too."""

import logging

from ..registry import benchmark
from ..rows import Row, ratio_at_least


@benchmark("cpu", repeats=1)
def cpu(settings):
    """Tokens a second for three model shapes, against Hugging Face's GPT-2."""
    from .. import training

    logging.getLogger("transformers").setLevel(logging.ERROR)
    for name, shape in training.SHAPES.items():
        ours, theirs = zip(*(training.measure(shape) for _ in range(settings.repeats)), strict=True)
        yield Row(f"training, {name}", "tokens/s", ours, "transformers", theirs, ratio_at_least(training.TARGET))
