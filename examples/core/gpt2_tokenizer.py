"""GPT-2's tokenizer."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import tiktoken
from tiktoken.load import data_gym_to_mergeable_bpe_ranks

from core import hub
from core.batches import Tokens

VOCAB_SIZE = 50257
END_OF_TEXT = 50256
NEW_DOCUMENT = "\0"  # stands for END_OF_TEXT in a text. No corpus holds it, whereas one may hold "<|endoftext|>".
WORDS = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"  # merges stay inside these


def load(model: str = hub.GPT2) -> tiktoken.Encoding:
    """Built from the model's own files. `tiktoken.get_encoding` would need a second host to be reachable."""
    merges, vocabulary = hub.fetch(model, "merges.txt"), hub.fetch(model, "vocab.json")
    ranks = data_gym_to_mergeable_bpe_ranks(str(merges.resolve()), str(vocabulary.resolve()))
    special = {"<|endoftext|>": END_OF_TEXT, NEW_DOCUMENT: VOCAB_SIZE}
    return tiktoken.Encoding("gpt2", pat_str=WORDS, mergeable_ranks=ranks, special_tokens=special)


def encode(tokenizer: tiktoken.Encoding, pieces: Iterable[str]) -> Iterator[Tokens]:
    """Each piece's tokens, in order. All cores work, and only a few pieces for each are in memory."""

    def tokens(piece: str) -> Tokens:
        ids = tokenizer.encode_to_numpy(piece, allowed_special={NEW_DOCUMENT}, disallowed_special=())  # without the GIL
        return np.where(ids == VOCAB_SIZE, END_OF_TEXT, ids)

    cores = os.cpu_count() or 1
    queue: deque[Future[Tokens]] = deque()
    with ThreadPoolExecutor(cores) as pool:
        for piece in pieces:
            queue.append(pool.submit(tokens, piece))
            if len(queue) > 2 * cores:
                yield queue.popleft().result()
        yield from (future.result() for future in queue)
