"""Drawing text from a model."""

import torch

from core import seeds
from core.model import GPT


@torch.no_grad()
def generate(
    model: GPT, prompt: list[int], count: int, *, temperature: float, seed: int, top_k: int | None = None
) -> list[int]:
    """The `count` token ids that follow `prompt`."""
    model.eval()
    generator = seeds.generator(seed, "sample")
    ids = list(prompt)
    for _ in range(count):
        window = torch.tensor([ids[-model.config.context :]], device=model.tokens.weight.device)  # (1, T)
        logits = model.logits(model.features(window)[0, -1]).cpu()  # (V,)
        best, candidates = logits.topk(min(top_k or len(logits), len(logits)))
        choice = torch.multinomial((best / temperature).softmax(0), 1, generator=generator)
        ids.append(int(candidates[choice]))
    return ids[len(prompt) :]
