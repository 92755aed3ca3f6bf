"""How heavy the tails of a model's weights and activations are."""

from dataclasses import dataclass

import torch

from core.model import GPT


@dataclass(frozen=True)
class Tails:
    """Both are 0 for a normal distribution, and NaN for a constant."""

    kurtosis: float  # in excess of the normal's 3
    skew: float

    @classmethod
    def of(cls, values: torch.Tensor) -> "Tails":
        values = values.detach().double()  # fourth powers of outliers swamp float32
        z = (values - values.mean()) / values.std(correction=0)
        return cls(kurtosis=z.pow(4).mean().item() - 3, skew=z.pow(3).mean().item())


def of_weights(model: GPT) -> dict[str, Tails]:
    weights: dict[str, torch.Tensor] = dict(model.named_parameters())
    weights["tokens.weight"] = model.tokens.weight[: model.config.vocab_size]  # the padding is never trained
    return {name: Tails.of(tensor) for name, tensor in weights.items()}


@torch.no_grad()
def of_activations(model: GPT, ids: torch.Tensor) -> dict[str, Tails]:
    """The residual stream as it leaves each block, for the batch `ids`."""
    found: list[Tails] = []
    hooks = [block.register_forward_hook(lambda _, __, out: found.append(Tails.of(out))) for block in model.blocks]
    model.eval().features(ids)
    for hook in hooks:
        hook.remove()
    return {f"blocks.{index} activations": tails for index, tails in enumerate(found)}
