"""SyncBatchNorm under `fuse`, in two gloo processes on loopback that share the CPU or one GPU.

The processes start once, and run each selected `check_` function. PyTorch's layer rejects CPU
tensors, so for them `allow_cpu_synchronization` lifts that check and supplies its kernels.
"""

import gc
import os
import weakref
from collections import Counter
from contextlib import nullcontext
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.support.emulated_replay import EmulatedDevice
from tests.support.fused import force_memory_format, make_prelu, profile_kernels, randomize_state
from tests.support.marks import needs_cuda
from tests.support.sync_norms import (
    allow_cpu_synchronization,
    make_float64_reference,
    make_unfused_copy,
    record_collectives,
    set_sync_debug_mode,
)
from torch_paddle_ops import fuse
from torch_paddle_ops.fusion.capture import sync_norm_checks
from torch_paddle_ops.fusion.replay import cuda, policy

PHASES = "norm_statistics", "norm_apply", "norm_backward_reduce", "norm_backward_apply"
BATCH_SIZES = (3, 3), (1, 4), (0, 3), (2, 0)  # of the two ranks


class Network(nn.Module):
    """Has each kind of match, and a shortcut that runs between a norm and its sum."""

    NORM_COUNT = 4

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 1), nn.SyncBatchNorm(4), make_prelu(4))
        self.main = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.SyncBatchNorm(4, momentum=None))
        self.shortcut = nn.Sequential(nn.Conv2d(4, 4, 1, bias=False), nn.SyncBatchNorm(4, eps=0.1))
        self.last = nn.Sequential(
            nn.Conv2d(4, 4, 1), nn.SyncBatchNorm(4, affine=False, track_running_stats=False)
        )
        self.projection = nn.Conv2d(4, 4, 1)
        for layer in self.stem[1], self.main[1], self.shortcut[1]:
            randomize_state(layer)
        self.stem[1].weight.data[0] = 0  # the exchanged sums must not depend on the weight

    def forward(self, x):
        x = self.stem(x)
        x = self.main(x).add_(self.shortcut(x)).relu()
        return nn.functional.leaky_relu(self.last(x) + self.projection(x), 0.2)


def make_block(device, dtype=torch.float64, **options):
    layers = nn.Conv2d(3, 4, 1), randomize_state(nn.SyncBatchNorm(4, **options)), make_prelu(4)
    return nn.Sequential(*layers).to(device, dtype)


def make_batch(device, sizes=(2, 3), shape=(3, 5, 6), dtype=torch.float64):
    """Returns both ranks' samples, whose means differ, and the slice of this rank's."""
    batch = torch.randn(sum(sizes), *shape)
    batch[: sizes[0]] += 2
    start = sum(sizes[: dist.get_rank()])
    return batch.to(device, dtype), slice(start, start + sizes[dist.get_rank()])


def make_local_input(device, *arguments, **options):
    batch, rows = make_batch(device, *arguments, **options)
    return batch[rows].clone().requires_grad_()


def run_step(model, x):
    """Returns the output, the gradients with zeros for None, and the buffers."""
    x = x.detach().clone().requires_grad_()
    model.zero_grad()
    out = model(x)
    out.to(torch.promote_types(out.dtype, torch.float32)).sin().sum().backward()
    grad_x, *grads = (
        torch.zeros_like(t) if t.grad is None else t.grad for t in (x, *model.parameters())
    )
    buffers = [buffer.clone() for buffer in model.buffers()]
    return {"out": out.detach(), "grad_x": grad_x, "grads": grads, "buffers": buffers}


def assert_matches_formula(actual, reference, batch, rows, **tolerances):
    """The ranks' parameter gradients must add up to those of the concatenated batch."""
    expected = run_step(reference, batch.double())
    expected |= {name: expected[name][rows] for name in ("out", "grad_x")}
    totals = [grad.to(torch.float64, copy=True) for grad in actual["grads"]]
    for total in totals:
        dist.all_reduce(total)
    assert_close(actual | {"grads": totals}, expected, check_dtype=False, **tolerances)


def assert_captured(report, norm_counts):
    assert "Not captured" not in str(report) and report.counts["norms"] == norm_counts, str(report)


def count_phases(kernel_calls):
    counts = Counter(kernel_calls.names)
    return [counts[f"paddle_ops::{name}"] for name in PHASES]


def check_uneven_and_empty_batches_match_formula(device):
    for memory_format in "contiguous", "channels_last":
        model = Network().to(device, torch.float64)
        reference, count = make_float64_reference(model), Network.NORM_COUNT
        fuse(model)
        for sizes in BATCH_SIZES:
            batch, rows = make_batch(device, sizes)
            with (
                force_memory_format(memory_format),
                record_collectives() as events,
                profile_kernels() as kernel_calls,
            ):
                actual = run_step(model, batch[rows])
            assert_matches_formula(actual, reference, batch, rows, rtol=1e-9, atol=1e-9)
            gathers, reductions = [("all_gather", 9)] * count, [("all_reduce", 8)] * count
            assert [event[:2] for event in events] == gathers + reductions
            assert count_phases(kernel_calls) == [count * bool(len(batch[rows]))] * 4
            report = model.fusion_report
            assert_captured(report, norm_counts=(count, 0))
            assert report.counts["activations"] == (3, 0)
            assert report[0].layers == ("stem.0", "stem.1")


def check_one_value_per_channel_matches_formula(device):
    model = nn.Sequential(nn.Linear(3, 4), nn.SyncBatchNorm(4), nn.ReLU()).to(device, torch.float64)
    reference, (batch, rows) = make_float64_reference(model), make_batch(device, (1, 2), (3,))
    with profile_kernels() as kernel_calls:
        actual = run_step(fuse(model), batch[rows])
    assert_matches_formula(actual, reference, batch, rows, rtol=1e-9, atol=1e-9)
    assert count_phases(kernel_calls) == [1] * 4


def check_empty_batch_on_all_ranks_keeps_statistics_finite(device):
    model = fuse(make_block(device))
    expected = [0.9 * model[1].running_mean, 0.9 * model[1].running_var]  # as PyTorch's kernel does
    actual = run_step(model, make_local_input(device, (0, 0)))
    assert_close(actual["buffers"][:2], expected)


def check_large_mean_is_stable_in_float32(device):
    model = nn.Sequential(nn.SyncBatchNorm(3)).to(device)
    reference, (batch, rows) = make_float64_reference(model), make_batch(device, (1, 40))
    batch = (batch + 1000).float()
    batch[:, 0] = 12_345_678
    with torch.no_grad():
        actual, expected = fuse(model)(batch[rows]), reference(batch.double())[rows]
    assert_close(actual.double(), expected, rtol=0, atol=1e-5 + 3e-7 * 1000)
    assert not actual[:, 0].any()
    assert_close(model[0].running_var.double(), reference[0].running_var, rtol=1e-5, atol=0)


def check_half_precision_exchanges_float32(device):
    for parameter_dtype in torch.float32, torch.bfloat16:
        model = nn.Sequential(randomize_state(nn.SyncBatchNorm(3)), nn.LeakyReLU(0.5))
        reference = make_float64_reference(model.to(device, parameter_dtype))
        fuse(model)
        for sizes in (2, 3), (0, 3):
            batch, rows = make_batch(device, sizes, dtype=torch.bfloat16)
            with record_collectives() as events:
                out = model(x := batch[rows].clone().requires_grad_())
                out.backward(batch[rows].flip(1))
            assert events == [("all_gather", 7, torch.float32), ("all_reduce", 6, torch.float32)]
            expected = reference(exact := batch.double().requires_grad_())
            expected.backward(batch.flip(1).double())
            assert_close(out, expected[rows].bfloat16())
            if len(x):
                assert_close(x.grad, exact.grad[rows].bfloat16())
            assert_close(model[0].running_var, reference[0].running_var.to(parameter_dtype))


def check_autocast_output_matches_float32(device):
    model = Network().to(device)
    reference, x = make_unfused_copy(model), make_local_input(device, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16), profile_kernels() as kernel_calls:
        actual = run_step(fuse(model), x)
    assert count_phases(kernel_calls) == [Network.NORM_COUNT] * 4
    assert_captured(model.fusion_report, norm_counts=(Network.NORM_COUNT, 0))
    assert actual["out"].dtype == torch.bfloat16
    # Eight layers each round to 8 bits, and the outputs reach about 4.
    expected = run_step(reference, x)
    assert_close(actual["out"].float(), expected["out"], rtol=0, atol=8 * 4 * 2**-8)


def record_step_order(model, x):
    """Also returns the collectives, how many precede each gradient, and the output's strides."""
    ready = {}
    with record_collectives() as events:
        handles = [
            parameter.register_post_accumulate_grad_hook(
                lambda _, name=name: ready.update({name: len(events)})
            )
            for name, parameter in model.named_parameters()
        ]
        results = run_step(model, x)
    for handle in handles:
        handle.remove()
    return results, (events, ready, results["out"].stride())


def check_one_fused_rank_matches_unfused_ranks(device):
    """Each rank's own parameter gradients agree too, and are ready between the same collectives."""
    for fused_rank, memory_format in (0, torch.contiguous_format), (1, torch.channels_last):
        model = Network().to(device, torch.float64)
        unfused = make_unfused_copy(model)
        model = fuse(model) if dist.get_rank() == fused_rank else make_unfused_copy(model)
        for sizes in BATCH_SIZES[1:]:
            x = make_local_input(device, sizes).contiguous(memory_format=memory_format)
            actual, actual_order = record_step_order(model, x)
            expected, expected_order = record_step_order(unfused, x)
            assert_close(actual, expected, rtol=1e-9, atol=1e-9)
            assert not len(x) or actual_order == expected_order


def check_bias_does_not_move_past_collective(device):
    class Interleaved(nn.ModuleList):
        def forward(self, x):
            first, second = self
            hidden, other = first[0](x), second(x)
            return first[2](first[1](hidden)) * other

    model = Interleaved([make_block(device), make_block(device)])
    unfused, x = make_unfused_copy(model), make_local_input(device)
    assert record_step_order(fuse(model), x)[1] == record_step_order(unfused, x)[1]
    assert [record.layers for record in model.fusion_report] == [("0.1",), ("1.0", "1.1")]


def check_ddp_with_one_fused_rank_matches_formula(device):
    model = Network().to(device, torch.float64)
    reference = make_float64_reference(model)
    model = fuse(model) if dist.get_rank() == 0 else make_unfused_copy(model)
    # DDP rejects a SyncBatchNorm on the CPU. With this size, each parameter is a bucket.
    with mock.patch.object(nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle"):
        wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-6)
    for _ in range(3):
        batch, rows = make_batch(device)
        actual, expected = run_step(wrapped, batch[rows]), run_step(reference, batch)
        assert_close([2 * grad for grad in actual["grads"]], expected["grads"])


def check_unmatched_norm_runs_pytorch_function_in_graph(device):
    model = nn.Sequential(nn.SyncBatchNorm(3, momentum=None), make_prelu()).to(
        device, torch.float64
    )
    unfused, x = make_unfused_copy(model), make_local_input(device).transpose(2, 3)
    actual, order = record_step_order(fuse(model), x)
    expected, expected_order = record_step_order(unfused, x)
    assert_close(actual, expected)
    assert order == expected_order
    assert_captured(model.fusion_report, norm_counts=(0, 1))


def check_backward_reduces_only_where_pytorch_does(device):
    model = make_block(device)
    model[0].weight.requires_grad_(False)
    unfused, x = make_unfused_copy(model), make_local_input(device).detach()
    fuse(model)
    # Which of the convolution's bias, the norm's weight and alpha is trainable, and requested.
    for trains_bias, name, reduction_count in [
        (True, "0.bias", 1),
        (True, "1.weight", 1),
        (True, "2.weight", 0),
        (False, "1.weight", 0),
    ]:
        gradients = []
        for each in model, unfused:
            each[0].bias.requires_grad_(trains_bias)
            loss = each(x).sin().sum()
            with record_collectives() as events:
                gradients += torch.autograd.grad(loss, each.get_parameter(name))
            assert len(events) == reduction_count
        assert_close(*gradients)


def check_residual_blocks_sum_gradients_in_kernel(device):
    class Blocks(nn.ModuleList):
        def forward(self, x):
            for block in self:
                x = (block(x) + x).relu()
            return x

    blocks = (nn.Sequential(nn.Conv2d(3, 3, 1), nn.SyncBatchNorm(3)) for _ in range(2))
    model = Blocks(blocks).to(device, torch.float64)
    reference, (batch, rows) = make_float64_reference(model), make_batch(device)
    with profile_kernels() as kernel_calls:
        actual = run_step(fuse(model), batch[rows])
    assert_matches_formula(actual, reference, batch, rows, rtol=1e-9, atol=1e-9)
    assert kernel_calls.grad_sum_count == 1


def check_second_derivative_raises(device):
    model, x = fuse(make_block(device)), make_local_input(device)
    loss = model(x).sum()  # whose grad_output needs no gradient
    (expected,) = torch.autograd.grad(loss, x, retain_graph=True)
    (actual,) = torch.autograd.grad(loss, x, create_graph=True)
    assert_close(actual, expected, rtol=0, atol=0)
    for source in x, *model.parameters():
        with pytest.raises(NotImplementedError, match="second derivative of a synchronized"):
            torch.autograd.grad(actual.square().sum(), source, retain_graph=True)


def check_checkpoint_repeats_collectives_as_unfused(device):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x, use_reentrant=False)

    model = Checkpointed(make_block(device))
    unfused = make_unfused_copy(model)
    fuse(model)
    for sizes in (2, 3), (0, 3):
        x = make_local_input(device, sizes)
        actual, (events, *_) = record_step_order(model, x)
        expected, (expected_events, *_) = record_step_order(unfused, x)
        assert_close(actual, expected)
        assert (events, len(events)) == (expected_events, 3)
        assert model.fusion_report[0].layers == ("0.0", "0.1")


def check_tensor_subclass_is_captured(device):
    class Tagged(torch.Tensor):
        pass

    model, x = fuse(make_block(device)), make_local_input(device)
    expected, actual = model(x), model(x.as_subclass(Tagged))
    assert type(actual) is Tagged
    assert_close(actual.as_subclass(torch.Tensor), expected, rtol=0, atol=0)
    assert_captured(model.fusion_report, norm_counts=(1, 0))


def check_process_group_is_guarded_and_not_kept_alive(device):
    single_rank_group, _ = dist.new_subgroups(1)
    group, model, x = dist.new_group(), fuse(make_block(device)), make_local_input(device)
    for process_group, expected_groups in [
        (None, [dist.group.WORLD]),
        (single_rank_group, []),
        (group, [group]),
    ]:
        model[1].process_group = process_group
        with (
            mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as all_gather,
            profile_kernels() as kernel_calls,
        ):
            model(x)
        assert [call.args[2] for call in all_gather.call_args_list] == expected_groups
        assert kernel_calls.norm_count == (not expected_groups)
    with record_collectives() as events, profile_kernels() as kernel_calls:
        model.eval()(x)
    assert (events, kernel_calls.norm_count) == ([], 1)
    dist.barrier()
    dist.destroy_process_group(group)
    reference, model[1].process_group = weakref.ref(group), None
    del group, process_group, expected_groups, all_gather
    gc.collect()
    assert reference() is None


def check_graph_with_collective_is_not_replayed(device):
    model, x = fuse(Network().to(device, torch.float64)), make_local_input(device)
    emulate = mock.patch.object(cuda, "get_device", return_value=EmulatedDevice())
    with emulate if device == "cpu" else nullcontext(), record_collectives() as events:
        for _ in range(step_count := policy.WARMUP_CALL_COUNT + 2):
            run_step(model, x)
    assert len(events) == 2 * Network.NORM_COUNT * step_count
    assert "communicates with other processes" in str(model.fusion_report.replays[""])


def check_step_reads_no_value_on_host(device):
    model = fuse(Network().to(device))
    for sizes in (2, 3), (0, 3):
        run_step(model, x := make_local_input(device, sizes, dtype=torch.float32))
        with (
            set_sync_debug_mode("error") if device == "cuda" else nullcontext(),
            record_collectives(),
            profile_kernels() as kernel_calls,
        ):
            run_step(model, x)
        assert {"aten::item", "aten::nonzero"}.isdisjoint(kernel_calls.names)


def check_cpu_tensors_raise_as_unfused(device):
    model, x = fuse(make_block("cpu")), make_local_input("cpu")
    with (
        mock.patch.object(sync_norm_checks, "SYNC_DEVICE_TYPES", DEFAULT_DEVICE_TYPES),
        pytest.raises(ValueError, match="SyncBatchNorm expected input tensor to be on GPU"),
    ):
        model(x)
    assert model[1].num_batches_tracked == 1


DEFAULT_DEVICE_TYPES = sync_norm_checks.SYNC_DEVICE_TYPES
CHECKS = {
    name.removeprefix("check_"): function
    for name, function in globals().items()
    if name.startswith("check_")
}


def run_worker(rank, directory, cases):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store, timeout = f"file://{directory / 'store'}", timedelta(minutes=3)
    dist.init_process_group("gloo", store, timeout, world_size=2, rank=rank)
    for name, device in cases:
        torch.manual_seed(0)
        with (
            allow_cpu_synchronization() if device == "cpu" else nullcontext(),
            torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False),
        ):
            CHECKS[name](device)
        gc.collect()  # as the group's last owner, DDP can deadlock with its threads
        dist.barrier()
        (directory / f"{name}.{device}.{rank}").touch()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def two_rank_results(request, tmp_path_factory):
    """The directory with a file for each case and rank that passed, and the first error."""
    directory = tmp_path_factory.mktemp("ranks")
    items = (item for item in request.session.items if request.fixturename in item.fixturenames)
    cases = [(item.callspec.params["name"], item.callspec.params["device"]) for item in items]
    try:
        torch.multiprocessing.spawn(run_worker, (directory, cases), nprocs=2)
    except (ProcessExitedException, ProcessRaisedException) as error:
        return directory, str(error)
    return directory, ""


@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_two_ranks(device, name, two_rank_results):
    directory, error = two_rank_results
    assert all((directory / f"{name}.{device}.{rank}").exists() for rank in range(2)), error
