"""What the errors of torch, CUDA and NCCL mean: whose fault each is, and what to do next."""

from __future__ import annotations

import re

from spin_agent.jobs.output.tracebacks import Raised

# These are worded by gloo, NCCL or the store alone.
_WAITED = (
    r"Timed out waiting \d+ms|collective operation timeout|[Ww]ait timeout after \d+ms|Socket Timeout"
    r"|Timeout waiting for key|Timed out after \d+ seconds waiting for|client socket has timed out"
    r"|Timed out initializing process group|watchdog got stuck|failed to pass monitoredBarrier|RendezvousTimeoutError"
    r"|due to (ProcessGroupNCCL watchdog hang|collective timeout)|Operation timed out!"
    r"|Application timeout caused pair closure|timed out in monitoredBarrier"
)
_LOST = (
    r"Connection closed by (remote )?peer|[Ff]ailed to (recv|send), (got|sent) 0 bytes|ncclRemoteError"
    r"|remote process exited|NCCL communicator was aborted|op\.preamble\.length|connectFullMesh failed"
)
# Any library that uses a socket may say these.
_SOCKET_ERROR = (
    r"Connection reset by peer|Broken pipe|Connection refused|[Ff]ailed to (recv|send)|Timed out waiting|Socket closed"
)
_FROM_TORCH = r"[Gg]loo|NCCL|nccl|c10d|TCPStore|Dist(Network|Store|Backend)Error"
_OF_THE_STORE = r"(Dist(Network|Store)|Rendezvous(Connection|Closed|Timeout|State))Error$"
_CANNOT_LISTEN = "server socket has failed|EADDRINUSE"
_OUT_OF_GPU_MEMORY = (
    r"(CUDA|HIP) out of memory|torch\.(cuda\.)?OutOfMemoryError|(CUDA|HIP) error: out of memory"
    r"|CU(BLAS|DNN)_STATUS_ALLOC_FAILED|Cuda failure (\d+ )?'out of memory'|Failed to CUDA (calloc|malloc)"
)

_DOCTOR = "`spinctl doctor` tests the connections between the nodes."
_NEXT_STEPS = (
    (
        _OUT_OF_GPU_MEMORY,
        "Use a smaller batch, activation checkpointing or FSDP. `spinctl top` shows what else is on the GPU.",
    ),
    (
        r"uncorrectable (ECC|NVLink) error|ECC_UNCORRECTABLE|fallen off the bus|or a hardware error",
        "This is a hardware fault. Check the node with `spinctl doctor`, and leave it out until its GPU is reset.",
    ),
    (
        "device-side assert",
        "An index is usually out of range, such as a token or a label. To find the line, run again with "
        "`-e CUDA_LAUNCH_BLOCKING=1`.",
    ),
    (
        r"illegal memory access|unspecified launch failure|misaligned address|CUDA error: (unknown|an illegal)",
        "To find the kernel, run again with `-e CUDA_LAUNCH_BLOCKING=1`. If it is always this node, suspect its GPU.",
    ),
    ("invalid device ordinal", "Start no more workers than the node has GPUs, and choose the GPU by LOCAL_RANK."),
    ("Duplicate GPU detected", "Give each rank its own GPU: call torch.cuda.set_device with LOCAL_RANK first."),
    (
        r"no kernel image is available|driver on your system is too old|driver version is insufficient",
        "This build of torch does not suit the GPU or its driver. `spinctl doctor` shows their versions.",
    ),
    (
        r"out of shared memory|creating shared memory segment|insufficient shared memory|unable to allocate shared",
        "/dev/shm is probably full. Enlarge it (in Docker, --shm-size), or use fewer DataLoader workers.",
    ),
    (
        r"is killed by signal: Killed|OOM killer|DefaultCPUAllocator: can't allocate|std::bad_alloc",
        "The node probably ran out of memory. Use fewer DataLoader workers, or load less in each rank.",
    ),
    (
        r"DataLoader worker .{0,200}(exited unexpectedly|is killed by)",
        "Run with num_workers=0 to see the loader's own error.",
    ),
    (
        "items of ancdata|Too many open files",
        "Raise `ulimit -n` in `activate:`, or use fewer DataLoader workers.",
    ),
    ("No space left on device|Disk quota exceeded", "Free some space on the node. `spinctl clean` removes old jobs."),
    (
        "EADDRINUSE|server socket .{0,200}Address already in use",
        "Another program has that port. Leave out --master_port and MASTER_PORT, and Spin picks a free one.",
    ),
    ("ModuleNotFoundError", "Install the package in `setup:`, or choose the environment in `activate:`."),
    (
        "Expected to have finished reduction",
        "Some parameters got no gradient. Freeze them, or give DDP find_unused_parameters=True.",
    ),
    (r"op\.preamble\.length", "Check that all ranks call the same collectives, with tensors of the same size."),
    (r"NET/IB", f"If no rank had died, check the InfiniBand or RoCE link to that peer. {_DOCTOR}"),
    (
        r"socketStartConnect|socketPollConnect|connectFullMesh|client socket has|waiting for clients",
        f"Check that every node started, and that no firewall is between them. {_DOCTOR}",
    ),
    (
        _WAITED,
        "A rank did not arrive in time; `spinctl ranks` finds it while the job runs. If it was only busy, give "
        "init_process_group a longer timeout.",
    ),
    (r"nccl(System|Internal|UnhandledCuda)Error", "Run again with `-e NCCL_DEBUG=WARN` to see NCCL's own account."),
    (
        "terminate called without an active exception",
        "If the script had finished, a thread of gloo or another library outlived Python's exit, and the results "
        "are good. Call destroy_process_group at the end; if that is not enough, flush and call os._exit(0).",
    ),
    ("killed by SIGILL", "A library was built for a newer processor than this node's. Reinstall it there."),
    ("killed by SIGBUS", "A mapped file was cut short, or /dev/shm is full."),
)


def blames_a_peer(text: str) -> bool:
    """Whether a message says that this rank lost another, or gave up waiting for it."""
    if re.search(_CANNOT_LISTEN, text) or is_out_of_gpu_memory(text):
        return False
    return bool(
        re.search(f"{_WAITED}|{_LOST}", text) or (re.search(_SOCKET_ERROR, text) and re.search(_FROM_TORCH, text))
    )


def is_collateral(raised: Raised, text: str) -> bool:
    """Whether torch.distributed raised this because of another rank. It never raises an OSError for that."""
    if re.search(_OF_THE_STORE, raised.name):
        return not re.search(_CANNOT_LISTEN, text)
    if not re.search(r"(^Runtime|Dist|DistBackend)Error$", raised.name):
        return False
    # Before torch 2.2 the store raised a RuntimeError with only the system's words.
    is_the_stores = "torch/distributed/" in raised.innermost and re.search(_SOCKET_ERROR, text)
    return blames_a_peer(text) or bool(is_the_stores or re.match(f"RuntimeError: ({_SOCKET_ERROR})", text))


def is_timeout(text: str) -> bool:
    return bool(re.search(_WAITED, text))


def is_out_of_gpu_memory(text: str) -> bool:
    return bool(re.search(_OUT_OF_GPU_MEMORY, text))


def next_step(text: str) -> str | None:
    return next((step for pattern, step in _NEXT_STEPS if re.search(pattern, text)), None)
