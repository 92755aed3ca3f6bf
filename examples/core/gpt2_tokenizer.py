"""GPT-2's tokenizer."""

import tiktoken
from tiktoken.load import data_gym_to_mergeable_bpe_ranks

from core import hub

VOCAB_SIZE = 50257
END_OF_TEXT = 50256
WORDS = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"  # merges stay inside these


def load(model: str = hub.GPT2) -> tiktoken.Encoding:
    """Built from the model's own files. `tiktoken.get_encoding` would need a second host to be reachable."""
    merges, vocabulary = hub.fetch(model, "merges.txt"), hub.fetch(model, "vocab.json")
    ranks = data_gym_to_mergeable_bpe_ranks(str(merges.resolve()), str(vocabulary.resolve()))
    return tiktoken.Encoding(
        "gpt2", pat_str=WORDS, mergeable_ranks=ranks, special_tokens={"<|endoftext|>": END_OF_TEXT}
    )
