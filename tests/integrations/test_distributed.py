"""Two real gloo processes on loopback must match one process."""

import copy
import gc
import os
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing import assert_close

from tests.support.fused import compile_without_inductor, profile_kernels
from tests.support.samples import SAMPLES, AllLayersModel
from torch_paddle_ops import functional as F
from torch_paddle_ops import fuse


def check_wrappers(rank, mesh):
    from torch.distributed.fsdp import fully_shard

    def shard_model(model):
        for child in model.children():
            if list(child.parameters()):
                fully_shard(child, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    x = torch.randn(4, 3, 6, 6, dtype=torch.float64)
    pair = torch.nn.Sequential(torch.nn.Conv2d(3, 3, 1), torch.nn.PReLU(3), torch.nn.Tanh())
    pair.extend([torch.nn.GroupNorm(1, 3), torch.nn.PReLU()])
    model = torch.nn.Sequential(pair, AllLayersModel()).double()
    expected = torch.autograd.grad(model(x).mean(), list(model.parameters()))
    for wrap in torch.nn.parallel.DistributedDataParallel, shard_model:
        for prepare, is_fused in [
            (wrap, False),
            (lambda m, wrap=wrap: wrap(fuse(m, inplace=True)), True),
            (lambda m, wrap=wrap: fuse(wrap(m), inplace=True), True),
        ]:
            wrapped = prepare(copy.deepcopy(model))
            for _ in range(3):
                wrapped.zero_grad()
                with profile_kernels() as kernel_calls:
                    wrapped(x.chunk(2)[rank]).mean().backward()
                assert (
                    kernel_calls.bias_count,
                    kernel_calls.inplace_count,
                    kernel_calls.norm_count,
                ) == (is_fused,) * 3, wrap
            actual = [
                p.grad.full_tensor() if wrap is shard_model else p.grad
                for p in wrapped.parameters()
            ]
            assert_close(
                [
                    grad.view_as(expected_grad)
                    for grad, expected_grad in zip(actual, expected, strict=True)
                ],
                list(expected),
            )


def check_backend_with_ddp_buckets(rank):
    class Network(torch.nn.Sequential):
        def forward(self, x):  # Dynamo starts no graph in torch's own code
            return super().forward(x)

    def make_block():
        return torch.nn.Conv2d(3, 3, 1), torch.nn.GroupNorm(1, 3), torch.nn.PReLU(3)

    def count_and_compile(module, inputs):
        graphs.append(module)
        return compile_without_inductor(module, inputs)

    model, graphs = Network(*make_block(), *make_block()).double(), []
    x = torch.randn(4, 3, 128, 128, dtype=torch.float64)
    expected = torch.autograd.grad(model(x).mean(), list(model.parameters()))
    block_bytes = sum(p.nbytes for p in model[:3].parameters())
    wrapped = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=block_bytes / 2**20)
    compiled = torch.compile(wrapped, backend=count_and_compile)
    for _ in range(2):
        model.zero_grad()
        with mock.patch.object(dist, "_DEFAULT_FIRST_BUCKET_BYTES", block_bytes):
            compiled(x.chunk(2)[rank]).mean().backward()
        assert_close([p.grad for p in model.parameters()], list(expected))
    with profile_kernels() as kernel_calls:
        compiled(x.chunk(2)[rank]).mean().backward()
    assert (len(graphs), kernel_calls.norm_count, kernel_calls.bias_count) == (2, 2, 2)


def check_dtensor(mesh):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    for name, sample in SAMPLES.items():
        inputs = sample.make_inputs("cpu")
        distributed = [
            distribute_tensor(
                t.detach(), mesh, [Shard(0) if t.dim() == 3 else Replicate()]
            ).requires_grad_()
            for t in inputs
        ]
        out, expected = (
            sample.custom_op(*distributed).full_tensor(),
            sample.reference_function(*inputs),
        )
        assert_close(out, expected, msg=name)
        actual = [grad.full_tensor() for grad in torch.autograd.grad(out.sin().sum(), distributed)]
        assert_close(actual, list(torch.autograd.grad(expected.sin().sum(), inputs)), msg=name)


def check_lerp_lists_of_dtensors(mesh):
    from torch.distributed.tensor import Shard, distribute_tensor

    x, y = (distribute_tensor(torch.full((5, 2), value), mesh, [Shard(0)]) for value in (0.0, 1.0))
    other = x.clone()
    F.lerp_([x, other, x.detach()], [y, y, y.detach()], 0.25)
    assert_close([x.full_tensor(), other.full_tensor()], [torch.full((5, 2), 0.25)] * 2)


def check_compiled_max_of_dtensor(mesh):
    from torch.distributed.tensor import Shard, distribute_tensor

    x = torch.stack([torch.randperm(10) for _ in range(16)]).bfloat16() / 7
    distributed = distribute_tensor(x, mesh, [Shard(0)]).requires_grad_()
    out = torch.compile(lambda x: SAMPLES["max"].custom_op(x * 1.7 + 1), fullgraph=True)(
        distributed
    )
    (actual,) = torch.autograd.grad(out, distributed, torch.ones_like(out))
    assert_close(actual.full_tensor(), (x == x.amax(-1, keepdim=True)).to(x.dtype) * 1.7)


def run_worker(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    check_wrappers(rank, mesh)
    check_backend_with_ddp_buckets(rank)
    check_dtensor(mesh)
    check_lerp_lists_of_dtensors(mesh)
    check_compiled_max_of_dtensor(mesh)
    gc.collect()  # as the group's last owner, DDP can deadlock with its threads
    dist.barrier()
    dist.destroy_process_group()
    store.with_suffix(f".{rank}").touch()


def test_ddp_fsdp2_and_dtensor_match_single_process(tmp_path):
    torch.multiprocessing.spawn(run_worker, (tmp_path / "store",), nprocs=2)
    assert (tmp_path / "store.0").exists()
    assert (tmp_path / "store.1").exists()
