"""A SentencePiece tokenizer of the corpus's own, and the token file made with it."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from core import corpus, log, replicas, token_files
from core.batches import Tokens
from core.errors import UserError
from core.files import atomic_write, locked, sha256
from core.world import World

TOKENIZER = Path("tokenizer.model")
BATCH_CHARACTERS = 2**21


def load_tokenizer(world: World, text: Path, vocab_size: int) -> SentencePieceProcessor:
    """Load tokenizer.model. If no node has one, rank 0 first trains it on `text`, for all."""
    if not replicas.replicate(world, TOKENIZER):
        with world.patiently():
            if world.rank == 0:
                _train(text, vocab_size)
        replicas.replicate(world, TOKENIZER)
    try:
        tokenizer = SentencePieceProcessor(model_file=str(TOKENIZER))
    except RuntimeError as error:
        raise UserError(f"{TOKENIZER} is not a SentencePiece model", "Delete it to train a new one") from error
    if tokenizer.eos_id() < 0:
        raise UserError(f"{TOKENIZER} has no end-of-sentence token", "Delete it to train a new one")
    return tokenizer


def load_tokens(world: World, tokenizer: SentencePieceProcessor, text: Path, path: Path, *, rebuild: bool) -> Tokens:
    """Map the token file at `path`, which each node first makes from `text` if it must."""
    with world.patiently():
        if world.leads_node:
            with locked(path):
                sources = {"text": sha256(text), "tokenizer": sha256(TOKENIZER)}
                if (fault := token_files.fault(path, sources)) or rebuild:
                    log.note(f"{path} is {fault or 'to be made again'}: tokenizing {text}")
                    token_files.write(path, _encode(tokenizer, text), sources)
    replicas.confirm(world, path)
    return token_files.read(path)


def _encode(tokenizer: SentencePieceProcessor, text: Path) -> Iterator[Tokens]:
    """Lines go in batches, which SentencePiece spreads over all cores."""

    def tokens(lines: list[str]) -> Tokens:
        return np.fromiter(itertools.chain.from_iterable(tokenizer.encode(lines, add_eos=True)), np.int32)

    batch, size = [], 0
    for line in _sentences(text):
        batch.append(line)
        size += len(line)
        if size >= BATCH_CHARACTERS:
            yield tokens(batch)
            batch, size = [], 0
    if batch:
        yield tokens(batch)


def _sentences(text: Path) -> Iterator[str]:
    return filter(None, map(str.strip, corpus.lines(text)))


def _train(text: Path, vocab_size: int) -> None:
    # Read it through first: SentencePiece would report a fault in the text as one of its own.
    if sum(1 for _ in _sentences(text)) == 0:
        raise UserError(f"the corpus {text} is empty", "Give a file that holds text")
    log.say(f"training {TOKENIZER} on {text}")
    with atomic_write(TOKENIZER) as file:
        try:
            SentencePieceTrainer.train(
                sentence_iterator=_sentences(text),
                model_writer=file,
                model_type="bpe",
                vocab_size=vocab_size,
                hard_vocab_limit=False,  # a small corpus gets a smaller vocabulary
                byte_fallback=True,  # or rare characters would all become <unk>
                input_sentence_size=2_000_000,  # a sample, so that a large corpus fits in memory
                max_sentence_length=2**24,  # or lines over 4 KB would be left out
                minloglevel=2,
            )
        except RuntimeError as error:
            reason = str(error).rpartition("] ")[2].partition(". Increase")[0].strip(". ")
            raise UserError(
                f"SentencePiece cannot train on {text}: {reason}",
                "Raise --vocab_size: it must cover the 256 bytes and the corpus's common characters",
            ) from error
