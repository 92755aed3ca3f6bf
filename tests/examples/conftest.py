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

sys.path.insert(0, str(EXAMPLES))  # as `python train.py` has it


@pytest.fixture(scope="session")
def fork_server():
    FORKS.set_forkserver_preload(["torch._dynamo", "requests", "huggingface_hub.file_download", "psutil", "pytest"])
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

    def start(command, *nodes, env=None, torchrun=0):
        jobs.append(Job([tmp_path / node for node in nodes], command, env=defaults | (env or {}), torchrun=torchrun))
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
    import torch
    from safetensors.torch import save_file

    folder, width = tmp_path_factory.mktemp("small_gpt2"), 8
    for path in fetch_gpt2("vocab.json", "merges.txt"):
        shutil.copy(path, folder)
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
