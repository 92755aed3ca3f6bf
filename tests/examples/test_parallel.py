"""Sharded models, and sharded saves."""

import shutil
import signal

import pytest
import torch

from core import checkpoint, parallel
from core.errors import UserError
from core.model import GPT, GPTConfig
from core.parallel import Parallelism
from core.trainer import Recipe, Trainer
from core.world import World
from tests.examples.nodes import case, on_every_device
from tests.examples.workloads import CHECKPOINT, SHARDS, TRAIN, merged

slow = pytest.mark.slow
MODERN = "--arch modern --optimizer muon"


@pytest.fixture(autouse=True)
def corpus(give, text):
    for node in ("a", "one"):
        give(node, "data/input.txt", text[:3000])


@pytest.mark.parametrize(
    ("device", "recipe", "flags", "nodes", "per_node"),
    [
        *case("", "--parallel fsdp", "abc", 1, gpu=True),  # three divide none of the weights evenly
        *case(MODERN, "--parallel hsdp --activation_checkpointing", "aabb", 2),
        *case(MODERN, "--parallel fsdp", "abc", 1, gpu=True),
        *case("", "--parallel hsdp", "ab", 1, gpu=True),
        *case("", "--parallel fsdp", "a", 1),
        *case("", "--activation_checkpointing", "ab", 1, gpu=True),
    ],
)
def test_losses_and_sample_are_those_of_one_process(start, device, recipe, flags, nodes, per_node):
    one = start(f"{TRAIN} --steps 6 --eval_every 2 {recipe}", "one").succeeds()
    job = start(f"{TRAIN} --steps 6 --eval_every 2 {recipe} {flags}", *nodes, per_node=per_node).succeeds()

    assert one.values()[6] < one.values()[1] - 0.1
    assert job.values() == pytest.approx(one.values(), abs=1e-5)
    assert job.values("val_loss") == pytest.approx(one.values("val_loss"), abs=1e-5)
    assert job.output().partition("sample:")[2][:40] == one.output().partition("sample:")[2][:40]
    assert device == "cuda" or "Warning" not in job.output()


@slow
@pytest.mark.parametrize("flags", ["--parallel fsdp", "--parallel hsdp"])
def test_the_other_scripts_shard_too(workload, start, flags):
    if workload.command.startswith("softmax1"):
        assert start(workload(4, ranks=1, flags=flags), "one").exit_codes() == [2]
        return
    one = start(workload(4, ranks=1, flags="--batch_size 8"), "one").succeeds()
    batch = 8 if workload.batch_is_global else 2
    job = start(workload(4, ranks=1, flags=f"--batch_size {batch} {flags}"), *"aabb", per_node=2).succeeds()
    assert job.values() == pytest.approx(one.values(), abs=1e-5)
    assert job.values("grad_norm") == pytest.approx(one.values("grad_norm"), abs=2e-4)


@pytest.mark.parametrize(
    ("device", "flags"),
    [
        *case("bfloat16", gpu=True),
        *case("float16", gpu=True),
        *case("float32 --compress bf16", gpu=True),
        pytest.param("cuda", "bfloat16 --compile", marks=pytest.mark.gpu),
    ],
)
def test_sharding_in_16_bits_follows_float32(start, flags):
    command = f"{TRAIN} --steps 12 {MODERN}"
    exact = start(command, "one").succeeds().values()
    losses = (
        start(f"{command} --parallel fsdp --activation_checkpointing --dtype {flags}", "a", "b").succeeds().values()
    )
    assert losses != exact and losses == pytest.approx(exact, abs=0.02)


def test_activation_checkpointing_keeps_less_and_draws_the_same_dropout():
    config = GPTConfig(vocab_size=11, context=8, width=16, heads=2, layers=4, feed_forward=64, dropout=0.2)
    rows = torch.randint(11, (4, 9), generator=torch.Generator().manual_seed(0))

    def step(**flags):
        trainer, kept = Trainer(World(), GPT(config), Recipe(parallelism=Parallelism(**flags))), []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda kept: kept):
            result = trainer.step((rows[:, :-1], rows[:, 1:]), 1e-3)
        return (result.loss, result.grad_norm), sum(tensor.nbytes for tensor in kept)

    (plain, plain_bytes), (recomputed, recomputed_bytes) = step(), step(activation_checkpointing=True)
    assert recomputed == plain and recomputed_bytes < plain_bytes / 4


@on_every_device
def test_a_save_resumes_on_other_ranks_and_merges_into_the_ordinary_file(start):
    unbroken = start(f"{TRAIN} --steps 6", "one").succeeds()
    expected = checkpoint.load(unbroken.folders[0] / CHECKPOINT)
    start(f"{TRAIN} --steps 2 --parallel fsdp --checkpoint_every 1", "a", "b").succeeds()
    resumed = start(f"{TRAIN} --steps 6 --parallel fsdp --resume", "c", "b", "a").succeeds()

    assert resumed.values() == pytest.approx({step: unbroken.values()[step] for step in (3, 4, 5, 6)}, abs=1e-5)
    assert [save.name[:6] for folder in resumed.folders for save in (folder / SHARDS).iterdir()] == ["step6-"] * 3
    file = merged(start, resumed)
    assert file.keys() == expected.keys() and file["step"] == 6
    assert file["optimizer"]["param_groups"] == expected["optimizer"]["param_groups"]
    torch.testing.assert_close(file["optimizer"]["state"], expected["optimizer"]["state"], rtol=0, atol=1e-5)
    torch.testing.assert_close(checkpoint.restore_model(file).tokens.weight, expected["model"]["tokens.weight"])


@slow
def test_a_run_may_change_its_parallelism_at_every_resume(start):
    expected, losses = start(f"{TRAIN} {MODERN} --steps 8", "one").succeeds().values(), {}
    stages = [("", "ab", 1), ("--parallel hsdp", "aabb", 2), ("", "abc", 1), ("--parallel fsdp", "c", 1)]
    for number, (flags, nodes, per_node) in enumerate(stages, start=1):
        job = start(f"{TRAIN} {MODERN} --steps {2 * number} --resume {flags}", *nodes, per_node=per_node).succeeds()
        assert len(job.values()) == 2
        losses |= job.values()
    assert losses == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("device", "flags", "nodes", "per_node"),
    [
        *case("--sync_every 4", "ab", 1, gpu=True),
        *case("--compress powersgd --powersgd_rank 2", "ab", 1, gpu=True),
        *case(f"--parallel fsdp {MODERN}", "abc", 1, gpu=True),
        *case("--parallel hsdp", "aabb", 2),
        *case("--compress bf16", "abc", 1),
        *case("--compress powersgd --powersgd_rank 1", "abc", 1),
        *case(f"--sync_every 5 --compress bf16 {MODERN}", "aabb", 2),
    ],
)
def test_term_saves_and_resuming_is_exact(start, flags, nodes, per_node):
    command = f"{TRAIN} --dropout 0.1 --checkpoint_every 1000000 {flags}"
    stopped = start(f"{command} --steps 1000000", *nodes, per_node=per_node).wait_for_step(5)
    stopped.signal(1, signal.SIGTERM)
    assert set(stopped.exit_codes()) == {128 + signal.SIGTERM}
    step = max(stopped.values())

    command += f" --steps {step + 7}"
    resumed = start(f"{command} --resume", *reversed(nodes), per_node=per_node).succeeds()
    unbroken = start(command, *nodes, per_node=per_node).succeeds()
    assert min(resumed.values()) == step + 1
    assert stopped.values() | resumed.values() == unbroken.values()
    assert resumed.values("val_loss")[step + 7] == unbroken.values("val_loss")[step + 7]


@slow
def test_a_save_that_cannot_be_used_is_a_clear_error(start):
    command = f"{TRAIN} --parallel fsdp --resume --steps"
    job = start(f"{command} 1", "a", "b").succeeds()
    start(f"{command} 2", "fresh", "b").fails(r"lacks \.metadata, __0_0\.distcp, which other nodes wrote")
    start(f"merge_shards.py {SHARDS}", "a").fails(r"lacks __1_0\.distcp")
    start("merge_shards.py ckpt", "a").fails("there is no whole save in ckpt")
    start(f"{command} 2 --optimizer muon", "a", "b").fails("optimizer adamw instead of muon")
    start(f"{command} 2 --arch modern", "a", "b").fails("arch gpt2 instead of modern")
    [shard] = job.folders[1].glob(f"{SHARDS}/*/__1_0.distcp")
    shard.write_bytes(shard.read_bytes()[:1000])
    start(f"{command} 2", "a", "b").fails("is damaged")
    [metadata] = job.folders[0].glob(f"{SHARDS}/*/.metadata")
    metadata.write_bytes(metadata.read_bytes()[:100])
    start(f"{command} 2", "a", "b").fails("is damaged")


@slow
def test_a_save_that_fails_or_is_cut_short_leaves_the_last_whole_one(start, give):
    command = f"{TRAIN} --parallel fsdp --resume --steps"
    job = start(f"{command} 2", "a", "b").succeeds()
    [save] = (job.folders[0] / SHARDS).iterdir()
    shutil.copytree(save, save.with_name("step3-0000"), ignore=shutil.ignore_patterns("index.pt"))
    give("full", SHARDS, "a file, where the folder should be")
    endless = f"{TRAIN} --parallel fsdp --steps 1000000 --checkpoint_every 40"
    failing = start(endless, "a", "full")
    failing.fails("cannot write .* on rank 1")
    assert max(failing.values()) < 80  # it did not wait for the next save
    assert list(start(f"{command} 3", "a", "b").succeeds().values()) == [3]


@slow
def test_merging_does_not_replace_a_newer_file(start):
    start(f"{TRAIN} --parallel fsdp --steps 1", "a").succeeds()
    [folder] = start(f"{TRAIN} --resume --steps 2", "a").succeeds().folders
    start(f"merge_shards.py {SHARDS}", "a").fails("is newer than .* --out")
    start(f"merge_shards.py {SHARDS} --out old.pt", "a").succeeds()
    assert [checkpoint.load(folder / name)["step"] for name in ("old.pt", CHECKPOINT)] == [1, 2]


@slow
def test_muon_puts_each_sharded_matrix_together_once(start):
    assert "collectives=4\n" in start("../tests/examples/count_collectives.py", "a", "b").succeeds().output()


def test_sharding_on_the_cpus_of_an_older_torch_is_a_clear_error(monkeypatch):
    monkeypatch.delattr(torch.cpu.Stream, "record_event", raising=False)
    with pytest.raises(UserError, match="can shard only on GPUs"):
        parallel.shard(None, World(), within_nodes=False, dtype=torch.float32, gradient_dtype=torch.float32)


@slow
def test_hsdp_refuses_nodes_of_different_sizes(start):
    start(f"{TRAIN} --parallel hsdp", *"aab", per_node=2).fails("as many ranks on every node, and they have 2, 1")


@pytest.mark.parametrize(
    ("dtype", "flags", "message"),
    [
        ("float32", {"parallel": "hsdp", "sync_every": 8}, "--sync_every needs the whole model"),
        ("float32", {"parallel": "fsdp", "compress": "powersgd"}, "powersgd cannot work with --parallel fsdp"),
        ("float32", {"sync_every": 8, "compress": "powersgd"}, "powersgd cannot work with --sync_every"),
        ("float32", {"outer_lr": 1.0}, "--outer_lr does nothing without --sync_every"),
        ("float32", {"compress": "bf16", "powersgd_rank": 1}, "--powersgd_rank does nothing without --compress"),
        ("float16", {"compress": "powersgd"}, "float16's overflows"),
    ],
)
def test_flags_that_cannot_work_together_are_refused(dtype, flags, message):
    with pytest.raises(UserError, match=message):
        Recipe(dtype=dtype, parallelism=Parallelism(**flags))
