import shutil
import subprocess
import sys

import pytest
import torch

import train
from tests.examples.nodes import EXAMPLES

SMALL = "train.py --layers 1 --width 16 --context 8 --batch_size 4"


@pytest.mark.slow
def test_two_torchrun_nodes_train_offline_on_the_stand_in_corpus(start):
    job = start("train.py --preset tiny --steps 40", "a", "b", torchrun=1).succeeds()

    assert "using Python's language reference" in job.output()
    assert job.values()[40] < job.values()[1] - 1
    assert len(job.output().partition("sample:\n")[2]) >= 256
    for folder in job.folders:
        assert not (folder / "data/input.txt").exists()
        saved = torch.load(folder / "ckpt/shakespeare_transformer.pt", weights_only=True)
        assert saved["step"] == 40 and saved["optimizer"]["state"]
        assert len(saved["vocabulary"]) == saved["config"]["vocab_size"]
        assert not any(key.startswith(("module.", "_orig_mod.")) for key in saved["model"])


def test_each_epoch_ends_with_a_sample(start, give, text):
    give("a", "data/input.txt", text[:120])  # 108 for training, so 100 windows
    job = start(f"{SMALL} --epochs 2 --batch_size 25", "a").succeeds()

    assert "no GPU found: using --preset tiny" in job.output()
    assert list(job.values("val_loss")) == [4, 8]
    assert job.output().count("sample:\n") == 2


def test_two_nodes_with_one_home_folder_share_a_download(start, web):
    start(f"{SMALL} --steps 2 --data {web.url}/whole.txt", "home", "home").succeeds()
    assert web.requests == ["/whole.txt"]


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (None, "", "corpus.txt is not a file on any node"),
        ("", "", "corpus.txt is empty"),
        ("To be, or not to be", "", "too short: its validation split has 2 tokens"),
        (b"\xff\xd8\xff\xe0", "", "neither UTF-8 nor UTF-16"),
        ("ab" * 100, "--global_batch_size 5", "batch of 5 cannot be divided among 2 ranks"),
        ("ab" * 100, "--heads 3", "width of 16 cannot be divided among 3 heads"),
        ("ab" * 100, "--arch modern --heads 16", "rotary positions turn pairs of channels, and each head has 1"),
        ("ab" * 100, "--learning_rate 1e30", "diverged at step"),
        ("ab" * 100, "--checkpoint corpus.txt/model.pt", "cannot write corpus.txt/model.pt"),
        ("ab" * 100, "--steps 1$NODE_RANK", "--steps is 10 on rank 0 and 11 on rank 1"),
    ],
    ids=["missing", "empty", "short", "binary", "batch", "heads", "rotary", "diverges", "unwritable", "flags"],
)
def test_bad_input_is_a_clear_error_on_every_rank(start, give, content, flags, message):
    if content is not None:
        give("b", "corpus.txt", content)
    start(f"{SMALL} --steps 5 --data corpus.txt {flags}", "a", "b").fails(message)


def test_nodes_with_different_corpora_are_refused(start, give, text):
    give("a", "data/input.txt", text)
    give("b", "data/input.txt", text[:-1])
    start(SMALL, "a", "b").fails("data/input.txt differs between rank 0 .* and rank 1")


def test_a_truncated_download_is_an_error_on_every_rank(start, web):
    start(f"{SMALL} --data {web.url}/cut.txt", "a", "b").fails("the transfer was cut short")


def test_flags_beat_presets_in_either_unit():
    args = train.parse_args(["--preset", "nanogpt-cpu", "--width", "32"])
    assert (args.width, args.layers, args.steps, args.global_batch_size) == (32, 4, 2000, 12)
    args = train.parse_args(["--preset", "nanogpt-cpu", "--epochs", "1", "--batch_size", "3"])
    assert (args.epochs, args.steps, args.batch_size, args.global_batch_size) == (1, None, 3, None)


@pytest.mark.parametrize("flag", ["--steps=0", "--dropout=1", "--learning_rate=nan", "--batch_size=two"])
def test_a_number_out_of_range_is_bad_usage(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        train.parse_args([flag])
    assert "expected a" in capsys.readouterr().err


@pytest.mark.slow
def test_a_copy_needs_only_torch_numpy_and_requests(tmp_path):
    shutil.copy(EXAMPLES / "train.py", tmp_path)
    shutil.copytree(EXAMPLES / "core", tmp_path / "core")
    program = (
        "import sys, torch, numpy, requests; known = set(sys.modules); import train; print(*{*sys.modules} - known)"
    )
    imported = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True).split()

    packages = {name.partition(".")[0] for name in imported} - sys.stdlib_module_names
    from_torch = {name for name in packages if name.startswith("_")} | {"sympy", "mpmath"}  # made, or required
    assert packages - from_torch - {"torch", "numpy", "requests"} == {"train", "core"}


@pytest.mark.slow
def test_compiling_changes_neither_the_losses_nor_the_checkpoint_keys(start, give, text):
    if not shutil.which("c++"):
        pytest.skip("torch.compile needs a C++ compiler")
    give("a", "data/input.txt", text)
    eager = start(f"{SMALL} --steps 5 --log_every 1", "a", "b").succeeds()
    compiled = start(f"{SMALL} --steps 5 --log_every 1 --compile", "a", "b").succeeds()

    assert compiled.values() == pytest.approx(eager.values(), abs=1e-4)
    assert "tokens.weight" in torch.load(compiled.folders[0] / "ckpt/shakespeare_transformer.pt")["model"]


@pytest.mark.slow
def test_nanogpt_cpu_reaches_the_published_loss(start, shakespeare):
    job = start(f"train.py --preset nanogpt-cpu --data {shakespeare}", "a", "b", torchrun=1).succeeds()
    assert job.values("val_loss")[2000] <= 1.93


@pytest.mark.slow
def test_speedrun_cpu_beats_that_loss_with_a_smaller_model(start, shakespeare):
    job = start(f"train.py --preset speedrun-cpu --data {shakespeare}", "a").succeeds()
    assert "parameters=106944 " in job.output()  # nanogpt-cpu has 804,096
    assert job.values("val_loss")[320] <= 1.914
