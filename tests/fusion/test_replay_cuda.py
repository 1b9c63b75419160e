"""Replay beside the rest of a process that uses a GPU."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import distributed, nn
from torch.testing import assert_close

from tests.support.marks import needs_cuda
from tests.support.replay import make_input, make_models, run_step, warm_up
from torch_paddle_ops.fusion.replay import cuda, policy, recording

pytestmark = [needs_cuda, pytest.mark.usefixtures("exact_convolutions")]


@pytest.fixture
def device():
    return "cuda"


def assert_same_steps(fused, eager, count=1):
    results = []
    for model in fused, eager:
        torch.manual_seed(1)
        model.zero_grad()
        outputs = [run_step(model, make_input("cuda")) for _ in range(count)]
        results.append((outputs, [p.grad for p in model.parameters()], model.state_dict()))
    assert_close(*results)


def test_recording_waits_for_another_thread_to_end(replay_device):
    models, finished = make_models("cuda"), threading.Event()
    (thread := threading.Thread(target=lambda: finished.wait())).start()
    try:
        warm_up(*models, device="cuda")
    finally:
        finished.set()
        thread.join()
    assert "another thread" in models[0].fusion_report.replays[""].reason
    warm_up(*models, device="cuda")
    launch_count = replay_device.launch_count
    with ThreadPoolExecutor(1) as executor:
        executor.submit(assert_same_steps, *models).result()
    assert replay_device.launch_count == launch_count + 2


def test_data_loader_with_pinned_memory_does_not_prevent_recording(replay_device):
    model, images = make_models("cuda")[0], torch.randn(64, 3, 6, 6, dtype=torch.float64)
    for x in torch.utils.data.DataLoader(images, 4, num_workers=1, pin_memory=True):
        run_step(model, x.cuda(non_blocking=True))
    assert model.fusion_report.replays[""].is_replayed


def test_replayed_model_can_be_recorded_by_the_caller(replay_device):
    fused, eager = make_models("cuda")
    x, graph = make_input("cuda"), torch.cuda.CUDAGraph()
    with torch.no_grad():
        for _ in range(5):
            fused.eval()(x)
        with torch.cuda.graph(graph):
            out = fused(x)
        x.normal_()
        graph.replay()
        assert_close([out, fused(x)], [eager.eval()(x)] * 2)
    assert replay_device.launch_count == 4


def test_replay_survives_inductor_freeing_cublas_workspaces(replay_device):
    models = make_models("cuda")
    warm_up(*models, device="cuda")
    other = torch.compile(nn.Linear(64, 64).cuda(), mode="reduce-overhead")
    for _ in range(3):
        other(torch.randn(64, 64, device="cuda")).sum().backward()
        other.zero_grad()
    torch.compiler.reset()
    torch.cuda.empty_cache()
    assert_same_steps(*models, count=2)
    assert models[0].fusion_report.replays[""].is_replayed


def test_cublas_workspaces_stay_allocated_for_the_capture_stream():
    device = cuda.get_device(torch.device("cuda", 0))
    x = torch.randn(8, 2**20, device="cuda", dtype=torch.float16)  # a split-K product
    expected = x @ x.T
    with device.record_graphs(False) as capture:
        replay, out = capture(lambda: x @ x.T)
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    canaries = [torch.zeros(2**22, device="cuda") for _ in range(16)]
    replay()
    assert_close(out, expected)
    assert not any(canary.any() for canary in canaries)


@pytest.mark.parametrize(
    "disturb",
    [
        lambda: torch.ones(1, device="cuda").item(),
        lambda: torch.cuda.synchronize(),
        lambda: torch.empty(2**42, device="cuda"),
    ],
    ids=["rejected by torch", "invalidates the capture", "out of memory"],
)
def test_failed_recording_leaves_the_process_usable(disturb, replay_device):
    def run_and_disturb(*arguments, run_forward=recording.Recording._run_forward):
        outputs = run_forward(*arguments)
        disturb()
        return outputs

    models = make_models("cuda")
    with mock.patch.object(recording.Recording, "_run_forward", run_and_disturb):
        assert_same_steps(*models, count=6)
    assert replay_device.launch_count == 0 and torch.cuda.get_sync_debug_mode() == 0
    assert_same_steps(*make_models("cuda"), count=6)
    assert replay_device.launch_count == 6


def test_deleted_model_returns_its_memory(replay_device):
    def train_and_measure():
        warm_up(make_models("cuda")[0], device="cuda", batch_size=2**15)
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    first = train_and_measure()
    assert train_and_measure() <= first and replay_device.launch_count == 4


def test_call_that_is_bound_by_the_gpu_is_not_recorded():
    model = make_models("cuda")[0]
    warm_up(model, device="cuda", batch_size=2**20)
    assert "bound by the GPU" in model.fusion_report.replays[""].reason


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_distributed_wrapper_matches_eager(wrapper, replay_device, tmp_path):
    from torch.distributed.fsdp import fully_shard

    distributed.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        models = fused, _ = make_models("cuda")
        if wrapper == "ddp":
            models = [
                nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
                for model in models
            ]
        else:
            models = [fully_shard(model, reshard_after_forward=True) for model in models]
        assert_same_steps(*models, count=4 * policy.WARMUP_CALL_COUNT)
        assert replay_device.launch_count > 0, fused.fusion_report
    finally:
        distributed.destroy_process_group()
