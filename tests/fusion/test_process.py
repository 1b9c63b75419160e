"""A capture leaves process-wide state unchanged, and reports internal errors."""

import contextlib
import gc
import logging
import random
import signal
import sys
import threading
import tracemalloc
import unittest
from unittest import mock

import pytest
import torch
from torch import nn

from tests.support.fused import (
    CustomForwardModel,
    assert_same_step,
    make_conv_prelu,
    make_fused_and_eager_models,
    make_images,
    profile_kernels,
)
from tests.support.processes import run_script
from torch_paddle_ops import fuse
from torch_paddle_ops.fusion import graph_cache
from torch_paddle_ops.fusion.capture import trace_checks

MODEL = """
import torch
from torch_paddle_ops import fuse
class Model(torch.nn.Sequential):
    def forward(self, x):
        return super().forward(x) * GAIN
GAIN = 2
model = fuse(Model(torch.nn.Linear(2, 2), torch.nn.PReLU()))
"""


@contextlib.contextmanager
def run_during_trace(function):
    """Calls `function` once, while Dynamo is tracing."""
    check_node, pending = trace_checks.TraceChecker.check_node, [function]

    def intercept(*arguments):
        while pending:
            pending.pop()()
        return check_node(*arguments)

    with mock.patch.object(trace_checks.TraceChecker, "check_node", intercept):
        yield
    assert not pending


def test_other_threads_keep_their_random_state_and_settings():
    def draw():
        draws.append((torch.rand(1).item(), random.random()))
        torch.use_deterministic_algorithms(True)

    def draw_in_thread():
        thread = threading.Thread(target=draw)
        thread.start(), thread.join()

    draws, fused, x = [], fuse(make_conv_prelu()), make_images()
    try:
        with run_during_trace(draw_in_thread):
            fused(x)
        assert torch.are_deterministic_algorithms_enabled()
        draw()
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(first != second for first, second in zip(*draws, strict=True))
    assert fused.fusion_report[0].layers


def test_capture_leaves_cuda_and_precision_settings_untouched():
    script = f"""{MODEL}
import os, warnings
warnings.filterwarnings("ignore", "This process .* is multi-threaded")
queries = []
if torch.backends.cuda.is_built():
    count_devices = torch._C._cuda_getDeviceCount
    torch._C._cuda_getDeviceCount = lambda: queries.append(1) or count_devices()
torch.backends.fp32_precision = "tf32"
model = fuse(Model(torch.nn.GroupNorm(1, 2), torch.nn.PReLU()))
with torch.no_grad():
    model(torch.ones(2, 2, 3, 3).contiguous(memory_format=torch.channels_last))
torch.backends.fp32_precision = "ieee"
assert torch.backends.cuda.matmul.fp32_precision == "ieee"
assert model.fusion_report[0].layers and not queries and not torch.cuda.is_initialized()
if os.fork() == 0:
    print(torch.cuda.is_available() and torch.ones(1, device="cuda").item() == 1, flush=True)
    os._exit(0)
os.wait()
"""
    assert run_script(script) == f"{torch.cuda.is_available()}\n"


def test_model_called_during_module_import_is_fused(tmp_path):
    (tmp_path / "training.py").write_text(f"{MODEL}\nmodel(torch.ones(2, 2))")
    script = "import training; print(*training.model.fusion_report)"
    assert run_script(script, tmp_path) == "1: fused with 0\n"


@contextlib.contextmanager
def raise_on_alarm(error_type):
    def handle_alarm(*_):
        raised.set()
        raise error_type

    raised, previous = threading.Event(), signal.signal(signal.SIGALRM, handle_alarm)
    try:
        yield raised
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, TimeoutError])
def test_signal_during_capture_reaches_the_caller(error_type):
    def send_signal():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGALRM)
        raised.wait()

    fused, eager = make_fused_and_eager_models(make_conv_prelu())
    with (
        raise_on_alarm(error_type) as raised,
        run_during_trace(send_signal),
        pytest.raises(error_type),
    ):
        fused(make_images())
    assert torch.is_grad_enabled()
    assert assert_same_step(fused, eager, make_images()).bias_count == 1


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, TimeoutError])
def test_exception_at_any_python_call_reaches_the_caller(error_type):
    """Simulates a signal handler. The sizes are symbolic, so that shape guards run too."""
    fused, x = fuse(make_conv_prelu()).requires_grad_(False), make_images(size=7)
    fused(make_images()), fused(x)

    def call_and_raise_at(index):
        def profile(frame, event, _):
            if event == "call" and next(counter) == index:
                raised.append(frame.f_code.co_name)
                raise error_type

        counter, raised = iter(range(10**6)), []
        try:
            sys.setprofile(profile)
            fused(x)
        except error_type:
            return True
        finally:
            sys.setprofile(None)
        assert not raised
        return False

    gc.disable()  # Python itself discards an exception in a finalizer
    try:
        assert next(index for index in range(1000) if not call_and_raise_at(index)) > 5
    finally:
        gc.enable()


def test_deleted_models_leak_no_memory():
    def capture_and_delete():
        model = fuse(nn.Sequential(*(make_conv_prelu(nn.BatchNorm2d(3)) for _ in range(4))))
        model(make_images())
        assert model.fusion_report[0].layers
        del model
        gc.collect()

    capture_and_delete()
    tracemalloc.start()
    try:
        capture_and_delete()  # torch's bounded caches replace older entries with traced ones
        increases = []
        for _ in range(2):  # a leak recurs, where a resize of one of Python's tables does not
            before, _ = tracemalloc.get_traced_memory()
            capture_and_delete()
            increases.append(tracemalloc.get_traced_memory()[0] - before)
    finally:
        tracemalloc.stop()
    assert min(increases) < 100_000


def test_captured_parameter_can_be_swapped():
    fused, eager = make_fused_and_eager_models(make_conv_prelu(nn.BatchNorm2d(3)))
    gc.disable()
    try:
        with torch.no_grad():
            fused(x := make_images()), eager(x)
        for model in fused, eager:
            for parameter in model.parameters():
                torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach() + 1))
    finally:
        gc.enable()
    assert assert_same_step(fused, eager, make_images()).bias_count == 1


@pytest.mark.parametrize("get_width", [lambda _: 6, lambda index: 6 + index])
def test_invalid_inputs_are_traced_a_bounded_number_of_times(get_width):
    fused, eager = make_fused_and_eager_models(CustomForwardModel(lambda m, x: m.act(m.conv(x))))
    for index in range(30):
        with pytest.raises(RuntimeError, match="to have 3 channels"):
            fused(make_images(size=get_width(index))[:, :2])
    assert fused.fusion_report.captures <= 4
    fused(make_images())
    assert assert_same_step(fused, eager, make_images(), second_order=False).prelu_count == 1
    with profile_kernels() as kernel_calls:
        fused(make_images())
    assert kernel_calls.bias_count == 1


@pytest.mark.parametrize("failing_function", ["run_passes", "check_graph", "GuardBuilder"])
def test_internal_error_warns_once_and_is_logged(failing_function):
    fused, eager = make_fused_and_eager_models(
        nn.Sequential(make_conv_prelu(), make_conv_prelu(nn.Tanh()))
    )
    with (
        mock.patch.object(graph_cache, failing_function, side_effect=ZeroDivisionError("injected")),
        pytest.warns(RuntimeWarning, match="fuse failed with ZeroDivisionError") as warnings,
        unittest.TestCase().assertLogs("torch_paddle_ops", logging.ERROR) as logs,
    ):
        for _ in range(2):
            assert assert_same_step(fused, eager, make_images()).prelu_count == 0
    assert len(warnings) == 1
    assert [record.exc_info[0] for record in logs.records] == [ZeroDivisionError]
    assert "internal error" in fused.fusion_report[0].reason


@pytest.mark.parametrize(
    "name", ["overrides._pop_mode_temporarily", "_C._autograd._top_saved_tensors_default_hooks"]
)
def test_missing_private_torch_name_disables_only_fuse(name):
    script = f"""
import torch, warnings
del torch.{name}
from torch_paddle_ops import functional, fuse, revert
assert functional.prelu(torch.tensor([-2.0]), torch.tensor([0.25])) == -0.5
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        model = fuse(torch.nn.PReLU())
        assert model(torch.tensor([-2.0])) == -0.5
print(len(caught), model.fusion_report[0].reason.split()[:4])
revert(model)
"""
    assert run_script(script) == "1 ['fuse', 'does', 'not', 'support']\n"
