"""Drawing text from a model."""

import torch

from core import seeds
from core.model import GPT, KeyValueCache


@torch.no_grad()
def generate(
    model: GPT, prompt: list[int], count: int, *, temperature: float, seed: int, top_k: int | None = None
) -> list[int]:
    """The `count` token ids that follow `prompt`, each drawn given as many of those before it as the context holds."""
    model.eval()
    context, device = model.config.context, model.tokens.weight.device
    generator = seeds.generator(seed, "sample")
    ids, caches = list(prompt), [KeyValueCache() for _ in model.blocks]
    for _ in range(count):
        if len(ids) <= context:
            features = model.features(torch.tensor([ids[len(caches[0]) :]], device=device), caches)  # (1, new, C)
        else:  # the window has moved, which changes every key and value in it
            features = model.features(torch.tensor([ids[-context:]], device=device))
        logits = model.logits(features[0, -1]).cpu()  # (V,)
        best, candidates = logits.topk(min(top_k or len(logits), len(logits)))
        choice = torch.multinomial((best / temperature).softmax(0), 1, generator=generator)
        ids.append(int(candidates[choice]))
    return ids[len(prompt) :]
