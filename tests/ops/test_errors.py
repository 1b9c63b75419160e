"""Invalid arguments raise errors that name the cause, with real and fake tensors."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from tests.support.reference import ops
from torch_paddle_ops import functional as F
from torch_paddle_ops import nn

INVALID_CALLS = [
    (lambda t: ops.prelu(t(2, 3), t(3), "chanel"), "prelu: mode is 'chanel'; expected 'all'"),
    (
        lambda t: ops.prelu(t(2, 3), t(1), None, "NWHC"),
        "prelu: data_format is 'NWHC'; expected one of NC",
    ),
    (lambda t: ops.prelu(t(2, 3), t(3), "all"), r"alpha has shape \[3\].*'all' takes one element"),
    (lambda t: ops.prelu(t(2, 3, 4), t(4)), r"'channel' takes \[3\] or \[1, 3, 1\]"),
    (
        lambda t: ops.prelu(t(2, 3, 4), t(4, 3), "element"),
        r"'element' takes \[3, 4\] or \[1, 3, 4\]",
    ),
    (lambda t: ops.prelu(t(2, 3, 4), t(12), "element"), r"alpha has shape \[12\]"),
    (lambda t: ops.prelu(t(3), t(3), "channel"), "no x of rank 1"),
    (lambda t: ops.prelu(t(), t(), "element"), "no x of rank 0"),
    (lambda t: ops.prelu(t(2, 3).long(), t(3)), "prelu: x has dtype torch.int64; expected float16"),
    (lambda t: ops.prelu(t(2, 3), t(3).int()), "prelu: alpha has dtype torch.int32"),
    (lambda t: ops.prelu(t(2, 3), t(3), bias=t(2)), r"bias has shape \[2\].*expected \[3\]"),
    (lambda t: ops.prelu(t(2, 3), t(3).to("meta")), "prelu: alpha is on device meta"),
    (
        lambda t: ops.lerp(t(2, 3), t(2), 0.5),
        r"lerp: the shapes x \[2, 3\], y \[2\].* do not broadcast",
    ),
    (lambda t: ops.lerp(t(2).int(), t(2), 0.5), "lerp: x has dtype torch.int32"),
    (lambda t: ops.lerp(t(2), t(2), t(2).long()), "lerp: weight has dtype torch.int64"),
    (lambda t: ops.lerp(t(2), t(2), 1j), "lerp: weight is 1j"),
    (lambda t: ops.lerp(t(2), t(2).to("meta"), 0.5), "lerp: y is on device meta"),
    (lambda t: ops.lerp_(t(3), t(2, 3), 0.5), r"lerp_: .* expected x's shape \[3\]"),
    (lambda t: ops.elementwise_pow(t(2, 3), t(2)), "elementwise_pow: the shapes"),
    (lambda t: ops.elementwise_pow(t(2, 3), t(2), 2), "axis is 2; .* expected -1, or 0 to 1"),
    (lambda t: ops.elementwise_pow(t(2, 3), t(3), -2), "axis is -2"),
    (lambda t: ops.elementwise_pow(t(2).cfloat(), 2), "x has dtype torch.complex64"),
    (lambda t: ops.elementwise_pow(t(2).bool(), t(2).bool()), "both have dtype torch.bool"),
    (lambda t: ops.elementwise_pow_grad(t(3), t(2, 3), t(3)), r"grad has shape \[3\].*\[2, 3\]"),
    (lambda t: ops.reduce_sum(t(2, 3), [2]), r"reduce_sum: axis \[2\] is out of range.*-2 to 1"),
    (lambda t: ops.reduce_min(t(2, 3), [1, -1]), r"reduce_min: axis \[1, -1\] is repeated"),
    (lambda t: ops.reduce_max(t(2, 0), [1]), "reduce_max: .* is empty"),
    (lambda t: ops.reduce_mean(t(2).long()), "reduce_mean: x has dtype torch.int64"),
    (lambda t: F.max(t(2, 3), 1.5), "expected integers|Expected a value of type"),
    (lambda t: nn.Lerp(3)(t(2, 1), t(2, 1)), "the layer has 3 channels"),
    (lambda t: nn.PReLU(data_format="nchw"), "PReLU: data_format is 'nchw'"),
]


@pytest.mark.parametrize(
    ("call", "message"), INVALID_CALLS, ids=[message[:30] for _, message in INVALID_CALLS]
)
def test_op_with_invalid_arguments_names_cause(call, message, device):
    def make_tensor(*shape):
        return torch.ones(shape, device=device)

    with pytest.raises(RuntimeError, match=message):
        call(make_tensor)
    with FakeTensorMode(), pytest.raises(RuntimeError, match=message):
        call(make_tensor)


def test_compiled_op_with_invalid_arguments_raises(device):
    with pytest.raises(RuntimeError, match="mode is 'chanel'"):
        torch.compile(lambda x: ops.prelu(x, x, "chanel"), backend="aot_eager")(
            torch.ones(1, device=device)
        )


def test_functional_with_non_tensor_operand_raises(device):
    x = torch.ones(2, device=device)
    for call in (
        lambda: F.prelu(x, None),
        lambda: F.lerp(x, x, None),
        lambda: F.pow(x, None),
        lambda: F.prelu([1.0], x),
    ):
        with pytest.raises(RuntimeError, match=r"paddle_ops::|is None; expected"):
            call()


def test_op_with_freed_storage_raises(device):
    x = torch.ones(8, device=device)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        ops.reduce_sum(x)
