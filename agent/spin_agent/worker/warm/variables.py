"""Which environment variables a parent may know, and which of them its imports may depend on."""

from __future__ import annotations

import os

from . import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Collection

# The loader, the C library or the interpreter reads these when a process starts.
AT_START = ("LD_", "GLIBC_", "MALLOC_", "LANG", "LC_", "TZ", "PYTHON", "OPENSSL_", "SETUPTOOLS_", "COVERAGE_")
# What Python code reads can be traced. Native libraries read these unseen when they are loaded.
UNTRACED = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO_", "BLIS_", "NPY_", "NUMPY_", "ONEDNN_", "DNNL_"),
    *("ATEN_", "TORCH_", "PYTORCH_", "C10_", "CAFFE2_", "GLOG_", "KINETO_", "THP_", "TF_", "XLA_", "ARROW_"),
    *("CUBLAS", "CUDNN_", "NVIDIA_", "HSA_", "MIOPEN_", "PROTOCOL_BUFFERS_"),
)
_READ_LATER = ("TORCH_NCCL_", "TORCH_FR_")  # when a process group is made
_OF_ONE_PROCESS = (
    *("SPIN_", "PET_", "TORCHELASTIC_", "SSH_", "OMPI_", "PMI_", "PMIX_"),
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "MASTER_PORT"),
)


def is_untraced(name: str) -> bool:
    return name.startswith(UNTRACED) and not name.startswith(_READ_LATER)


def is_private(name: str, secrets: Collection[str]) -> bool:
    """Whether a variable belongs to one job or process, so that no parent may have it."""
    return name in secrets or name.startswith(_OF_ONE_PROCESS)


def secret_names() -> list[str]:
    """This job's secrets, and the variables into which one has been copied."""
    names = os.environ.get(wire.SECRETS, "").split()
    values = [value for value in map(os.environ.get, names) if value and len(value) >= 4]
    return names + [name for name, text in os.environ.items() if any(value in text for value in values)]


def shareable() -> dict[str, str]:
    secrets = secret_names()
    return {name: value for name, value in os.environ.items() if not is_private(name, secrets)}
