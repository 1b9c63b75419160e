"""Loads the compiled kernels: the CPU's at import, CUDA's with the first CUDA tensor."""

import ctypes
import warnings
from functools import cache
from pathlib import Path

import torch

_REBUILD_COMMAND = "pip install --force-reinstall --no-deps --no-cache-dir <the source directory>"
# CUDA errors with a known fix. For others, such as a busy or failed GPU, none is suggested.
_ARCHITECTURE_ERRORS = ("cudaErrorNoKernelImageForDevice", "cudaErrorInvalidDeviceFunction")
_DRIVER_ERRORS = (
    "cudaErrorInsufficientDriver",
    "cudaErrorCallRequiresNewerDriver",
    "cudaErrorUnsupportedPtxVersion",
    "cudaErrorInvalidKernelImage",
)


def _get_library_path(name: str) -> Path:
    return Path(__file__).with_name(f"_kernels_{name}.so")


# torch reads the processor's features, and ATEN_CPU_CAPABILITY lowers them.
INSTRUCTION_SET = {"AVX2": "avx2", "AVX512": "avx512"}.get(
    torch.backends.cpu.get_cpu_capability(), "default"
)

if not _get_library_path(INSTRUCTION_SET).exists():
    raise ImportError(
        f"{Path(__file__).parent} has no compiled kernels for the CPU instruction set in use, "
        f"{INSTRUCTION_SET}. If it is a source directory, run `pip install -e .` there to build "
        "all instruction sets (./run builds only those that it uses), or start Python in another "
        "directory to use an installed copy."
    )
torch.ops.load_library(str(_get_library_path(INSTRUCTION_SET)))


@cache
def _load_cuda_library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(_get_library_path("cuda")))
    library.paddle_ops_cuda_problem.restype = ctypes.c_char_p
    library.paddle_ops_cuda_build.restype = ctypes.c_char_p
    return library


def _read_cuda_build_note() -> list[str]:
    """The cause and a suggested fix, which the build writes if it omits the CUDA library."""
    note = _get_library_path("cuda").with_suffix(".txt")
    if not note.exists():
        return [f"{_get_library_path('cuda')} is missing", "install every file of the build"]
    return note.read_text("utf-8").rsplit("\n", 1)


def describe_cuda_build() -> str:
    """The CUDA kernels' toolkit and architectures, or why there are none."""
    if torch.version.hip:
        return "none in use: they are for NVIDIA's GPUs, and this torch is for ROCm"
    if not _get_library_path("cuda").exists():
        return f"none: {_read_cuda_build_note()[0]}"
    description = _load_cuda_library().paddle_ops_cuda_build().decode()
    return (
        description if torch.version.cuda else f"{description}, but unused: this torch has no CUDA"
    )


def get_cuda_error(device: int) -> str | None:
    """Why the kernels cannot run on this GPU, with a suggested fix if there is one."""
    if torch.version.hip:
        return f"CUDA kernels: {describe_cuda_build()}."
    major, minor = torch.cuda.get_device_capability(device)
    if major < 7:
        return f"The CUDA kernels need compute capability 7.0 or more, not {major}.{minor}."
    rebuild = f"run: TORCH_CUDA_ARCH_LIST={major}.{minor} {_REBUILD_COMMAND}"
    if (major, minor) < (7, 5):
        rebuild = f"with a toolkit older than CUDA 13, which dropped this GPU, {rebuild}"
    if not _get_library_path("cuda").exists():
        cause, suggested_fix = _read_cuda_build_note()
        return f"There are no CUDA kernels: {cause}. To get them, {suggested_fix}; then {rebuild}"
    with torch.cuda.device(device):
        error = _load_cuda_library().paddle_ops_cuda_problem()
    if error is None:
        return None
    name, _, text = error.decode().partition(" ")
    message = f"CUDA error: {text} (the kernels are {describe_cuda_build()})."
    # torch runs here, so its own version of CUDA supports both the driver and the GPU.
    toolkit = f"set CUDA_HOME to a toolkit of CUDA {torch.version.cuda}, as torch has"
    if name in _DRIVER_ERRORS:
        return f"{message} Update the driver; or {toolkit}, and {rebuild}"
    if name in _ARCHITECTURE_ERRORS:
        return f"{message} If your nvcc does not support this GPU, {toolkit}; then {rebuild}"
    return message


@cache
def _warn_once(message: str) -> None:
    warnings.warn(
        f"torch_paddle_ops uses slower PyTorch operations on this GPU. {message}", stacklevel=2
    )


@cache
def is_cuda_ready(device: int) -> bool:
    message = get_cuda_error(device)
    if message:
        _warn_once(message)
    return message is None
