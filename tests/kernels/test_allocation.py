"""A failed allocation in a kernel call raises the same error as in a PyTorch op."""

import contextlib
import gc
import subprocess
import sys
import weakref

import pytest
import torch

from tests.support.reference import assert_kernels_called, ops
from torch_paddle_ops._libraries import is_cuda_ready
from torch_paddle_ops.ops.lerp import _forward as lerp_kernel
from torch_paddle_ops.ops.operands import DTYPE_CODES


def test_out_of_memory_raises_torch_error_and_is_recoverable(device):
    x, alpha = torch.tensor([-2.0], device=device), torch.tensor([0.25], device=device)
    with pytest.raises(RuntimeError) as expected:
        torch.empty(2**50, device=device)
    with pytest.raises(RuntimeError) as actual:
        ops.prelu(x.expand(2**50), alpha)
    assert actual.type is expected.type
    assert device == "cpu" or actual.type is torch.OutOfMemoryError
    # The rest of the CUDA message reports current memory usage.
    assert str(actual.value)[:50] == str(expected.value)[:50]
    with assert_kernels_called("prelu_forward"):
        assert ops.prelu(x, alpha).item() == -0.5


def test_failed_call_frees_tensors_without_gc():
    """A loop that retries with a smaller batch needs this memory."""
    x = torch.ones(1).expand(2**50)
    x_reference = weakref.ref(x)
    gc.disable()
    try:
        with contextlib.suppress(RuntimeError):
            ops.prelu(x, torch.ones(1))
        del x
        assert x_reference() is None
    finally:
        gc.enable()


def test_second_output_allocation_failure_raises():
    script = """
import resource, torch, torch_paddle_ops
torch.set_num_threads(1)
x, y = (torch.ones(1).expand(2**26).requires_grad_() for _ in "xy")  # gradients of 256 MiB
out = torch.ops.paddle_ops.lerp(x, y, 0.25)
torch.autograd.grad(out, x, out, retain_graph=True)  # autograd's own imports and threads
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 3 * 2**27, resource.RLIM_INFINITY))
torch.autograd.grad(out, (x, y), out)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "can't allocate memory" in process.stderr.splitlines()[-1]
    assert "in _allocate" in process.stderr


@contextlib.contextmanager
def mock_failing_allocator(device, errors):
    def empty_strided(sizes, strides, **options):
        if errors:
            raise errors.pop()
        return torch.empty(sizes, **options).as_strided(sizes, strides)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("empty_strided", empty_strided, {"meta": "Meta", "cuda": "CUDA"}[device])
        yield


@pytest.fixture
def x(device):
    """CPU allocations bypass the dispatcher, so the CPU case uses the meta device."""
    assert device == "cpu" or is_cuda_ready(0)
    return torch.full((2, 3), -2.0, dtype=torch.half, device="meta" if device == "cpu" else device)


def run_kernel(x):
    return lerp_kernel(x, x, None, 0.25, DTYPE_CODES[x.dtype])


@pytest.mark.filterwarnings("ignore:.*verrid", "ignore:Warning only once")
@pytest.mark.parametrize("error_type", [RuntimeError, ValueError, torch.OutOfMemoryError])
def test_allocator_error_keeps_type_and_message(x, error_type):
    errors = [error_type("the pool is closed") for _ in range(2)]
    with mock_failing_allocator(x.device.type, errors), pytest.raises(error_type) as raised:
        run_kernel(x)
    assert raised.type is error_type
    assert str(raised.value) == "the pool is closed"


@pytest.mark.filterwarnings("ignore:.*verrid", "ignore:Warning only once")
def test_transient_allocator_error_is_retried(x):
    errors = [RuntimeError("busy")]
    with mock_failing_allocator(x.device.type, errors):
        out = run_kernel(x)
    assert not errors
    assert (out.shape, out.stride(), out.dtype, out.device) == (x.shape, (3, 1), x.dtype, x.device)
    assert x.is_meta or out.eq(-2).all()
