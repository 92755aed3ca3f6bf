"""tokenize_corpus.py KIND TEXT: make token files as train_gpt2.py or train_bpe.py does, and print how many tokens."""

import sys
from pathlib import Path

import train_gpt2
from core import bpe, gpt2_tokenizer, token_files
from core.world import World

kind, text = sys.argv[1], Path(sys.argv[2])
if kind == "gpt2":
    train_gpt2.tokenize(gpt2_tokenizer.load(), text)
    print(sum(len(token_files.read(path, llmc=True)) for path in (train_gpt2.TRAIN_BIN, train_gpt2.VAL_BIN)))
else:
    tokenizer = bpe.load_tokenizer(World(), text, vocab_size=16384)
    print(len(bpe.load_tokens(World(), tokenizer, text, Path("tokens.bin"), rebuild=True)))
