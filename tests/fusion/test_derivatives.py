"""Higher derivatives, parameter updates before backward and non-finite biases, against PyTorch."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_map

import torch_paddle_ops
from tests.support.fused import (
    CustomForwardModel,
    compile_without_inductor,
    make_images,
    make_prelu,
    profile_kernels,
    randomize_state,
)
from torch_paddle_ops import convert, fuse
from torch_paddle_ops.backend import compile_graph
from torch_paddle_ops.graph import heuristics, node_patterns
from torch_paddle_ops.graph.patterns import bias as bias_pattern
from torch_paddle_ops.graph.patterns import norm as norm_pattern
from torch_paddle_ops.nn import NormPReLU

NORMS = {
    "batch": lambda: nn.BatchNorm2d(3),
    "batch-cumulative": lambda: nn.BatchNorm2d(3, momentum=None),
    "batch-eval": lambda: nn.BatchNorm2d(3).eval(),
    "instance": lambda: nn.InstanceNorm2d(3, affine=True, track_running_stats=True),
    "group": lambda: nn.GroupNorm(1, 3),
    "group-per-channel": lambda: nn.GroupNorm(3, 3),
}
# Each forward, with the key of its norm.
PATTERNS = {
    **{f"{norm}-relu": (lambda m, x: m.norm(m.conv(x)).relu(), norm) for norm in NORMS},
    "batch": (lambda m, x: m.norm(m.conv(x)), "batch"),
    "group": (lambda m, x: m.norm(m.conv(x)), "group"),
    "batch-leaky": (lambda m, x: F.leaky_relu(m.norm(m.conv(x)), 0.2), "batch"),
    "batch-sum-relu": (lambda m, x: (m.norm(m.conv(x)) + m.other(x)).relu(), "batch"),
    "instance-sum-prelu": (lambda m, x: m.act(m.norm(m.conv(x)) + m.other(x)), "instance"),
    "prelu-group": (lambda m, x: m.norm(m.act(m.conv(x))), "group"),
    "sum-prelu": (lambda m, x: m.act(m.conv(x) + x), None),
    "prelu": (lambda m, x: m.act(m.conv(x)) * 2, None),
    "bias": (lambda m, x: m.conv(x), None),
    "bias-sum-relu": (lambda m, x: (m.conv(x) + x).relu(), None),
}


@pytest.fixture(autouse=True)
def _fuse_small_tensors(exact_convolutions):
    with (
        mock.patch.object(bias_pattern, "MIN_ELEMENT_COUNT", 0),
        mock.patch.dict(heuristics.MIN_ELEMENT_COUNTS, cpu=0, cuda=0),
        mock.patch.object(norm_pattern, "MIN_COMPILED_SPATIAL_SIZE", 0),
        mock.patch.object(node_patterns, "adds_bias_after_rounding", return_value=True),
    ):
        yield


def make_model(pattern, device):
    forward_function, norm = PATTERNS[pattern]
    layers = {"norm": randomize_state(NORMS[norm]())} if norm else {}
    return CustomForwardModel(forward_function, **layers).to(device)


def compile_model(model, backend=compile_without_inductor):
    torch.compiler.reset()
    model.compile(backend=backend)
    return model


def fuse_in_place(model):
    return fuse(model, inplace=True)


def allow_zeros_for_none(expected, actual):
    """PyTorch returns None or zeros, depending on its version. `actual` may never replace zeros
    with None.
    """
    return torch.zeros_like(actual) if expected is None and actual is not None else expected


def assert_matches_eager(run, model, prepare=fuse, takes_bias=True, **options):
    """Compares run(model) before and after `prepare`, and returns the kernels that ran."""
    eager = copy.deepcopy(model)
    with profile_kernels() as kernel_calls:
        actual = run(prepare(model))
    assert (
        kernel_calls.bias_count
        if takes_bias
        else kernel_calls.norm_count + kernel_calls.prelu_count
    )
    assert_close(actual, tree_map(allow_zeros_for_none, run(eager), actual), **options)
    return kernel_calls


def compute_gradients(value, model, *inputs, **options):
    inputs = [*inputs, *model.parameters()]
    return torch.autograd.grad(value, inputs, allow_unused=True, **options)


def compute_penalty_gradients(loss, model, x):
    (grad_x,) = torch.autograd.grad(loss, x, create_graph=True)
    return compute_gradients(grad_x.square().sum(), model, x)


@pytest.mark.parametrize("is_linear", [False, True], ids=["sine-loss", "linear-loss"])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_hessian_vector_product_matches_eager(pattern, is_linear, device):
    def run(model):
        out = model(x)
        loss = (out * grad_output).sum() if is_linear else out.sin().sum()
        gradients = [
            grad
            for grad in compute_gradients(loss, model, x, create_graph=True)
            if grad is not None
        ]
        vectors = [grad.detach().cos() for grad in gradients]
        # PyTorch's own group norm gives a constant bias gradient for a linear loss.
        if is_linear and "group" in pattern:
            gradients = [grad + 0 * loss for grad in gradients]
        return compute_gradients(gradients, model, x, grad_outputs=vectors)

    x, grad_output = make_images(device).requires_grad_(), make_images(device)
    assert_matches_eager(run, make_model(pattern, device))


@pytest.mark.parametrize(
    ("pattern", "prepare"), [*((pattern, fuse) for pattern in PATTERNS), ("prelu", fuse_in_place)]
)
def test_gradient_penalty_gives_none_only_where_eager_does(pattern, prepare, device):
    def run(model):
        return compute_penalty_gradients((model(x) * grad_output).sum(), model, x)

    x, grad_output = make_images(device).requires_grad_(), make_images(device)
    kernel_calls = assert_matches_eager(run, make_model(pattern, device), prepare)
    assert kernel_calls.inplace_count == (prepare is fuse_in_place)


class Block(nn.Module):
    def __init__(self, norm, activation):
        super().__init__()
        self.conv, self.norm, self.activation = (
            nn.Conv2d(3, 3, 1),
            randomize_state(norm),
            activation,
        )
        self.is_one_op = False

    def forward(self, x):
        if self.is_one_op:
            return NormPReLU(self.norm, self.activation)(self.conv(x), x)
        return self.activation(self.norm(self.conv(x)) + x)


def use_norm_prelu(block):
    block.is_one_op = True
    return block


@pytest.mark.parametrize("prepare", [use_norm_prelu, convert])
def test_gradient_penalty_through_layers_matches_eager(prepare, device):
    def run(model):
        return compute_penalty_gradients(model(x).sum(), model, x)

    x, model = make_images(device).requires_grad_(), Block(nn.BatchNorm2d(3), make_prelu())
    assert_matches_eager(run, model.double().to(device), prepare, takes_bias=False)


def test_cancelled_bias_gets_differentiable_zeros(device):
    model = fuse(make_model("batch-relu", device))
    loss, bias = model(make_images(device)).sin().sum(), model.conv.bias
    (first,) = torch.autograd.grad(loss, bias, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), bias)
    assert first.tolist() == second.tolist() == [0, 0, 0]


def get_biases(model):
    return [p for name, p in model.named_parameters() if name.endswith("bias")]


def add_through_data(parameters):
    for parameter in parameters:
        parameter.data.add_(0.7)


def step_optimizer(parameters):
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    torch.optim.SGD(parameters, lr=0.7).step()


def make_updating_step(x, select_parameters, update, orders=(1, 2)):
    """Returns a function that updates a model between each forward and its backward."""

    def run(model):
        results = []
        for order in orders:
            loss = model(x).sin().sum()
            update(select_parameters(model))
            if order == 1:
                results.append(compute_gradients(loss, model, x))
            else:
                results.append(compute_penalty_gradients(loss, model, x))
        return results

    return run


each_update = pytest.mark.parametrize("update", [add_through_data, step_optimizer])


@each_update
@pytest.mark.parametrize(
    ("pattern", "prepare"), [*((pattern, fuse) for pattern in PATTERNS), ("prelu", fuse_in_place)]
)
def test_bias_update_before_backward_matches_eager(pattern, prepare, update, device):
    run = make_updating_step(make_images(device).requires_grad_(), get_biases, update)
    assert_matches_eager(run, make_model(pattern, device), prepare)


@pytest.mark.parametrize(
    ("pattern", "backend"),
    [
        ("batch-relu", compile_without_inductor),
        ("instance-sum-prelu", compile_without_inductor),
        ("prelu", compile_graph),  # Inductor would eliminate an ordinary clone of the bias
    ],
)
def test_bias_update_before_compiled_backward_matches_eager(pattern, backend, device):
    x = make_images(device).requires_grad_()
    run = make_updating_step(x, get_biases, step_optimizer, orders=[1])
    assert_matches_eager(run, make_model(pattern, device), partial(compile_model, backend=backend))


@each_update
@pytest.mark.parametrize("norm", ["batch", "batch-eval", "group"])
def test_bias_update_before_norm_prelu_backward_matches_eager(norm, update, device):
    run = make_updating_step(make_images(device).requires_grad_(), get_biases, update)
    model = Block(NORMS[norm](), make_prelu()).double().to(device)
    assert_matches_eager(run, model, use_norm_prelu, takes_bias=False)


@each_update
def test_bias_update_before_prelu_op_backward_matches_eager(update, device):
    def use_op(model):
        model.forward_function = lambda m, x: torch.ops.paddle_ops.prelu(
            x, m.act.weight, bias=m.conv.bias
        )
        return model

    model = CustomForwardModel(lambda m, x: m.act(x + m.conv.bias[:, None, None])).to(device)
    run = make_updating_step(make_images(device).requires_grad_(), get_biases, update)
    assert_matches_eager(run, model, use_op)


@each_update
def test_instance_norm_weight_update_before_backward_matches_eager(update, device):
    """PyTorch's instance norm saves a copy of its weight."""
    run = make_updating_step(
        make_images(device).requires_grad_(), lambda m: [m.norm.weight], update
    )
    assert_matches_eager(run, make_model("instance-relu", device))


@each_update
def test_residual_parameter_update_before_backward_matches_eager(update, device):
    model = CustomForwardModel(
        lambda m, x: m.act(m.norm(m.conv(x)) + m.table),
        norm=nn.BatchNorm2d(3),
        table=nn.Parameter(make_images()),
    )
    run = make_updating_step(make_images(device).requires_grad_(), lambda m: [m.table], update)
    assert_matches_eager(run, model.to(device))


@pytest.mark.parametrize(
    ("pattern", "prepare"),
    [
        ("instance-sum-prelu", fuse),
        ("prelu", fuse),
        ("prelu", fuse_in_place),
        ("prelu", convert),
        ("prelu", compile_model),
    ],
)
def test_slope_update_before_backward_under_autocast_keeps_gradients(pattern, prepare, device):
    """PyTorch saves autocast's copy of the slopes, so the update must change no bit."""
    model, x = (
        prepare(make_model(pattern, device).float()),
        make_images(device).float().requires_grad_(),
    )
    results = []
    for update in lambda parameters: None, step_optimizer:
        with torch.autocast(device, torch.bfloat16), profile_kernels() as kernel_calls:
            out = model(x)
        update([model.act.weight])
        results.append(compute_gradients(out.float().sin().sum(), model, x))
        assert kernel_calls.norm_count + kernel_calls.prelu_count
    assert_close(*results, rtol=0, atol=0)


def test_inplace_prelu_backward_uses_forward_slope(device):
    layer = torch_paddle_ops.nn.PReLU(init=0.5, inplace=True).to(device)
    with profile_kernels() as kernel_calls:
        out = layer(torch.tensor([-4.0], device=device))
    layer.weight.data.fill_(2)
    assert kernel_calls.inplace_count == 1
    assert torch.autograd.grad(out.sum(), layer.weight)[0].item() == -4


@pytest.mark.parametrize("pattern", ["batch-relu", "batch-eval-relu", "instance-relu", "sum-prelu"])
def test_norm_kernel_needs_no_parameter_clone(pattern, device):
    model, x = fuse(make_model(pattern, device)), make_images(device)
    model(x)
    with profile_kernels() as kernel_calls:
        model(x)
    assert (kernel_calls.norm_count, kernel_calls.names.count("aten::clone")) == (1, 0)


def test_second_derivative_after_non_leaf_bias_mutation_raises(device):
    x, bias = (
        make_images(device).requires_grad_(),
        make_images(device)[0, :, 0, 0].requires_grad_() * 2,
    )
    out = torch_paddle_ops.functional.group_norm_prelu(x, 1, bias=bias)
    bias.mul_(3)
    with pytest.raises(RuntimeError, match="non-leaf parameter of shape"):
        torch.autograd.grad(out.sin().sum(), x, create_graph=True)


class TensorSubclass(torch.Tensor):
    """It has a `__torch_dispatch__`, and so takes the decomposition."""

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        with no_dispatch():
            return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("norm", "tensor_class"),
    [("batch", torch.Tensor), ("batch-cumulative", torch.Tensor), ("batch", TensorSubclass)],
)
def test_batch_norm_shared_with_norm_prelu_matches_eager(norm, tensor_class, device):
    def run(block):
        out = block.norm(x) + block(x.cos().as_subclass(tensor_class)).as_subclass(torch.Tensor)
        return compute_gradients(out.sin().sum(), block, x), block.state_dict()

    x, block = (
        make_images(device).requires_grad_(),
        Block(NORMS[norm](), make_prelu()).double().to(device),
    )
    expected = run(copy.deepcopy(block))
    with profile_kernels() as kernel_calls:
        assert_close(run(use_norm_prelu(block)), expected)
    assert kernel_calls.norm_count == (tensor_class is torch.Tensor)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize(
    ("pattern", "prepare", "create_graph"),
    [
        *(
            (f"{norm}-relu", fuse, False)
            for norm in ("batch", "batch-cumulative", "instance", "group-per-channel")
        ),
        ("batch-relu", fuse, True),
        ("instance-sum-prelu", fuse, True),
        ("batch-relu", compile_model, False),
    ],
)
def test_cancelled_bias_propagates_nan(pattern, prepare, create_graph, value, device):
    def run(model):
        out = model(x)
        gradients = compute_gradients(
            out, model, x, grad_outputs=grad_output, create_graph=create_graph
        )
        assert out[:, 1].isnan().all() and out[:, ::2].isfinite().all()
        # An infinite channel's mean is infinite or NaN, depending on PyTorch's kernel.
        state = [t.nan_to_num(torch.nan, torch.nan, torch.nan) for t in model.buffers()]
        return out, gradients, state

    x, grad_output, model = (
        make_images(device).requires_grad_(),
        make_images(device),
        make_model(pattern, device),
    )
    model.conv.bias.data[1] = value
    assert_matches_eager(run, model, prepare, equal_nan=True)


@pytest.mark.parametrize("create_graph", [False, True])
def test_cancelled_bias_with_nan_grad_output_matches_eager(create_graph, device):
    def run(model):
        return compute_gradients(
            model(x), model, grad_outputs=grad_output, create_graph=create_graph
        )

    x, grad_output = make_images(device), make_images(device)
    grad_output[0, 1, 2, 3] = torch.nan
    assert_matches_eager(run, make_model("batch", device), equal_nan=True)
