"""Loading the CUDA kernels, and the messages when they cannot run."""

import contextlib
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from torch_paddle_ops import _libraries
from torch_paddle_ops._libraries import describe_cuda_build, get_cuda_error

requires_cuda_library = pytest.mark.skipif(
    not _libraries._get_library_path("cuda").exists(), reason="needs the CUDA kernels"
)


@pytest.fixture
def mock_gpu(monkeypatch, tmp_path):
    """Mocks a GPU. Without `error`, the build left a note and no library."""

    def install_mock(capability, error=None, hip=None):
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.version, "cuda", None if hip else "12.8")
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(_libraries, "_get_library_path", lambda name: tmp_path / f"{name}.so")
        (tmp_path / ("cuda.so" if error else "cuda.txt")).write_text("no nvcc\nget an nvcc")
        library = SimpleNamespace(
            paddle_ops_cuda_problem=lambda: error, paddle_ops_cuda_build=lambda: b"CUDA 13.0"
        )
        monkeypatch.setattr(_libraries, "_load_cuda_library", lambda: library)

    return install_mock


NO_IMAGE = b"cudaErrorNoKernelImageForDevice no kernel image"


@pytest.mark.parametrize("error", [None, NO_IMAGE])
@pytest.mark.parametrize(
    ("capability", "hip", "cause"),
    [((6, 1), None, "7.0 or more, not 6.1"), ((9, 4), "7.1", "ROCm")],
)
def test_cuda_error_unsupported_gpu_suggests_no_fix(mock_gpu, capability, hip, cause, error):
    mock_gpu(capability, error, hip)
    assert cause in get_cuda_error(0)
    for suggestion in ["pip", "get an nvcc", "CUDA_HOME", "driver"]:
        assert suggestion not in get_cuda_error(0) + describe_cuda_build()


@pytest.mark.parametrize("error", [None, NO_IMAGE])
@pytest.mark.parametrize("minor", [0, 5])
def test_cuda_error_missing_architecture_suggests_rebuild(mock_gpu, minor, error):
    mock_gpu((7, minor), error)
    assert f"TORCH_CUDA_ARCH_LIST=7.{minor} pip install" in get_cuda_error(0)
    assert ("older than CUDA 13" in get_cuda_error(0)) == (minor == 0)
    assert "driver" not in get_cuda_error(0)


def test_build_note_without_library_appears_in_report_and_warning(mock_gpu):
    mock_gpu((9, 0))
    assert describe_cuda_build() == "none: no nvcc"
    with pytest.warns(UserWarning, match="no nvcc. To get them, get an nvcc; then run"):
        assert not _libraries.is_cuda_ready.__wrapped__(0)


def test_cuda_error_busy_device_suggests_no_rebuild(mock_gpu):
    mock_gpu((9, 0), b"cudaErrorDevicesUnavailable device is busy")
    assert get_cuda_error(0) == "CUDA error: device is busy (the kernels are CUDA 13.0)."


@requires_cuda_library
@pytest.mark.skipif(torch.cuda.is_available(), reason="a missing driver simulates an old one")
def test_cuda_error_old_driver_suggests_update(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    message = get_cuda_error(0)
    assert "driver version is insufficient" in message
    assert "Update the driver; or set CUDA_HOME to a toolkit of CUDA 12.8" in message


@requires_cuda_library
def test_cuda_library_when_loaded_exports_no_global_symbols():
    script = """
import ctypes, torch
from torch_paddle_ops import functional as F
from torch_paddle_ops._libraries import describe_cuda_build
assert "CUDA 1" in describe_cuda_build()
if torch.cuda.is_available():
    assert F.sum(torch.ones(3, device="cuda"), 0) == 3
names = "aoti_torch_create_cuda_guard", "aoti_torch_empty_strided", "paddle_ops_cuda_build"
print([name for name in names if hasattr(ctypes.CDLL(None), name)])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
