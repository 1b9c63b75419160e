"""Helpers for the tests that load Paddle's checkpoints. Importing it skips without Paddle."""

import io
import pickle
import re

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support.processes import ROOT
from torch_paddle_ops import load_paddle

paddle = pytest.importorskip("paddle")
paddle_nn = paddle.nn


@pytest.fixture
def paddle_on_cpu():
    paddle.set_device("cpu")
    paddle.seed(0)


def get_guide_block(marker):
    """The code block of the porting guide that contains `marker`."""
    blocks = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/porting.md").read_text(), re.DOTALL)
    (block,) = (block for block in blocks if marker in block)
    return block


def save_to_buffer(value, protocol=4, **options):
    file = io.BytesIO()
    paddle.save(value, file, max(protocol, 2), **options)
    if protocol < 2:  # which paddle.save rejects today, and Python 2 wrote by default
        return pickle_to_buffer(pickle.loads(file.getvalue()), protocol)
    return io.BytesIO(file.getvalue())


def pickle_to_buffer(value, protocol=4):
    return io.BytesIO(pickle.dumps(value, protocol))


def randomize_state(layer):
    """Makes all values distinct, so that a wrong key or layout changes the output."""
    for key, tensor in layer.state_dict().items():
        low = 0.5 if key.endswith("_variance") else -1
        tensor.set_value(paddle.uniform(tensor.shape, tensor.dtype, low, 1))
    return layer


def from_paddle(value):
    return torch.from_numpy((value[0] if isinstance(value, tuple) else value).numpy())


def assert_same_function(model, reference, *inputs, device="cpu"):
    reference.eval()
    out = model.eval()(*(x.to(device) for x in inputs))
    expected = from_paddle(reference(*(paddle.to_tensor(x.numpy()) for x in inputs)))
    out = out[0] if isinstance(out, tuple) else out
    assert_close(out.cpu().to(expected.dtype), expected, rtol=1e-4, atol=1e-4)


def assert_load_fails(model, file, pattern, **options):
    before = [(t, t._version) for t in (*model.parameters(), *model.buffers())]
    with pytest.raises(ValueError, match=f"(?s)^load_paddle: .*{pattern}"):
        load_paddle(model, file, **options)
    assert all(tensor._version == version for tensor, version in before)


def make_model_pair():
    reference = paddle_nn.Sequential(
        paddle_nn.Linear(3, 3), paddle_nn.BatchNorm1D(3), paddle_nn.PReLU(3), paddle_nn.Linear(3, 2)
    )
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.PReLU(3), nn.Linear(3, 2))
    return randomize_state(reference), model
