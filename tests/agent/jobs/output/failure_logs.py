"""Logs written for these tests, in the shapes of the public reports that are cited. In each, rank 5 is the one to name.

The node has ranks 4 to 7. The wording of an error is that of torch, CUDA, NCCL or gloo; the rest is made up.
"""

from typing import NamedTuple

PROJECT = "/srv/project"
TORCH = "/opt/venv/lib/python3.11/site-packages/torch"
CUDA_NOTES = """
CUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below might be incorrect.
For debugging consider passing CUDA_LAUNCH_BLOCKING=1
Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.
"""
NATIVE_FRAMES = "\nException raised from check at /pytorch/c10/Check.cpp:43 (most recent call first):\n" + "".join(
    f"frame #{number}: <unknown function> + 0x{number}c0 (0x7f10 in {TORCH}/lib/libc10.so)\n" for number in range(18)
)
GROUP = "[PG ID 0 PG GUID 0(default_pg) Rank 5] "
WATCHDOG = "Process group watchdog thread terminated with exception: "
TIMEOUT = (
    "[Rank 5] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1042, OpType=ALLREDUCE, NumelIn=4096, "
    "NumelOut=4096, Timeout(ms)=600000) ran for 600031 milliseconds before timing out."
)
NO_ID = (
    "[5] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via c10d key-value store by key '0', "
    "but store->get('0') got error: "
)
STUCK = "ProcessGroupNCCL's watchdog got stuck for 600 seconds without making progress in monitoring collectives."
ASSERTION = "".join(
    f"../aten/src/ATen/native/cuda/Indexing.cu:1290: indexSelectLargeIndex: block: [7,0,0], thread: [{number},0,0] "
    "Assertion `srcIndex < srcSelectDimSize` failed.\n"
    for number in range(64)
)
BOX = f"""╭──────────────── Traceback (most recent call last) ────────────────╮
│ {PROJECT}/train.py:31 in main                                  │
│                                                                   │
│ ❱  31 │   step(batch)                                             │
│                                                                   │
│ {TORCH}/nn/modules/module.py:989 │
│ in to                                                             │
╰───────────────────────────────────────────────────────────────────╯
"""
KILLED_LOADER = "RuntimeError: DataLoader worker (pid 4711) is killed by signal: "


class Case(NamedTuple):
    output: str  # the worker's own
    code: int
    says: str  # in the message
    advice: str  # in the next step
    whose: str = "own"  # or "lost" or "waited", for a victim
    place: tuple[str, int] | None = None


def frames(library):
    return f"""Traceback (most recent call last):
  File "{PROJECT}/train.py", line 40, in <module>
    main()
  File "{PROJECT}/train.py", line 31, in main
    step(batch)
  File "{TORCH}/{library}", line 207, in inner
    return work()
"""


def marked(text):
    """As torch's excepthook prints it, since 2.2."""
    return "".join(f"[rank5]: {line}\n" if line else "\n" for line in text.splitlines())


def raised(exception, *expected, library="distributed/distributed_c10d.py", before="", mark=marked, place=None):
    return Case(before + mark(f"{frames(library)}{exception}\n"), 1, *expected)._replace(
        place=place or ("train.py", 31)
    )


def aborted(what, *expected, kind="c10::DistBackendError", before=""):
    last_words = f"terminate called after throwing an instance of '{kind}'\n  what():  {what}{NATIVE_FRAMES}\n"
    return Case(before + last_words, -6, *expected)


def logged(text, level="E"):
    return f"[rank5]:[{level}412 08:15:02.118273645 ProcessGroupNCCL.cpp:1895] {text}\n"


def nccl(summary, code, last_error):
    return (
        f"torch.distributed.DistBackendError: NCCL error in: ../torch/csrc/distributed/c10d/NCCLUtils.hpp:275, "
        f"{summary} (run with NCCL_DEBUG=INFO for details), NCCL version 2.21.5\n{code}\nLast error:\n{last_error}"
    )


SYSTEM_ERROR = "ncclSystemError: System call (e.g. socket, malloc) or external library call failed or device error."
ILLEGAL = f"{GROUP}{WATCHDOG}CUDA error: an illegal memory access was encountered{CUDA_NOTES}"

CASES = {
    # https://github.com/InternLM/lmdeploy/issues/3258
    "illegal-access-abort": aborted(
        ILLEGAL, "SIGABRT: CUDA error: an illegal memory access", "BLOCKING", before=logged(ILLEGAL + NATIVE_FRAMES)
    ),
    # The same report: another rank's output has cut the line in two.
    "illegal-access-abort-cut": aborted(f"\n{ILLEGAL}", "SIGABRT: CUDA error: an illegal memory access", "BLOCKING"),
    # https://github.com/deepspeedai/DeepSpeed/issues/4648
    "unknown-error-abort": aborted(
        f"[Rank 5] NCCL watchdog thread terminated with exception: CUDA error: unknown error{CUDA_NOTES}",
        "SIGABRT: CUDA error: unknown error",
        "suspect its GPU",
        kind="std::runtime_error",
    ),
    # https://github.com/zai-org/ChatGLM3/issues/681
    "ecc": raised(f"RuntimeError: CUDA error: uncorrectable ECC error encountered{CUDA_NOTES}", "ECC", "hardware"),
    # https://github.com/huggingface/accelerate/issues/1192
    "ecc-in-a-box": Case(
        f"{BOX}RuntimeError: CUDA error: uncorrectable ECC error encountered{CUDA_NOTES}",
        1,
        "uncorrectable ECC error",
        "hardware",
        place=("train.py", 31),
    ),
    # https://github.com/NVIDIA/semantic-segmentation/issues/33
    "ecc-then-abort": Case(
        f"{frames('cuda/memory.py')}RuntimeError: cuda runtime error (39) : uncorrectable ECC error encountered\n"
        "terminate called without an active exception\n",
        -6,
        "uncorrectable ECC error",
        "hardware",
        place=("train.py", 31),
    ),
    # https://github.com/pytorch/pytorch/issues/190489
    "abort-at-exit": Case("terminate called without an active exception\n", -6, "terminate called", "os._exit"),
    # https://github.com/MIC-DKFZ/nnUNet/issues/1519
    "nvlink": raised(
        "RuntimeError: CUDA error: uncorrectable NVLink error detected during the execution", "NVLink", "hardware"
    ),
    # https://github.com/huggingface/trl/issues/1995
    "device-assert": raised(
        f"RuntimeError: CUDA error: device-side assert triggered{CUDA_NOTES}",
        "Indexing.cu:1290: Assertion `srcIndex < srcSelectDimSize` failed",
        "out of range",
        before=f"  6%|#    | 12/200 [00:09<02:20]{ASSERTION}",
    ),
    # https://github.com/deepspeedai/Megatron-DeepSpeed/issues/207
    "device-assert-abort": aborted(
        f"{GROUP}{WATCHDOG}CUDA error: device-side assert triggered{CUDA_NOTES}",
        "srcIndex < srcSelectDimSize",
        "out of range",
        before=ASSERTION,
    ),
    # https://github.com/hpcaitech/Open-Sora/issues/40
    "no-such-gpu": raised(
        f"RuntimeError: CUDA error: invalid device ordinal{CUDA_NOTES}",
        "invalid device ordinal",
        "LOCAL_RANK",
        mark=str,
    ),
    # https://github.com/vllm-project/vllm/issues/11560
    "oom": raised(
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 1 has a total capacity of 79 GiB",
        "Tried to allocate 2.00 GiB",
        "smaller batch",
    ),
    # https://github.com/One-2-3-45/One-2-3-45/issues/25
    "oom-unmarked": raised(
        "torch.cuda.OutOfMemoryError: CUDA out of memory. Tried to allocate 3.00 GiB (GPU 1; 40 GiB total capacity)",
        "CUDA out of memory",
        "smaller batch",
        mark=lambda text: f"{text}saved the logs\n",
    ),
    # https://github.com/pytorch/pytorch/issues/18853
    "oom-then-its-handler-fails": raised(
        "RuntimeError: CUDA out of memory. Tried to allocate 1.00 GiB\n\n"
        f"During handling of the above exception, another exception occurred:\n\n{frames('nn/parallel/distributed.py')}"
        "RuntimeError: NCCL communicator was aborted on rank 5.",
        "CUDA out of memory",
        "smaller batch",
    ),
    # https://github.com/hkproj/pytorch-transformer-distributed/issues/1
    "no-route": raised(
        nccl("unhandled system error", SYSTEM_ERROR, "socketStartConnect: Connect to 10.0.0.7<4100> failed : No route"),
        "Connect to 10.0.0.7<4100> failed",
        "firewall",
        mark=str,
    ),
    # https://github.com/verl-project/verl/issues/161
    "duplicate-gpu": raised(
        nccl(
            "invalid usage",
            "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.",
            "Duplicate GPU detected : rank 5 and rank 4 both on CUDA device 3000",
        ),
        "rank 5 and rank 4 both on CUDA device",
        "set_device",
    ),
    # https://github.com/NVIDIA/nccl-tests/issues/166
    "nccl-shm": raised(
        nccl("unhandled system error", SYSTEM_ERROR, "Error while creating shared memory segment /dev/shm/nccl-aB3dEf"),
        "/dev/shm/nccl-aB3dEf",
        "--shm-size",
    ),
    # https://github.com/pytorch/pytorch/issues/149984
    "nccl-without-a-last-error": aborted(
        f"{GROUP}{WATCHDOG}NCCL error: unhandled system error, NCCL version 2.25.1\n{SYSTEM_ERROR}\nLast error:\n",
        "ncclSystemError",
        "NCCL_DEBUG",
    ),
    # https://github.com/NVIDIA/nccl/issues/1698
    "infiniband": aborted(
        "NCCL error: remote process exited or there was a network error, NCCL version 2.14.3\n"
        "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting prematurely.\n"
        "Last error:\nNET/IB : Got completion from peer 10.0.0.7<4100> with status=12 opcode=0 len=0 vendor err 129",
        "from peer 10.0.0.7<4100> with status=12",
        "InfiniBand",
        "lost",
        kind="std::runtime_error",
    ),
    # https://github.com/NVIDIA/Megatron-LM/issues/935
    "timeout-in-a-subgroup": aborted(
        f"[PG 3 Rank 1] {WATCHDOG}{TIMEOUT.replace('Rank 5', 'Rank 1')}",
        "SeqNum=1042, OpType=ALLREDUCE",
        "spinctl ranks",
        "waited",
        before=logged(f"[PG 3 Rank 1] {WATCHDOG}{TIMEOUT.replace('Rank 5', 'Rank 1')}"),
    ),
    # https://github.com/huggingface/open-r1/issues/620
    "timeout-garbled": aborted(
        GROUP + WATCHDOG + TIMEOUT,
        "SIGABRT: Watchdog caught collective operation timeout",
        "spinctl ranks",
        "waited",
        kind="c10::DistBackendErrorterminate called after throwing an instance of '",
    ),
    # https://github.com/Intellindust-AI-Lab/DEIM/issues/105
    "stuck-watchdog": Case(
        logged("[PG 0 Rank 5] Heartbeat monitor timed out!") + logged(f"[PG 0 Rank 5] [PG 0 Rank 5] {STUCK}", "F"),
        -6,
        "SIGABRT: ProcessGroupNCCL's watchdog got stuck",
        "spinctl ranks",
        "waited",
    ),
    # https://github.com/om-ai-lab/VLM-R1/issues/257
    "stuck-watchdog-after-a-dump": Case(
        logged(GROUP + STUCK)
        + logged(f"{GROUP * 2}Terminating the process, due to ProcessGroupNCCL watchdog hang.", "F"),
        -6,
        "SIGABRT: Terminating the process",
        "spinctl ranks",
        "waited",
    ),
    # https://github.com/NVIDIA-NeMo/Speech/issues/14399
    "store-wait": raised(
        f"torch.distributed.DistBackendError: {NO_ID}wait timeout after 600000ms, keys: /default_pg/0{NATIVE_FRAMES}",
        "wait timeout after 600000ms",
        "longer timeout",
        "waited",
    ),
    # https://github.com/zai-org/ChatGLM-6B/issues/1232
    "store-socket-timeout": raised(
        f"RuntimeError: {NO_ID}Socket Timeout", "Socket Timeout", "longer", "waited", mark=str
    ),
    # https://github.com/verl-project/verl/issues/1611
    "store-closed": raised(
        f"torch.distributed.DistBackendError: {NO_ID}failed to recv, got 0 bytes{NATIVE_FRAMES}", "0 bytes", "", "lost"
    ),
    # https://github.com/OpenRLHF/OpenRLHF/issues/1040
    "clients-missing": raised(
        "torch.distributed.DistStoreError: Timed out after 601 seconds waiting for clients. 7/8 clients joined.",
        "7/8 clients joined",
        "every node started",
        "waited",
    ),
    # https://github.com/vllm-project/vllm/issues/19670
    "store-unreachable": raised(
        "torch.distributed.DistNetworkError: The client socket has timed out after 600000ms while trying to connect to "
        f"(10.0.0.1, 29500).{NATIVE_FRAMES}",
        "(10.0.0.1, 29500).",
        "firewall",
        "waited",
        mark=str,
    ),
    # https://github.com/verl-project/verl/issues/5889
    "port-taken": raised(
        "torch.distributed.DistNetworkError: The server socket has failed to listen on any local network address. "
        "port: 29500, useIpv6: false, code: -98, name: EADDRINUSE, message: address already in use",
        "port: 29500",
        "--master_port",
        mark=str,
    ),
    # https://github.com/Intellindust-AI-Lab/DEIMv2/issues/65
    "gloo-timeout": raised(
        "RuntimeError: [../third_party/gloo/gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 1800000ms for "
        "recv operation to complete",
        "Timed out waiting 1800000ms",
        "spinctl ranks",
        "waited",
    ),
    # https://github.com/NVIDIA/Megatron-LM/issues/878
    "loader-bus-error": raised(
        f"{KILLED_LOADER}Bus error. It is possible that dataloader's workers are out of shared memory.",
        "Bus error",
        "--shm-size",
        library="utils/data/_utils/signal_handling.py",
    ),
    # The same report: a second traceback follows, as the process exits.
    "loader-bus-error-then-atexit": raised(
        f"{KILLED_LOADER}Bus error. It is possible that dataloader's workers are out of shared memory.\n"
        f"Exception ignored in atexit callback: <function _clean_up_worker>\n{frames('utils/data/dataloader.py')}"
        f"{KILLED_LOADER}Terminated.",
        "Bus error",
        "--shm-size",
        mark=str,
    ),
    # https://github.com/pytorch/pytorch/issues/8976
    "loader-killed": raised(
        f"{KILLED_LOADER}Killed.\n\nThe above exception was the direct cause of the following exception:\n\n"
        f"{frames('utils/data/dataloader.py')}RuntimeError: DataLoader worker (pid(s) 4711) exited unexpectedly",
        "exited unexpectedly",
        "ran out of memory",
        mark=str,
    ),
    # https://github.com/open-mmlab/mmcv/issues/2894
    "loader-raised": raised(
        "FileNotFoundError: Caught FileNotFoundError in DataLoader worker process 2.\n"
        f"Original {frames('utils/data/_utils/fetch.py')}"
        f'  File "{PROJECT}/data.py", line 88, in __getitem__\n    return open(path).read()\n'
        "FileNotFoundError: [Errno 2] No such file or directory: 'shard-17.bin'",
        "worker process 2. FileNotFoundError: [Errno 2] No such file or directory: 'shard-17.bin'",
        "",
        mark=str,
        place=("data.py", 88),
    ),
    # https://github.com/pytorch/pytorch/issues/973
    "loader-descriptors": raised("RuntimeError: received 0 items of ancdata", "ancdata", "ulimit -n"),
}


def under_torchrun(output, code, role=None):
    """What torchrun 2.13 adds when rank 5 fails first. With a role, it was given --tee 3."""
    if role:
        output = "".join(f"[{role}1]:{line}\n" for line in output.splitlines()) + f"[{role}0]:step 12\n"
    log = "0412 08:15:09.284000 4159 torch/distributed/elastic/multiprocessing/api.py:1002]"
    workers = [(4, -15), (6, -15), (7, -15), (5, code)]
    return (
        f"step 11\n{output}W{log} Sending process 4170 closing signal SIGTERM\n"
        f"E{log} failed (exitcode: {code}) local_rank: 1 (pid: 4168) of binary: /opt/venv/bin/python\n"
        f"{frames('distributed/launcher/api.py')}torch.distributed.elastic.multiprocessing.errors.ChildFailedError:\n"
    ) + "".join(
        f"  rank      : {rank} (local_rank: {rank - 4})\n  exitcode  : {own} (pid: 1)\n" for rank, own in workers
    )
