"""The examples through spinctl, on stock OpenSSH hosts that have only Python and PyTorch."""

import re
import shutil

import pytest
import torch

import spin
from tests.cluster import wait_until
from tests.examples import gpt2_reference, workloads
from tests.world import SPINCTL

TRAIN = ["train.py", "--preset", "tiny", "--dropout", "0", "--global_batch_size", "8", "--log_every", "1"]


def with_examples(world, text):
    """Replace the world's project by a copy of the examples, keeping its set."""
    world.configure({"env": {"OMP_NUM_THREADS": "1"}})
    own = (world.project / "spin.yaml").read_text()
    shutil.rmtree(world.project)
    spin.init(world.project, example=True)
    theirs = re.sub(r"project: .*", "", (world.project / "spin.yaml").read_text())
    world.write({"spin.yaml": theirs + own, "corpus.txt": text})
    return world


def values(output, key="loss"):
    return {int(step): float(value) for step, value in re.findall(rf"step=(\d+)(?: \S+)*? {key}=(\S+)", output)}


def test_the_four_commands_train_across_two_nodes(ssh_world, text):
    world = with_examples(ssh_world, text)
    command = [*TRAIN, "--data", "corpus.txt", "--steps", "30"]
    world.program([SPINCTL, "create", world.project.name, "node0", "node1"])
    world.program([SPINCTL, "push", world.project.name])
    world.program([SPINCTL, "run", world.project.name, "--all", "--", "torchrun", *command])
    log = world.program([SPINCTL, "logs", world.project.name, "--follow"]).stdout
    world.program([SPINCTL, "delete", world.project.name])

    losses = values(log)
    assert len(losses) == 30 and losses[30] < losses[1] - 0.5 and "sample:" in log
    for node in world.nodes:
        assert torch.load(world.workspace(node) / "ckpt/shakespeare_transformer.pt", weights_only=True)["step"] == 30
    alone = world.spin("run", "--", "python", *command).stdout
    assert losses == pytest.approx(values(alone), abs=1e-5)


@pytest.mark.slow
def test_a_job_that_loses_its_first_node_ends_with_the_losses_of_an_unbroken_one(own_world, text):
    world = own_world(3)
    world.configure(nodes=["node0", "node1"], spares=["node2"], lost_after="4s")
    with_examples(world, text)
    command = [
        "torchrun",
        *TRAIN,
        "--data",
        "corpus.txt",
        "--steps",
        "300",
        "--checkpoint_every",
        "10",
        "--dropout",
        "0.1",
    ]
    unbroken = values(world.spin("run", "--all", "--push", "--isolate", "--", *command).stdout)

    job = world.detach("--all", "--restarts", "1", "--grace", "3", "--", *command)
    checkpoint = world.workspace("node1") / f".spin/jobs/{job}/ckpt/shakespeare_transformer.pt"
    wait_until(checkpoint.exists, "a checkpoint", timeout=120)
    world.cluster.crash("node0")
    info = world.json("wait", job)
    assert (info["attempt"], [node["name"] for node in info["nodes"]]) == (1, ["node2", "node1"])
    resumed = values(world.spin("logs", job, "--nodes", "node2").stdout)
    assert 10 < min(resumed) < 300 and resumed == {step: unbroken[step] for step in range(min(resumed), 301)}


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--parallel fsdp", "--sync_every 4"])
def test_a_sharded_run_survives_the_loss_of_a_node_and_its_disk(own_world, start, give, text, flags):
    world = own_world(3)
    world.configure(nodes=["node0", "node1"], spares=["node2"], lost_after="4s")
    with_examples(world, text)
    command = f"{workloads.TRAIN} --data corpus.txt --dropout 0.1 --checkpoint_every 150 {flags} --steps"

    job = world.detach(
        "--all", "--push", "--restarts", "1", "--grace", "3", "--", "torchrun", *command.split(), "1000000"
    )

    def is_safe():
        saves = world.json("jobs", job)["saves"] or {}
        return saves.get("copies") == 2 and saves["files"] >= 4  # two shards, .metadata and index.pt

    def losses_on_the_spare():
        return values(world.spin("logs", job, "--nodes", "node2").stdout)

    wait_until(is_safe, "a safe save", timeout=180)
    world.cluster.crash("node0")
    shutil.rmtree(world.workspace("node0"))
    wait_until(lambda: len(losses_on_the_spare()) > 20, "the spare to train", timeout=180)
    resumed = dict(list(losses_on_the_spare().items())[:20])
    world.spin("stop", job)

    give("a", "corpus.txt", text)
    unbroken = start(f"{command} {max(resumed)}", "a", "b").succeeds().values()
    assert min(resumed) > 150 and resumed.items() <= unbroken.items()


@pytest.mark.slow
def test_the_bpe_model_trains_across_two_nodes(ssh_world, text):
    world = with_examples(ssh_world, text)
    command = ["torchrun", "train_bpe.py", "--preset", "tiny", "--vocab_size", "400", "--iters", "40"]
    output = world.spin("run", "--all", "--push", "--", *command, "--eval_every", "10", "--eval_batches", "2").stdout
    losses = values(output, "val_loss")
    assert losses[40] < losses[10]
    assert all((world.workspace(node) / "model.pt").exists() for node in world.nodes)


@pytest.mark.slow
def test_gpt2_gives_the_reference_losses_on_two_nodes(own_world, real_gpt2):
    from huggingface_hub.constants import HF_HUB_CACHE

    world = with_examples(own_world(2, visible=[HF_HUB_CACHE]), gpt2_reference.text())
    offline = ["-e", f"HF_HUB_CACHE={HF_HUB_CACHE}", "-e", "HF_HUB_OFFLINE=1"]
    command = ["torchrun", "train_gpt2.py", "--data", "corpus.txt", "--skip_test"]
    output = world.spin("run", "--all", "--push", *offline, "--", *command).stdout
    assert list(values(output).values()) == pytest.approx(gpt2_reference.LOSSES, abs=1e-4)
    assert values(output, "grad_norm")[1] == pytest.approx(gpt2_reference.FIRST_GRAD_NORM, abs=1e-3)


@pytest.mark.slow
def test_the_softmax1_experiment_runs_with_one_command(ssh_world, text, small_gpt2):
    world = with_examples(ssh_world, text)
    shutil.copytree(small_gpt2, world.project / "tokenizer")
    tasks = (world.project / "spin.yaml").read_text()
    for step, flags in {"init": "--data corpus.txt", "sample": ""}.items():
        tasks = tasks.replace(f"softmax1.py {step}", f"softmax1.py {step} --tokenizer tokenizer {flags}")
    world.write({"spin.yaml": tasks.replace("softmax1.py train", "softmax1.py train --steps 3 --eval_batches 1")})

    output = world.spin("task", "experiment", "--push").stdout
    assert "[kurtosis] | blocks.0 activations" in output
    assert sorted(job["task"] for job in world.json("jobs")["jobs"] if job["state"] == "succeeded") == [
        *("experiment", "init", "kurtosis", "sample", "sample-softmax1", "train", "train-softmax1")
    ]
    assert (world.workspace("node0") / "out/softmax1/kurtosis.png").read_bytes().startswith(b"\x89PNG")
