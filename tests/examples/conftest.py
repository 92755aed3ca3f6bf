import itertools
import json
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import shutil
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from huggingface_hub.constants import HF_HUB_CACHE

from tests import first_gpu
from tests.examples.nodes import EXAMPLES, FORKS, Job
from tests.examples.workloads import SHAPE, Workload

sys.path.insert(0, str(EXAMPLES))  # as `python train.py` has it


@pytest.fixture(scope="session")
def fork_server():
    of_torch = ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint"]
    FORKS.set_forkserver_preload([*of_torch, "requests", "huggingface_hub.file_download", "psutil", "pytest"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")  # read once, at import
        patch.setenv("HF_HUB_CACHE", HF_HUB_CACHE)
        multiprocessing.forkserver.ensure_running()
    yield
    multiprocessing.forkserver._forkserver._stop()
    multiprocessing.resource_tracker._resource_tracker._stop()


@pytest.fixture
def offline():
    """Variables that send every web request, except to loopback, to a port of ours that refuses it."""
    with socket.socket() as refuser:
        refuser.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{refuser.getsockname()[1]}"
        yield {
            "http_proxy": proxy,
            "https_proxy": proxy,
            "no_proxy": "127.0.0.1",
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_CACHE": HF_HUB_CACHE,
            "AWS_EC2_METADATA_DISABLED": "true",
            "WANDB_API_KEY": "",
        }


@pytest.fixture
def device():
    """`on_every_device` overrides this."""
    return "cpu"


@pytest.fixture
def start(fork_server, offline, tmp_path, device):
    """start("train.py --steps 3", "a", "b") runs that on two nodes, whose folders are tmp_path/a and tmp_path/b."""
    jobs = []
    defaults = offline | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    if device == "cuda":
        defaults |= first_gpu.ENV

    def start(command, *nodes, env=None, **layout):
        jobs.append(Job([tmp_path / node for node in nodes], command, env=defaults | (env or {}), **layout))
        return jobs[-1]

    yield start
    for job in jobs:
        job.close()


@pytest.fixture(scope="session")
def text():
    return "\n".join(topics.values())[:20_000]


@pytest.fixture
def give(tmp_path):
    """give("a", "corpus.txt", content) puts a file on a node."""

    def give(node, name, content):
        path = tmp_path / node / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return give


@pytest.fixture(scope="session")
def shakespeare():
    if not (path := os.environ.get("TINY_SHAKESPEARE")):
        pytest.skip("set TINY_SHAKESPEARE to the path of Tiny Shakespeare")
    return Path(path).resolve()


def fetch_gpt2(*names):
    from core import hub
    from core.errors import UserError

    try:
        return [hub.fetch(hub.GPT2, name) for name in names]
    except UserError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(error.cause)


@pytest.fixture(scope="session")
def real_gpt2():
    """Puts the published model in the Hugging Face cache, where the offline nodes find it."""
    fetch_gpt2("vocab.json", "merges.txt", "config.json", "model.safetensors")


@pytest.fixture(scope="session")
def small_gpt2(tmp_path_factory):
    """A folder laid out like the published model: its real tokenizer, and one narrow block of random weights."""
    folder = tmp_path_factory.mktemp("small_gpt2")
    for path in fetch_gpt2("vocab.json", "merges.txt"):
        shutil.copy(path, folder)
    return with_weights(folder)


@pytest.fixture(scope="session")
def made_up_gpt2(tmp_path_factory):
    """Like `small_gpt2`, with no download: its tokenizer has as many tokens, but they are just pairs of bytes."""
    folder = tmp_path_factory.mktemp("made_up_gpt2")
    printable = [chr(byte) for byte in range(256) if chr(byte).isprintable() and chr(byte) != " "]
    singles = printable + [chr(256 + index) for index in range(256 - len(printable))]  # how GPT-2's files spell bytes
    pairs = list(itertools.product(singles, repeat=2))[:50_000]
    tokens = [*singles, *map("".join, pairs), "<|endoftext|>"]
    (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *map(" ".join, pairs), ""]), "utf-8")
    return with_weights(folder)


def with_weights(folder, width=8):
    import torch
    from safetensors.torch import save_file

    config = {"vocab_size": 50257, "n_positions": 16, "n_embd": width, "n_head": 2, "n_layer": 1}
    (folder / "config.json").write_text(json.dumps(config))

    shapes = {"wte.weight": (50257, width), "wpe.weight": (16, width)}
    for norm in ("h.0.ln_1", "h.0.ln_2", "ln_f"):
        shapes |= {f"{norm}.weight": (width,), f"{norm}.bias": (width,)}
    layers = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for layer, (inputs, outputs) in layers.items():
        shapes |= {f"h.0.{layer}.weight": (inputs * width, outputs * width), f"h.0.{layer}.bias": (outputs * width,)}
    generator = torch.Generator().manual_seed(0)
    weights = {name: 0.3 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.fixture(params=["train", "train_bpe", "train_gpt2", "softmax1"])
def workload(request, start, give, text):
    """Nodes "one" and "b" have the data; any other starts empty."""
    for node in ("one", "b"):
        give(node, "corpus.txt", text)
    if request.param == "train":
        command = f"train.py {SHAPE} --data corpus.txt --log_every 1 --learning_rate 4 --warmup_steps 2000"
        return Workload(command, "--steps", "ckpt/shakespeare_transformer.pt")
    if request.param == "train_bpe":
        command = f"train_bpe.py {SHAPE} --eval_every 1 --eval_batches 2 --learning_rate 4 --warmup_iters 2000"
        return Workload(f"{command} --vocab_size 400", "--iters", "model.pt")
    folder = request.getfixturevalue("made_up_gpt2")
    if request.param == "train_gpt2":
        command = f"train_gpt2.py --model {folder} --data corpus.txt --sequence_length 8 --learning_rate 0.01"
        return Workload(command, "--num_iterations", "ckpt/gpt2.pt", batch_is_global=True, dropout="")
    start(f"softmax1.py init --data corpus.txt --tokenizer {folder}", "one", "b").succeeds()
    command = f"softmax1.py train --softmax1 {SHAPE} --log_every 1 --eval_every 1000 --eval_batches 1"
    command += " --learning_rate 4 --warmup_steps 2000"
    return Workload(command, "--steps", "out/softmax1/softmax1.pt", batch_is_global=True)


@pytest.fixture
def web(text):
    """A server on loopback. /whole.txt is `text`, /cut.txt hangs up halfway through it, and the rest is 404."""
    body = text.encode()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.path)
            if self.path not in ("/whole.txt", "/cut.txt"):
                self.send_error(404)
                return
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body if self.path == "/whole.txt" else body[: len(body) // 2])

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()
