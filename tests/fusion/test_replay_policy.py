"""When a call is recorded or replayed, on the emulated device."""

import signal
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support.replay import Network, make_input, make_models, run_step, warm_up
from torch_paddle_ops import fuse
from torch_paddle_ops.fusion import graph_cache
from torch_paddle_ops.fusion.replay import cuda, policy
from torch_paddle_ops.graph.patterns import norm


@pytest.fixture
def model(emulated_device):
    return fuse(Network().double())


def get_reason(model):
    return model.fusion_report.replays[""].reason


def count_step_launches(model, emulated_device, batch_size=4):
    before = emulated_device.launch_count
    run_step(model, make_input("cpu", batch_size))
    return emulated_device.launch_count - before


def test_call_is_recorded_once_after_the_warm_up(model, emulated_device):
    assert [count_step_launches(model, emulated_device) for _ in range(6)] == [0, 0, 0, 2, 2, 2]
    assert emulated_device.capture_count == 1
    assert str(model.fusion_report).endswith("\nthe model: replayed as a CUDA graph")


def test_cuda_graphs_false_records_nothing(emulated_device):
    warm_up(model := fuse(Network().double(), cuda_graphs=False))
    assert (emulated_device.capture_count, model.fusion_report.replays) == (0, {})


@pytest.mark.parametrize(
    ("cuda_graphs", "is_deterministic"), [(True, False), (False, False), (False, True)]
)
def test_passes_ignore_host_time_only_for_a_static_graph_that_may_be_replayed(
    cuda_graphs, is_deterministic, emulated_device
):
    model = fuse(Network().double(), cuda_graphs=cuda_graphs)
    with (
        mock.patch.object(graph_cache, "run_passes", wraps=graph_cache.run_passes) as run_passes,
        torch.backends.cudnn.flags(enabled=True, deterministic=is_deterministic),
    ):
        for batch_size in 4, 5:
            run_step(model, make_input("cpu", batch_size))
    actual = [call.kwargs["expects_replay"] for call in run_passes.call_args_list]
    assert actual == [cuda_graphs or is_deterministic, False]


@pytest.mark.parametrize(
    ("activation", "has_kernel"), [(nn.SiLU, False), (nn.ReLU, False), (nn.PReLU, True)]
)
def test_small_norm_is_left_to_pytorch_without_replay(activation, has_kernel):
    model = fuse(nn.Sequential(nn.BatchNorm2d(3), activation()).double())
    with mock.patch.multiple(norm, MIN_ELEMENT_COUNTS={"cpu": make_input("cpu").numel() + 1}):
        for batch_size, expected in (4, has_kernel), (5, True):
            run_step(model, make_input("cpu", batch_size))
            assert model.fusion_report[0].has_kernel == expected


def test_small_graph_is_not_recorded(emulated_device):
    warm_up(model := fuse(nn.Sequential(nn.Conv2d(3, 3, 1), nn.PReLU()).double()))
    assert "fewer than" in get_reason(model) and emulated_device.capture_count == 0


@pytest.mark.parametrize(
    ("attribute", "value", "reason", "capture_count"),
    [
        ("is_host_bound", False, "bound by the GPU", 0),
        ("is_caller_capturing", True, "the caller is recording", 0),
        ("obstacle", "an obstacle", "an obstacle", 0),
        ("byte_limit", -1, "memory is short", 0),
        ("byte_limit", 100, "memory is short", 1),
        ("capture_error", torch.OutOfMemoryError("details"), "memory is short", 1),
        ("capture_error", RuntimeError("a synchronization\ndetails"), "a synchronization", 1),
    ],
)
def test_unrecordable_call_runs_from_python(
    attribute, value, reason, capture_count, emulated_device
):
    setattr(emulated_device, attribute, value)
    fused, eager = make_models("cpu")
    for _ in range(3):
        warm_up(fused, eager)
    assert reason in get_reason(fused) and "details" not in get_reason(fused)
    assert (emulated_device.capture_count, emulated_device.launch_count) == (capture_count, 0)
    assert_close(fused.state_dict(), eager.state_dict())
    assert_close(fused.conv.weight.grad, eager.conv.weight.grad)


def test_call_without_an_ordinary_backward_is_not_recorded(model, emulated_device):
    for _ in range(6):
        torch.autograd.grad(model(x := make_input("cpu")).sum(), x, create_graph=True)
    assert "no ordinary backward" in get_reason(model)
    assert [count_step_launches(model, emulated_device) for _ in range(2)] == [0, 2]


def test_only_a_frequently_pending_backward_gets_a_second_recording(model, emulated_device):
    def run_two_forwards():
        (model(make_input("cpu")) + model(make_input("cpu"))).sum().backward()

    warm_up(model)
    run_two_forwards()
    assert "backward is pending" in get_reason(model) and emulated_device.capture_count == 1
    for _ in range(8):
        run_two_forwards()
    assert get_reason(model) == "" and emulated_device.capture_count == 2


def test_other_settings_do_not_use_the_recording(model, emulated_device):
    warm_up(model)
    out, launch_count = model(make_input("cpu")), emulated_device.launch_count
    emulated_device.state_key = "other"
    out.sum().backward()
    run_step(model, make_input("cpu"))
    assert emulated_device.launch_count == launch_count


def test_varying_shapes_are_not_recorded(model, emulated_device):
    for batch_size in [*range(20, 2, -1)] * 3:
        run_step(model, make_input("cpu", batch_size))
    assert emulated_device.capture_count == 0


def test_larger_call_releases_the_recordings_and_a_smaller_one_does_not(model, emulated_device):
    warm_up(model)
    launch_counts = [count_step_launches(model, emulated_device, size) for size in (3, 4, 5, 4)]
    assert launch_counts == [0, 2, 0, 0]
    warm_up(model)
    assert get_reason(model) == ""


def test_recordings_are_released_when_memory_becomes_short(model, emulated_device):
    warm_up(model)
    emulated_device.byte_limit = 0
    with mock.patch.object(policy, "MEMORY_CHECK_INTERVAL", 1):
        assert count_step_launches(model, emulated_device) == 0


@pytest.mark.parametrize(
    ("free", "peak", "recorded", "is_short"),
    [(90, 10, 16, False), (90, 10, 17, True), (90, 70, 6, True), (20, 15, 8, True)],
)
def test_memory_limit_counts_the_peak_and_other_processes(free, peak, recorded, is_short):
    stats = {"reserved_bytes": {"all": {"current": 10}}, "allocated_bytes": {"all": {"peak": peak}}}
    with mock.patch.multiple(
        torch.cuda,
        mem_get_info=lambda index: (free, 100),
        memory_stats_as_nested_dict=lambda index: stats,
        get_per_process_memory_fraction=lambda index: 1.0,
    ):
        assert cuda.Device(torch.device("cuda", 0)).is_memory_short(recorded) == is_short


def test_recording_count_is_bounded_and_idle_ones_are_evicted(model, emulated_device):
    with mock.patch.multiple(policy, MAX_RECORDING_COUNT=2, MIN_IDLE_CALL_COUNT=16):
        for batch_size in 6, 5, 4:
            warm_up(model, batch_size=batch_size)
        assert "2 recordings in use" in get_reason(model) and emulated_device.capture_count == 2
        for _ in range(3):
            warm_up(model)
    assert get_reason(model) == "" and emulated_device.capture_count == 3


def test_recordings_that_are_discarded_stop_being_made(model, emulated_device):
    with mock.patch.object(policy, "MAX_TOKEN_COUNT", 2):
        fuse(model)
        for batch_size in range(4, 8):  # each larger call releases the last recording
            warm_up(model, batch_size=batch_size)
    assert "discarded too often" in get_reason(model) and emulated_device.capture_count == 2


def test_signal_handler_runs_after_the_recording(model, emulated_device):
    def raise_error(*arguments):
        raise RuntimeError("from the handler")

    def signal_and_record(*arguments, record_graphs=emulated_device.record_graphs):
        signal.raise_signal(signal.SIGUSR1)
        return record_graphs(*arguments)

    emulated_device.record_graphs = signal_and_record
    previous_handler = signal.signal(signal.SIGUSR1, raise_error)
    try:
        with pytest.raises(RuntimeError, match="from the handler"):
            warm_up(model)
    finally:
        assert signal.signal(signal.SIGUSR1, previous_handler) is raise_error
    assert count_step_launches(model, emulated_device) == 2


def test_concurrent_call_runs_from_python(model, emulated_device):
    def replay_and_call_from_thread(*arguments, replay_call=policy.replay_call):
        with ThreadPoolExecutor(1) as executor:
            executor.submit(model, make_input("cpu")).result()
        reasons.append(get_reason(model))
        return replay_call(*arguments)

    warm_up(model)
    reasons = []
    with mock.patch.object(policy, "replay_call", replay_and_call_from_thread):
        assert count_step_launches(model, emulated_device) == 2
    assert reasons == ["another thread is calling it"]


def test_argument_that_views_a_mutated_buffer_is_not_replayed(emulated_device):
    class Counting(Network):
        def forward(self, x, offset):
            return super().forward(x) + offset[0]

    fused, eager = make_models("cpu", Counting)
    for step in range(12):
        outputs = []
        for each in fused, eager:
            torch.manual_seed(step)
            running_mean = each.norm.running_mean
            with torch.no_grad():
                offset = running_mean.data if step > 3 else running_mean.clone()
                outputs.append(each(make_input("cpu"), offset))
        assert_close(*outputs)
    assert emulated_device.launch_count == 1
