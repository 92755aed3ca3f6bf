import shutil

import pytest

import train_gpt2
from core import gpt2_tokenizer, token_files
from core.files import sha256
from tests.examples import gpt2_reference as reference
from tests.examples.nodes import on_every_device


@pytest.fixture
def small(small_gpt2, give, text):
    give("a", "data/input.txt", text)
    return f"train_gpt2.py --model {small_gpt2} --sequence_length 8 --num_iterations 3"


@pytest.mark.slow
@on_every_device
@pytest.mark.parametrize("nodes", ["a", "ab"], ids=["one rank", "two nodes"])
def test_the_published_weights_give_the_reference_losses(real_gpt2, start, give, nodes):
    give("a", "data/input.txt", reference.text())
    job = start("train_gpt2.py", *nodes, torchrun=len(nodes) - 1).succeeds()
    for folder in job.folders:
        shutil.rmtree(folder / "ckpt")  # 1.4 GiB each

    assert f"parameters={reference.PARAMETERS} " in job.output()
    assert list(job.values().values()) == pytest.approx(reference.LOSSES, abs=1e-4)
    assert job.values("grad_norm")[1] == pytest.approx(reference.FIRST_GRAD_NORM, abs=2e-4)
    assert "sample:\nFirst Citizen:" in job.output()


def test_the_opening_lines_tokenize_to_the_reference_batch(small_gpt2, give, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train_gpt2.tokenize(gpt2_tokenizer.load(str(small_gpt2)), give("a", "opening.txt", reference.text()))
    assert token_files.read(train_gpt2.VAL_BIN, llmc=True).tolist() == reference.TOKENS


def test_tiny_shakespeare_gives_llmcs_files(shakespeare, small_gpt2, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train_gpt2.tokenize(gpt2_tokenizer.load(str(small_gpt2)), shakespeare)
    assert sha256(train_gpt2.TRAIN_BIN) == reference.TRAIN_BIN_SHA256
    assert sha256(train_gpt2.VAL_BIN) == reference.VAL_BIN_SHA256


def test_walking_the_data_needs_more_than_the_validation_tokens(small, start, give, text):
    start(f"{small} --walk_data", "a").fails("its training split has 0 tokens")
    give("a", "data/input.txt", text * 8)
    walked, overfitted = (start(f"{small} --skip_test {flag}", "a").succeeds() for flag in ("--walk_data", ""))

    assert walked.values()[1] != overfitted.values()[1]
    assert list(walked.values("val_loss")) == [3]
    assert "sample:" not in walked.output()


@pytest.mark.slow
def test_gpus_starts_local_ranks_even_inside_a_job_of_many_nodes(small, start):
    one = start(small, "a").succeeds()
    two = start(f"{small} --gpus 2", "a", env={"PET_NNODES": 2, "PET_NODE_RANK": 1}).succeeds()

    assert "ranks=2" in two.output()
    assert two.values() == pytest.approx(one.values(), abs=1e-5)
    assert two.values("grad_norm") == pytest.approx(one.values("grad_norm"), abs=2e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--batch_size 3", "batch of 3 cannot be divided among 2 ranks"),
        ("--sequence_length 17", "has only 16 positions"),
        ("--model data", "merges.txt is missing"),
        ("--model no/such-folder", "cannot fetch merges.txt of no/such-folder"),
    ],
    ids=["batch", "length", "folder", "hub"],
)
def test_bad_input_is_a_clear_error_on_every_rank(small, start, flags, message):
    start(f"{small} {flags}", "a", "b").fails(message)


def test_truncated_weights_are_a_clear_error(small, small_gpt2, start, tmp_path):
    weights = shutil.copytree(small_gpt2, tmp_path / "cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1000])
    start(f"{small} --model {weights.parent}", "a").fails("is damaged or is not a GPT-2 model")


@pytest.mark.parametrize("length", ["0", "1025"])
def test_sequence_length_is_from_1_to_1024(length, capsys):
    with pytest.raises(SystemExit):
        train_gpt2.parse_args(["--sequence_length", length])
    assert "from 1 to 1024" in capsys.readouterr().err
