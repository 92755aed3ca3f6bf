import numpy as np
import pytest
from sentencepiece import SentencePieceProcessor

SMALL = "train_bpe.py --layers 1 --width 16 --context 8 --vocab_size 400 --eval_batches 1 --dataset_name book"


def test_lines_are_stripped_ended_and_never_unknown(start, give, text):
    give("a", "book.txt", ("  first line \r\n\r\n" + text + "\n🌹").encode("utf-16"))
    [folder] = start(f"{SMALL} --iters 1", "a").succeeds().folders

    tokenizer = SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    tokens = np.fromfile(folder / "book_tokenized.bin", "<u2").tolist()
    assert tokenizer.decode(tokens[: tokens.index(tokenizer.eos_id())]) == "first line"
    assert tokens.count(tokenizer.eos_id()) == 2 + sum(1 for line in text.split("\n") if line.strip())
    assert tokenizer.unk_id() not in tokens
    assert tokenizer.decode(tokens).endswith("🌹")


def test_the_token_file_is_made_again_only_when_it_must_be(start, give, text):
    def output(flags=""):
        return start(f"{SMALL} --iters 1 {flags}", "a").succeeds().output()

    tokens = give("a", "book.txt", text).with_name("book_tokenized.bin")
    assert "is missing: tokenizing" in output()
    assert "tokenizing" not in output()
    assert "tokenizing" in output("--tokenize")
    whole = tokens.read_bytes()
    tokens.write_bytes(whole[:-101])
    assert "is truncated or damaged: tokenizing" in output()
    assert tokens.read_bytes() == whole
    give("a", "book.txt", text + "more")
    assert "is stale: tokenizing" in output()


def test_checkpoints_are_numbered_and_the_rate_follows_its_flags(start, give, text):
    give("a", "book.txt", text)
    flags = "--iters 5 --eval_every 1 --learning_rate 0.01 --warmup_iters 2"
    job = start(f"{SMALL} {flags} --checkpoint_every 2 --model_dir runs/gpt", "a").succeeds()

    assert {path.name for path in (job.folders[0] / "runs").iterdir()} == {"gpt_step2.pt", "gpt_step4.pt", "gpt.pt"}
    assert list(job.values("lr").values()) == [0.005, 0.01, 0.00775, 0.00325, 0.001]
    assert set(start(f"{SMALL} {flags} --no_decay_lr", "a").succeeds().values("lr").values()) == {0.01}


@pytest.mark.parametrize(
    ("files", "flags", "message"),
    [
        ({}, "", "book.txt is not a file on any node"),
        ({"book.txt": "\n \n"}, "", "book.txt is empty"),
        ({"book.txt": "To be"}, "", "too short"),
        ({"book.txt": "To be"}, "--vocab_size 100", "Raise --vocab_size"),
        ({"book.txt": "To be", "tokenizer.model": "junk"}, "", "not a SentencePiece model"),
    ],
    ids=["missing", "empty", "short", "vocabulary", "tokenizer"],
)
def test_bad_input_is_a_clear_error_on_every_rank(start, give, files, flags, message):
    for name, content in files.items():
        give("b", name, content)
    start(f"{SMALL} {flags}", "a", "b").fails(message)
