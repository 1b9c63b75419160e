"""A small network that is replayed, and a fixture that counts its graph launches."""

from unittest import mock

import pytest
import torch
from torch import nn

from tests.support.emulated_replay import EmulatedDevice
from tests.support.fused import make_fused_and_eager_models, make_prelu
from torch_paddle_ops.fusion.replay import cuda, policy


class Network(nn.Module):
    def __init__(self, norm=None):
        super().__init__()
        self.conv, self.other, self.unused = (nn.Conv2d(3, 3, 1) for _ in range(3))
        self.norm, self.activation = norm or nn.BatchNorm2d(3), make_prelu()
        self.dropout, self.linear = nn.Dropout(0.2), nn.Linear(6, 6)

    def forward(self, x):
        x = x + 1  # so that backward does not need the argument
        hidden = self.activation(self.norm(self.conv(x.sin())) + x.cos())
        return self.linear(self.dropout(self.other(hidden)))


def make_models(device, cls=Network, **arguments):
    return make_fused_and_eager_models(cls(**arguments).double().to(device))


def make_input(device, batch_size=4):
    return torch.randn(batch_size, 3, 6, 6, dtype=torch.float64, device=device, requires_grad=True)


def run_step(model, x):
    out = model(x)
    out.sin().sum().backward()
    return out.detach()


def warm_up(*models, device="cpu", batch_size=4):
    """Runs the steps before a recording, and the one that records."""
    for model in models:
        torch.manual_seed(0)
        for _ in range(policy.WARMUP_CALL_COUNT + 1):
            run_step(model, make_input(device, batch_size))


@pytest.fixture
def emulated_device():
    emulated = EmulatedDevice()
    with mock.patch.object(cuda, "get_device", lambda device: emulated):
        yield emulated


@pytest.fixture
def replay_device(device, request):
    """An object with a `launch_count`: the emulated device, or a counter of real launches."""
    if device == "cpu":
        yield request.getfixturevalue("emulated_device")
        return
    counter, replay = mock.Mock(launch_count=0), torch.cuda.CUDAGraph.replay

    def count_and_replay(graph):
        counter.launch_count += 1
        replay(graph)

    with (
        mock.patch.object(torch.cuda.CUDAGraph, "replay", count_and_replay),
        mock.patch.object(cuda, "MAX_DEVICE_TIME_RATIO", float("inf")),  # the GPU may be shared
    ):
        yield counter
