"""Lines in the shapes that well-known trainers print, and lines that must not be taken for numbers."""

import math
import random

import pytest

from spin_agent.jobs.metrics import track as tracks
from spin_agent.jobs.metrics.collector import Collector, untangled
from spin_agent.jobs.metrics.stream import Stream

RESTART = object()


def collect(*lines, patterns=()):
    """{name: [(step, value)]}. A line may be (stream, text)."""
    collector, streams, attempt = Collector(patterns), {}, 0
    for second, line in enumerate(lines):
        if line is RESTART:
            streams, attempt = {}, attempt + 1
            continue
        number, text = line if isinstance(line, tuple) else (-1, line)
        collector.feed(streams.setdefault(number, Stream(number, attempt)), f"{text}\n".encode(), second)
    found = {name: untangled(track.points()) for name, (_, track) in collector.series().items()}
    return {
        name: [(None if math.isnan(step) else step, value) for step, value in zip(one[::4], one[2::4], strict=True)]
        for name, one in found.items()
    }


def values(*lines, **options):
    return {name: [value for _, value in points] for name, points in collect(*lines, **options).items()}


# fmt: off
TRAINERS = {
    "nanoGPT": ("iter 80: loss 3.5052, time 838.54ms, mfu 1.25%", 80, {"loss": 3.5052, "time": 0.83854, "mfu": 1.25}),
    "nanoGPT eval": ("step 250: train loss 1.96, val loss 2.06", 250, {"train_loss": 1.96, "val_loss": 2.06}),
    "speedrun": ("step:10/1390 val_loss:3.2 train_time:123ms", 10, {"val_loss": 3.2, "train_time": 0.123}),
    "llm.c": ("step   4/74 | loss 4.3 | norm 2.5 | 1200 tok/s", 4, {"loss": 4.3, "norm": 2.5, "tok/s": 1200}),
    "Trainer 4": (
        "{'loss': 0.91, 'learning_rate': 4e-05, 'epoch': 0.3}",
        None, {"loss": 0.91, "learning_rate": 4e-5, "epoch": 0.3},
    ),
    "Trainer 5, after its bar": (
        " 30%|███       | 3/10 [00:01<00:02,  3.10it/s]{'eval_loss': '0.91', 'eval_runtime': '2', 'epoch': '1'}",
        None, {"eval_loss": 0.91, "eval_runtime": 2, "epoch": 1},
    ),
    "Lightning": (
        "Epoch 2:  40%|████      | 4/10 [00:01<00:02,  3.00it/s, v_num=0, train_loss=0.5, val_acc=.9]",
        None, {"train_loss": 0.5, "val_acc": 0.9, "epoch": 2},
    ),
    "Lightning's results": ("│   test_acc    │    0.98    │", None, {"test_acc": 0.98}),
    "torchtitan": (
        "[titan] 2025-01-02 03:04:05,678 - root - INFO - \x1b[31mstep:  7  \x1b[32mloss:  8.1  \x1b[36mmemory:  1.5GiB"
        "(1.90%)  \x1b[34mtps: 12,345  \x1b[35mmfu: 31.20%\x1b[39m",
        7, {"loss": 8.1, "memory": 1.5 * 2**30, "tps": 12345, "mfu": 31.2},
    ),
    "Megatron": (
        " [2025-01-02 03:04:05] iteration       21/      60 | elapsed time per iteration (ms): 932.5 | learning rate: "
        "2.5E-07 | lm loss: 1.05E+01 | loss scale: 1.0 | number of nan iterations:   0 |",
        21, {"elapsed_time_per_iteration_ms": 932.5, "learning_rate": 2.5e-7, "lm_loss": 10.5, "loss_scale": 1,
             "number_of_nan_iterations": 0},
    ),
    "DeepSpeed": (
        "[2025-01-02 03:04:05,678] [INFO] [logging.py:96:log_dist] [Rank 0] step=20, skipped=4, lr=[0.002], "
        "mom=[(0.9, 0.999)]",
        20, {"skipped": 4, "lr": 0.002},
    ),
    "fairseq": (
        "2025-01-02 03:04:05 | INFO | train_inner | epoch 003:     85 / 282 loss=3.1, ppl=8.8, num_updates=400",
        400, {"loss": 3.1, "ppl": 8.8, "epoch": 3},
    ),
    "fairseq valid": (
        "2025-01-02 03:04:05 | INFO | valid | epoch 001 | valid on 'valid' subset | loss 2.001 | ppl 4",
        None, {"valid_loss": 2.001, "valid_ppl": 4, "epoch": 1},
    ),
    "timm": (
        "Train: 3 [  50/1251 (  4%)]  Loss: 6.91 (6.95)  Time: 0.300s, 850.10/s  (0.4s, 640.0/s)  LR: 1.000e-04",
        None, {"loss": 6.91, "time": 0.3, "lr": 1e-4},
    ),
    "MMEngine": (
        "01/02 03:04:05 - mmengine - INFO - Epoch(val) [12][55/55]    accuracy/top1: 96.5  eta: 0:00:01",
        None, {"val_accuracy/top1": 96.5, "epoch": 12},
    ),
    "Keras": (
        "\x1b[1m375/375\x1b[0m \x1b[32m━━━━━━━━\x1b[0m 6s 12ms/step - accuracy: 0.91 - loss: 0.3 - val_loss: 0.14",
        None, {"accuracy": 0.91, "loss": 0.3, "val_loss": 0.14},
    ),
    "Stable-Baselines3": ("|    ep_rew_mean     | 3.02e+03 |", None, {"ep_rew_mean": 3020}),
    "MNIST example": ("Train Epoch: 1 [640/60000 (1%)]\tLoss: 1.5", None, {"loss": 1.5, "epoch": 1}),
    "MNIST example's test": (
        "Test set: Average loss: 0.05, Accuracy: 9843/10000 (98%)",
        None, {"test_average_loss": 0.05, "test_accuracy": 0.9843},
    ),
    "CIFAR tutorial": ("Accuracy of the network on the 10000 test images: 54 %", None, {"test_accuracy": 54}),
    "litgpt": ("iter 2 | loss train: 2.0, val: n/a | iter time: 100 ms", 2, {"loss_train": 2, "iter_time": 0.1}),
    "times in parts": ("step=1 t: 2 min 10 s b=1h 5min c=1m30s d=1m 30s", 1, {"t": 130, "b": 3900, "c": 90, "d": 90}),
    "a step that is a time": ("Step: 52ms | Loss: 1.9", None, {"step_time": 0.052, "loss": 1.9}),
    "ImageNet example": (
        "Epoch: [3][ 50/500]\tTime  0.3 ( 0.4)\tLoss 2.1e+00 (2.3e+00)\tAcc@1  70.31 ( 69.00)",
        None, {"time": 0.3, "loss": 2.1, "acc@1": 70.31, "epoch": 3},
    ),
    "logging": ("INFO:root:Step=   10 loss= 3.5000", 10, {"loss": 3.5}),
    "loguru": ("2025-01-02 03:04:05.678 | INFO     | __main__:train:45 - step 3 loss 2", 3, {"loss": 2}),
    "glog": ("I0102 03:04:05.678 140 train.py:45] step 3, loss: 2", 3, {"loss": 2}),
    "tensors": (
        "step=1 loss=tensor(3.5, device='cuda:0', grad_fn=<NllBackward0>) acc=np.float64(0.25) all=tensor([1., 2.])",
        1, {"loss": 3.5, "acc": 0.25},
    ),
    "JSON": ('{"step": 5, "train/loss": 1e-3, "Val Loss": 2, "ok": true}', 5, {"train/loss": 1e-3, "val_loss": 2}),
    "nested JSON": ('{"train": {"loss": 1}, "val": {"loss": 2}, "step": 5}', 5, {"train_loss": 1, "val_loss": 2}),
    "JSON with a split": ('{"step": 5, "loss": 2, "split": "val"}', 5, {"val_loss": 2}),
    "words": ("train loss=3.5 val loss=8.5", None, {"train_loss": 3.5, "val_loss": 8.5}),
    "other words": ("gen loss=1 disc loss=2", None, {"gen_loss": 1, "disc_loss": 2}),
    "a phase holds on": ("train loss 1 acc 2 val loss 3 acc 4", None,
                         {"train_loss": 1, "train_acc": 2, "val_loss": 3, "val_acc": 4}),
    "values that are words": ("step=1 dtype=float32 loss=2 status: ok acc: 3", 1, {"loss": 2, "acc": 3}),
    "a sentence": ("Training finished with loss=0.3, and the accuracy is 97%", None, {"loss": 0.3, "accuracy": 97}),
    "a sentence with a step": ("Validation loss at step 100: 0.5!", 100, {"validation_loss": 0.5}),
    "a sentence with a count": ("Loss after 100 steps: 0.5", None, {"loss": 0.5}),
    "a bar's count": (" 40%|██| 4/10 [00:01<00:02, 3it/s, loss=0.5]", 4, {"loss": 0.5}),
    "colours": ("\x1b[32mtrain/loss=\x1b[1m-1.5\x1b[0m tokens/s=1,234,567", None,
                {"train/loss": -1.5, "tokens/s": 1234567}),
    "units": ("step=10/400 mfu=41% a=1,b=2 seen=1.5M took: 2 min mem=3MB", 10,
              {"mfu": 41, "a": 1, "b": 2, "seen": 1.5e6, "took": 120, "mem": 3e6}),
    "the largest": ("step=1 loss=1e308 x=1e999", 1, {"loss": 1e308, "x": math.inf}),
}

NOT_NUMBERS = [
    "--lr=3 --steps 5 http://host/?id=4&x=5 version=1.2.3 id=12ab name=nano mode=info x==1",
    "[W0101 12:02:25.737 socket.cpp:207] [c10d] The hostname cannot be retrieved. err=-3",
    "GPT(\n  (wte): Embedding(65, 384)\n  (fc): Linear(in_features=384, out_features=10, bias=True)\n"
    "  (0-5): 6 x Block(\n    (drop): Dropout(p=0.2, inplace=False)\n  )\n)",
    "Linear(in_features=4, out_features=2, bias=True)",
    "Namespace(batch_size=64, lr=0.1, loss_scale=2)",
    "AdamW (\nParameter Group 0\n    eps: 1e-08\n    lr: 0.001\n)",
    'Traceback (most recent call last):\n  File "a.py", line 42, in f\n    loss = 0.5\nValueError: loss=3',
    '[rank0]: Traceback (most recent call last):\n[rank0]:     loss = 0.5',
    "  rank      : 0 (local_rank: 0)\n  exitcode  : 1 (pid: 123)",
    "loading shard f1881a5f of 100",
    "spin: 8.4 s of this run's 11.3 s went on imports",
    "Using 8 workers on cuda:0 at localhost:29500",
    "Epoch 1: val_accuracy improved from -inf to 0.99, saving model to ckpt/epoch=3-val_loss=0.3.ckpt",
    "step 100: saved 3 files in 2 folders",
    "Downloading:  45%|████▌     | 45/100 [00:01<00:01, 30.0MB/s]",
    "loss=3,5 eta: 0:01:02 took=2m size=7B",
]
# fmt: on


@pytest.mark.parametrize("trainer", TRAINERS)
def test_what_trainers_print_is_read(trainer):
    line, step, expected = TRAINERS[trainer]
    assert collect(line) == {name: [(step, pytest.approx(value))] for name, value in expected.items()}


@pytest.mark.parametrize("text", NOT_NUMBERS)
def test_other_text_is_not(text):
    assert collect(text, text) == {}


def test_tables_with_a_header():
    assert collect("| Step | Val Loss |", "|------|----------|", "|   10 |     2.5 |", "|  20 | 2 |") == {
        "val_loss": [(10, 2.5), (20, 2)]
    }
    yolo = [
        "      Epoch    GPU_mem   box_loss       Size",
        "       1/40         2G      2.072        640: 100%|██████████| 6/6 [00:01<00:00,  4.30it/s]",
        "      Class     Images      mAP50: 100%|██████████| 1/1 [00:00<00:00,  8.19it/s]",
        "        all        176      0.214",
    ]
    found = values(*yolo)
    assert (found["box_loss"], found["map50"], found["epoch"]) == ([2.072], [0.214], [1])


def test_times_are_in_seconds_whatever_their_unit():
    assert values("step=1 dt=900ms", "step=2 dt=1.2s", "step=3 dt: 88.44 ms") == {"dt": [0.9, 1.2, 0.08844]}


@pytest.mark.parametrize(
    "form",
    [
        "[{}] step={} loss={}",
        "{}: step {}, loss {}",
        "mode={} step={} loss={}",
        "step {1} loss={2} [{0}]",
        '[app] {{"step":{1},"loss":{2},"type":"{0}"}}',
    ],
)
def test_phases_are_series_of_their_own(form):
    lines = [form.format(*one) for one in (("train", 1, 3), ("eval", 1, 8), ("train", 2, 2), ("eval", 2, 7))]
    assert values(*lines) == {"train_loss": [3, 2], "eval_loss": [8, 7]}
    assert values(*lines[::2]) == {"loss": [3, 2]}


@pytest.mark.parametrize(
    "remark",
    [
        "Resuming from best checkpoint with val_loss=0.5",
        "target val_loss=0.01",
        "new best! previous val_loss=0.9",
        "Best epoch: 1, val_loss: 0.5",
    ],
)
def test_a_remark_about_a_loss_is_no_point_of_it(remark):
    assert values("step 10 val_loss=0.7", remark)["val_loss"] == [0.7]


def test_a_final_value_follows_the_last_steps_and_does_not_replace_it():
    assert collect("iter 20: val loss 1.9", "Final evaluation | val loss: 1.7") == {"val_loss": [(20, 1.9), (20, 1.7)]}


def test_a_bare_line_after_an_evaluation_is_its_summary_unless_training_prints_it():
    epoch = ["Epoch: [0] [10/2502] loss: 6.9 (6.95)", "Test: [0/66] loss: 5.0", "* Acc@1 1.1 loss 5.5"]
    found = values(*epoch, *epoch)
    assert (found["loss"], found["test_loss"]) == ([6.9, 6.9], [5, 5.5, 5, 5.5])
    assert values("loss=3", "[eval] loss=8", "loss=2") == {"loss": [3, 2], "eval_loss": [8]}


def test_data_sets_are_series_of_their_own():
    found = values("step 10 eval on wikitext: loss 3.0", "step 10 eval on c4: loss 4.0")
    assert found == {"eval_wikitext_loss": [3], "eval_c4_loss": [4]}


def test_a_rank_that_is_no_process_splits_nothing():
    assert values(*(f"step={rank} loss=1 rank={rank}" for rank in (8, 16, 32, 153.2)))["loss"] == [1] * 4


def test_a_table_goes_on_after_other_text_but_a_matrix_is_not_its_row():
    rows = ["epoch  loss  acc", "1  0.5  0.9", "saving", "2  0.4  0.95", "confusion matrix", "50  3  2", "1  40  0"]
    assert values(*rows)["loss"] == [0.5, 0.4]


def test_other_labels_name_a_series_only_if_they_tell_two_apart():
    assert values("[gen] loss=1", "[disc] loss=9", "[gen] loss=2") == {"gen_loss": [1, 2], "disc_loss": [9]}
    assert values("[main] trainer loss=1", "[main] trainer loss=2") == {"loss": [1, 2]}
    assert values("[titan] step: 1 loss: 8", "[titan] validate step: 1 loss: 9") == {"loss": [8], "validate_loss": [9]}


@pytest.mark.parametrize("form", ["[rank{}]: {}", "rank={} {}", "[Rank {}] {}", "[default{}]:{}", "{1} rank={0}", None])
def test_of_the_ranks_the_lowest_counts(form):
    printed = [(rank, f"step={step} loss={10 * rank + step}") for step in (1, 2) for rank in (1, 0, 2)]
    lines = [form.format(*one) for one in printed] if form else printed
    assert collect(*lines) == {"loss": [(1, 1), (2, 2)]}


def test_a_number_that_only_another_rank_prints_is_kept():
    assert values((0, "step=1 mem=3"), (7, "step=1 loss=2 mem=4")) == {"loss": [2], "mem": [3]}


def test_ranks_that_share_a_stream_without_saying_so_give_each_step_once():
    assert collect(*(f"step={step} loss={step}" for step in (1, 1, 2, 3, 2, 4, 3, 4))) == {
        "loss": [(1, 1), (2, 2), (3, 3), (4, 4)]
    }


def test_steps_that_start_again_each_epoch_lose_nothing():
    assert values("step=1 loss=9", "step=2 loss=8", "step=1 loss=7", "step=2 loss=6") == {"loss": [9, 8, 7, 6]}


def test_losses_and_speeds_come_first_and_settings_not_at_all():
    header = ["parameters=100", "max_iters = 9", "Overriding: max_iters = 5", "lr=7"]
    found = values(*header, "step=1 lr=1 tokens_per_s=5 loss=3", "step=1 val_loss=4")
    assert list(found.items()) == [("loss", [3]), ("val_loss", [4]), ("tokens_per_s", [5]), ("lr", [1])]


@pytest.mark.parametrize("before", [[], ["lr=0.1", "step=1 loss=2"], ["lr=0.1", "loss=2", "loss=1"]])
def test_a_number_printed_once_at_the_end_is_kept(before):
    found = values(*before, "final val_loss=0.4", "answer=42")
    assert (found["val_loss"], found["answer"], "lr" in found) == ([0.4], [42], False)


LOG = "2025-01-02 03:04:05,678 digits INFO: "


@pytest.mark.parametrize(
    ("heading", "indent", "name"),
    [
        (f"{LOG}Epoch[3] done\n - Test metrics:", " \t", "test"),
        ("***** eval metrics *****", "  ", "eval"),
        ("Validation results:", "    ", "validation"),
        ("Epoch 3 validation:", "  ", "validation"),
        ("Results on the test set:", "  ", "test"),
        ("== Test ==", "\t", "test"),
        (f"{LOG}Test results:", f"{LOG}\t", "test"),
        ("[rank0]: Test:", "[rank0]:   ", "test"),
    ],
)
def test_a_heading_labels_the_indented_lines_under_it(heading, indent, name):
    lines = [" - Train metrics:", "\tLoss: 3", heading, f"{indent}Acc: 0.5", f"{indent}Loss: 8", "saved", "  f1: 1"]
    assert values(*lines) == {"train_loss": [3], f"{name}_loss": [8], f"{name}_acc": [0.5], "f1": [1]}


@pytest.mark.parametrize(
    "text", ["mode=test", "split: test", "reading data/test", "** Running Evaluation **", "Latest:"]
)
def test_other_mentions_of_a_phase_are_no_headings(text):
    assert values(text, "  loss: 1") == {"loss": [1]}


def test_a_heading_leaves_alone_what_is_not_its_own():
    assert values("Test:", "  test_loss: 1", "  train loss: 2") == {"test_loss": [1], "train_loss": [2]}
    assert values("Test:", " 40%|██| 4/10 [00:01<00:02, 3it/s, loss=5]") == {"loss": [5]}
    assert values("Training:", "  step 1 loss 3", "saved", "  step 2 loss 2") == {"loss": [3, 2]}
    padded = [f"INFO - app -   {text}" for text in ("** Eval results **", "  acc = 1", "step=1 loss=2")]
    assert values(*padded) == {"loss": [2], "eval_acc": [1]}


@pytest.mark.parametrize("prefix", ["", LOG])
@pytest.mark.parametrize("times", [1, 2])
def test_an_indented_list_of_settings_is_left_out_though_no_step_is_printed(prefix, times):
    listed = ["Options:", "\tbatch_size: 32", "\tnet: small", "\tmomentum: 0.9", "\tlr: 0.1"]
    settings = [prefix + line for line in listed] * times
    assert values(*settings) == {}
    assert values(*settings, "answer=42") == {"answer": [42]}
    assert values(*settings, "loss=2", "lr=5", "  took: 7") == {"loss": [2], "lr": [5], "took": [7]}


def test_indented_numbers_that_are_no_settings_are_kept():
    block = ["  latency: 3", "  memory: 4", "  speed: 5"]
    assert values("  answer=42") == {"answer": [42]} and values("score=3") == {"score": [3]}
    for lines in (["Results:", *block], ["loss=1", *block], block * 4):
        assert {"latency", "memory", "speed"} <= set(values(*lines))


def test_nan_stays_nan():
    found = values("loss=1", "loss: NaN", "loss nan", "{'loss': 'nan'}", "loss=tensor(nan)", "loss=-inf")["loss"]
    assert list(map(str, found)) == ["1.0", *["nan"] * 4, "-inf"]


def test_a_bar_that_is_drawn_again_adds_no_point():
    bar = "\r{}0%|█| {}/10 [00:01<00:02, 3it/s, loss={}]".format
    assert collect(bar(1, 1, 5) + bar(2, 2, 5) + bar(2, 2, 4) + bar(2, 2, 4)) == {"loss": [(1, 5), (2, 4)]}


def test_what_a_new_attempt_repeats_replaces_the_old_points():
    lines = ["lr=5", "step=1 loss=9 lr=1", "step=2 loss=8", "step=3 loss=7", RESTART, "lr=5", "step=2 loss=6"]
    assert collect(*lines) == {"loss": [(1, 9), (2, 6)], "lr": [(1, 1)]}
    epochs = [f"{{'loss': {loss}, 'epoch': {epoch}}}" for loss, epoch in ((9, 0.1), (8, 0.2), (7, 0.3), (6, 0.2))]
    assert values(*epochs[:3], RESTART, epochs[3])["loss"] == [9, 6]


def test_a_pattern_reads_anything_else_and_overrules_the_reader():
    patterns = [r"bleu=BLEU4 -> (\S+)", r"=#(?P<step>\d+) L(?P<loss>\S+) T(?P<time>\S+)"]
    found = collect("step=5 BLEU4 -> 27.3", "loss=99", "#7 L0.5 T20ms", "#8 Loops T1s", patterns=patterns)
    assert found == {"loss": [(7, 0.5)], "bleu": [(5, 27.3)], "time": [(7, 0.02), (8, 1)]}


def test_names_and_points_are_bounded_but_the_last_value_and_a_divergence_are_never_lost(monkeypatch):
    monkeypatch.setattr(tracks, "MOST_POINTS", 100)
    lines = [f"step={step} loss={'nan' if step == 777 else step} key{step}=1" for step in range(1000)]
    found = collect(*lines, "val_loss=3")
    assert (len(found), found["val_loss"], found["loss"][-1]) == (201, [(None, 3)], (999, 999))
    assert 50 <= len(found["loss"]) <= 100 and [step for step, value in found["loss"] if math.isnan(value)] == [777]


def test_no_line_is_an_error():
    chance = random.Random(0)
    pieces = [word for line, _, _ in TRAINERS.values() for word in line.split(" ")] + list("()[]{}|=:'\0\r/,") * 9
    lines = [chance.choice(["", " "]).join(chance.choices(pieces, k=chance.randrange(12))) for _ in range(2000)]
    assert collect(*lines[:1000], RESTART, *lines[1000:])
