"""Graph sharing between modules, and the arguments and results of a captured forward."""

import collections
import dataclasses
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support.fused import (
    CustomForwardModel,
    assert_same_step,
    make_conv_prelu,
    make_fused_and_eager_models,
    make_images,
    make_prelu,
    profile_kernels,
)

SENTINEL, GAINS = object(), {}


class Block(nn.Module):
    def __init__(self, forward_function, setting):
        super().__init__()
        self.conv, self.act, self.forward_function, self.setting = (
            nn.Conv2d(3, 3, 1),
            make_prelu(),
            forward_function,
            setting,
        )

    def forward(self, x):
        return self.forward_function(self, self.act(self.conv(x)), x)

    def __deepcopy__(self, memo):  # which keeps the setting's identity
        copy = Block(self.forward_function, self.setting).double()
        copy.load_state_dict(self.state_dict())
        GAINS[copy] = GAINS[self]
        return copy


@pytest.mark.parametrize(
    ("forward_function", "settings", "capture_count"),
    [
        (lambda m, h, x: m.setting(h, x), [torch.Tensor.add, torch.Tensor.mul], None),
        (lambda m, h, x: m.setting(h, x), [torch.add, torch.mul], 2),
        (lambda m, h, x: m.setting(h, x), [torch.add, torch.add], 1),
        (lambda m, h, x: h if m.setting is SENTINEL else -h, [SENTINEL, object()], 2),
        (lambda m, h, x: h if m.setting is SENTINEL else -h, [object(), SENTINEL], 2),
        (lambda m, h, x: h if m.setting is SENTINEL else -h, [object(), object()], 1),
        (lambda m, h, x: h * GAINS[m], [None, None], 2),
        (lambda m, h, x: h.copysign(m.setting), [0.0, -0.0], 2),
        (lambda m, h, x: h * m.setting.a, [types.SimpleNamespace(a=2) for _ in range(2)], 1),
    ],
)
def test_blocks_share_a_graph_only_if_equivalent(forward_function, settings, capture_count):
    GAINS.clear()
    blocks = [Block(forward_function, setting) for setting in settings]
    GAINS.update({block: 2 + index for index, block in enumerate(blocks)})
    fused, eager = make_fused_and_eager_models(nn.Sequential(*blocks, nn.Identity()).double())
    fused[2].register_forward_hook(lambda *_: None)  # so that each block is captured alone
    kernel_calls = assert_same_step(fused, eager, make_images(), second_order=False)
    assert kernel_calls.prelu_count == 2
    if capture_count:  # torch 2.10 and 2.11 cannot trace a stored method of Tensor
        assert (kernel_calls.bias_count, fused.fusion_report.captures) == (2, capture_count)


class WithArguments(CustomForwardModel):
    def forward(self, x, *args, **kwargs):
        return self.forward_function(self.act(self.conv(x)), *args, **kwargs)


@pytest.mark.parametrize(
    ("forward_function", "values"),
    [
        (lambda h, value: 1 / (h.abs() * value), [0.0, -0.0]),
        (lambda h, value: 1 / (h.abs() * value[0]), [(0.0,), (-0.0,), [0.0], [-0.0]]),
        (lambda h, value: h.long() * value, [1, 1.0, True]),
        (lambda h, value: h.long() * value[0], [(1,), (1.0,)]),
        (lambda h, value: h * next(iter(value.values())), [{"a": 1, "b": 2}, {"b": 2, "a": 1}]),
    ],
)
def test_equal_arguments_that_differ_get_separate_graphs(forward_function, values):
    fused, eager = make_fused_and_eager_models(WithArguments(forward_function))
    x = make_images()
    for value in values:
        with profile_kernels() as kernel_calls:
            assert_close(fused(x, value), eager(x, value))
        assert kernel_calls.bias_count == 1


def test_disabled_autocasts_dtype_is_guarded():
    def forward_function(m, x):
        with torch.autocast("cpu"):
            return m.act(m.conv(x))

    fused, eager = make_fused_and_eager_models(CustomForwardModel(forward_function).float())
    x = make_images().float()
    for dtype in torch.bfloat16, torch.float16:
        with torch.autocast("cpu", dtype, enabled=False), profile_kernels() as kernel_calls:
            actual = fused(x)
            assert actual.dtype == dtype
            assert_close(actual, eager(x), atol=0.02, rtol=0.02)
        assert kernel_calls.prelu_count == 1


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


Pair = collections.namedtuple("Pair", "first second")
RESULTS = {
    "nested": lambda h, _: [{"a": (h, h.shape, None)}, h.shape[3] + 1, 0.5, "text"],
    "OrderedDict": lambda h, _: collections.OrderedDict(b=h, a=h * 2),
    "namedtuple": lambda h, _: Pair(h, [h]),
    "torch.return_types": lambda h, _: h.max(1),
    "dataclass": lambda h, _: Frozen([h]),
    "argument": lambda h, argument: (h, argument),
    "shared list": lambda h, _: ([h],) * 2,
}


def describe_value(value, indices):
    """Returns the types, values and aliases in nested containers."""
    if isinstance(value, torch.Tensor):
        return value.double().round(decimals=9).tolist(), indices.setdefault(
            id(value), len(indices)
        )
    contents = vars(value) if dataclasses.is_dataclass(value) else value
    if isinstance(contents, dict):
        return type(value), [(key, describe_value(item, indices)) for key, item in contents.items()]
    if isinstance(value, list | tuple):
        index = indices.setdefault(id(value), len(indices)) if type(value) is list else None
        return type(value), index, [describe_value(item, indices) for item in value]
    return value


@pytest.mark.parametrize("name", RESULTS)
def test_result_keeps_its_types_and_aliases(name):
    fused, eager = make_fused_and_eager_models(WithArguments(RESULTS[name]))
    for size in 4, 5, 6:
        x, argument = make_images(size=size), [1]
        with profile_kernels() as kernel_calls:
            actual = fused(x, argument)
        assert kernel_calls.bias_count == 1, fused.fusion_report
        assert describe_value([argument, actual], {}) == describe_value(
            [argument, eager(x, argument)], {}
        )


@pytest.mark.parametrize(
    "forward_function",
    [
        lambda m, x: (m.pair(x) * m.conv.bias[0] for _ in range(1)),
        lambda m, x: [map(lambda _: m.pair(x) * m.conv.bias[0], [0])],
        lambda m, x: [iter(lambda: m.pair(x) * m.conv.bias[0], None)],
    ],
)
def test_returned_iterator_runs_when_advanced(forward_function):
    x, results = make_images(), []
    for model in make_fused_and_eager_models(
        CustomForwardModel(forward_function, pair=make_conv_prelu())
    ):
        result = model(x)
        nn.init.constant_(model.conv.bias, 3)
        results.append(next(result[0] if type(result) is list else result))
    assert_close(*results)


def test_iterator_argument_is_advanced():
    fused, eager = make_fused_and_eager_models(WithArguments(lambda h, values: h * next(values)))
    x, first, second = make_images(), iter([2, 3, 4]), iter([2, 3, 4])
    for _ in range(3):
        assert_close(fused(x, first), eager(x, second))


def test_branch_on_nan_protects_running_statistics():
    def forward_function(m, x):
        total = x.sum().item()
        return x if total != total else m.act(m.norm(x))

    fused, _ = make_fused_and_eager_models(
        CustomForwardModel(forward_function, norm=nn.BatchNorm2d(3))
    )
    fused(make_images()), fused(make_images() * torch.nan)
    assert fused.norm.num_batches_tracked == 1
    assert fused.norm.running_mean.isfinite().all()


@pytest.mark.parametrize("is_module", [False, True])
def test_compiled_code_inside_a_forward_stays_compiled(is_module):
    torch.compiler.reset()
    calls = []

    def backend(graph, inputs):
        return lambda *args: calls.append(1) or graph(*args)

    function = torch.compile(
        CustomForwardModel(lambda m, x: x.tanh()) if is_module else lambda x: x.tanh(),
        backend=backend,
    )
    fused, _ = make_fused_and_eager_models(
        CustomForwardModel(lambda m, x: function(m.pair(x)), pair=make_conv_prelu())
    )
    for _ in range(3):
        with profile_kernels() as kernel_calls:
            fused(make_images())
    assert (len(calls), kernel_calls.bias_count) == (3, 1)


def test_child_compiled_after_the_capture_runs_compiled():
    torch.compiler.reset()
    graphs = []
    fused, _ = make_fused_and_eager_models(
        nn.Sequential(make_conv_prelu(), CustomForwardModel(lambda m, x: x.tanh()))
    )
    fused(make_images())
    fused[1].compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    fused(make_images())
    assert len(graphs) == 1
