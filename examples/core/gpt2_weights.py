"""GPT-2's published weights, in our own model."""

import json

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from core import hub
from core.errors import UserError
from core.model import GPT, GPTConfig

THEIR_NAMES = {
    "tokens": "wte",
    "positions": "wpe",
    "blocks": "h",
    "attention_norm": "ln_1",
    "attention.qkv": "attn.c_attn",
    "attention.out": "attn.c_proj",
    "feed_forward_norm": "ln_2",
    "feed_forward.up": "mlp.c_fc",
    "feed_forward.out": "mlp.c_proj",
    "final_norm": "ln_f",
}
TRANSPOSED = ("c_attn.weight", "c_proj.weight", "c_fc.weight")  # Conv1D stores (in, out), and Linear (out, in)


@torch.no_grad()
def load(name: str = hub.GPT2) -> GPT:
    try:
        shape = json.loads(hub.fetch(name, "config.json").read_bytes())
        config = GPTConfig(
            vocab_size=shape["vocab_size"],
            context=shape["n_positions"],
            width=shape["n_embd"],
            heads=shape["n_head"],
            layers=shape["n_layer"],
            feed_forward=shape.get("n_inner") or 4 * shape["n_embd"],
            bias=True,
            tanh_gelu=True,
        )
        published = load_file(hub.fetch(name, "model.safetensors"))
        published = {key.removeprefix("transformer."): tensor for key, tensor in published.items()}
        model = GPT(config)
        for our_key, parameter in model.named_parameters():
            key = _their_key(our_key)
            tensor = published[key].T if key.endswith(TRANSPOSED) else published[key]
            parameter[: len(tensor)] = tensor  # the token embedding is longer here, by its padding
    except (KeyError, ValueError, SafetensorError) as error:
        raise UserError(f"{name} is damaged or is not a GPT-2 model ({error!r})", "Check the name and files") from error
    return model


def _their_key(key: str) -> str:
    for ours, theirs in THEIR_NAMES.items():
        key = key.replace(f"{ours}.", f"{theirs}.")
    return key
