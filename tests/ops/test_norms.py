"""The norms as operators, functions and a layer: state, derivatives, errors and tooling."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import func
from torch import nn as tnn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.support import reference
from tests.support.exporting import check_onnx_export, reload_script_module
from tests.support.fused import randomize_state
from tests.support.marks import needs_torchscript
from tests.support.norm_reference import compute_reference_norm
from tests.support.reference import assert_kernels_called, ops
from tests.support.samples import compute_output_and_gradients, run_model
from tests.support.tensors import make_channels_last_view
from torch_paddle_ops import functional as F
from torch_paddle_ops import nn


def randomize_model(model, device, dtype=torch.float64):
    return randomize_state(model, low=0.3).to(device, dtype)


def run_unfused(layer, x, residual=None):
    out = layer.norm(x) if residual is None else layer.norm(x) + residual
    return out if layer.activation is None else layer.activation(out)


def set_attributes(module, **attributes):
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


INPUT_SHAPE = (3, 4, 5, 4)
NORMS = {
    "batch": (lambda: tnn.BatchNorm2d(4, 1e-2, 0.3), INPUT_SHAPE),
    "rank 2": (lambda: tnn.BatchNorm1d(4), (6, 4)),
    "rank 5": (lambda: tnn.BatchNorm3d(4, affine=False), (2, 4, 2, 3, 2)),
    "cumulative": (lambda: tnn.BatchNorm2d(4, momentum=None), INPUT_SHAPE),
    "untracked": (lambda: tnn.BatchNorm2d(4, track_running_stats=False), INPUT_SHAPE),
    "tracking turned off": (
        lambda: set_attributes(tnn.BatchNorm2d(4), track_running_stats=False),
        INPUT_SHAPE,
    ),
    "no counter": (
        lambda: set_attributes(tnn.BatchNorm2d(4, momentum=None), num_batches_tracked=None),
        INPUT_SHAPE,
    ),
    "only a counter": (
        lambda: set_attributes(tnn.BatchNorm2d(4), running_mean=None, running_var=None),
        INPUT_SHAPE,
    ),
    "instance": (lambda: tnn.InstanceNorm2d(4), INPUT_SHAPE),
    "tracked instance": (lambda: tnn.InstanceNorm1d(4, 1e-3, 0.2, True, True), (3, 4, 7)),
    "instance, no momentum": (
        lambda: tnn.InstanceNorm3d(4, 1e-3, None, True, True),
        (*INPUT_SHAPE, 2),
    ),
    "unbatched": (lambda: tnn.InstanceNorm2d(4, 1e-3, 0.2, True, True), (4, 4, 5)),
    "group": (lambda: tnn.GroupNorm(2, 4, 1e-2), INPUT_SHAPE),
    "one group": (lambda: tnn.GroupNorm(1, 4, affine=False), (3, 4)),
}
ACTIVATIONS = [
    lambda: None,
    lambda: tnn.PReLU(),
    lambda: tnn.PReLU(4),
    lambda: nn.PReLU(4, inplace=True),
    lambda: tnn.ReLU(inplace=True),
    lambda: tnn.LeakyReLU(0.2),
    lambda: tnn.SiLU(inplace=True),
]


@pytest.mark.parametrize(("norm", "shape"), NORMS.values(), ids=NORMS)
@pytest.mark.parametrize("dispatch_path", ["kernels", "decomposition"])
def test_norm_layer_matches_unfused_children(norm, shape, dispatch_path, device):
    """Uses well-conditioned float64 data in one layout, for which PyTorch's norms are correct."""
    for activation in ACTIVATIONS:
        layer = randomize_model(nn.NormPReLU(norm(), activation()), device)
        reference_layer, call = (
            copy.deepcopy(layer),
            layer if dispatch_path == "kernels" else reference.force_decomposition(layer),
        )
        for training, count in (True, 1), (True, 2), (False, 1), (True, 1), (False, 2):
            inputs = [
                *torch.randn(count, *shape, device=device, dtype=torch.float64).requires_grad_()
            ]
            layer.train(training), reference_layer.train(training)
            with assert_kernels_called(
                *["norm_forward", "norm_backward"] * (dispatch_path == "kernels")
            ) as recorder:
                actual = compute_output_and_gradients(call, inputs, layer.parameters())
            assert not [name for name in recorder.names if "aten::" in name and "norm" in name]
            expected = compute_output_and_gradients(
                lambda *arguments, reference_layer=reference_layer: run_unfused(
                    reference_layer, *arguments
                ),
                inputs,
                reference_layer.parameters(),
            )
            assert_close(actual, expected)
            assert_close(layer.state_dict(), reference_layer.state_dict())


def test_norm_layer_calls_one_kernel_per_pass(device):
    layer = nn.NormPReLU(tnn.BatchNorm2d(4), tnn.PReLU(4)).to(device)
    x, grad_output = (
        torch.randn(INPUT_SHAPE, device=device, requires_grad=True),
        torch.ones(INPUT_SHAPE, device=device),
    )
    with assert_kernels_called() as recorder:
        torch.autograd.grad(layer(x, x), [x, *layer.parameters()], grad_output)
    op_names = [name for name in recorder.names if name not in ("aten::detach", "aten::add.Tensor")]
    assert op_names == ["paddle_ops::norm_forward", "paddle_ops::norm_backward"]


def test_norm_layer_with_frozen_norm_keeps_state(device):
    layer = randomize_model(nn.NormPReLU(tnn.BatchNorm2d(4), tnn.PReLU(4)), device)
    layer.norm.eval().requires_grad_(False)
    before = copy.deepcopy(layer.state_dict())
    x = torch.randn(INPUT_SHAPE, device=device, dtype=torch.float64, requires_grad=True)
    assert_close(
        compute_output_and_gradients(layer, [x], [layer.activation.weight]),
        compute_output_and_gradients(
            lambda x: run_unfused(layer, x), [x], [layer.activation.weight]
        ),
    )
    assert_close(layer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["batch", "cumulative", "tracked instance", "group"])
def test_norm_layer_with_empty_batch_keeps_running_stats(name, device):
    norm, shape = NORMS[name]
    layer = randomize_model(nn.NormPReLU(norm(), tnn.PReLU(4)), device, torch.float32)
    expected = copy.deepcopy(layer.state_dict())
    if isinstance(layer.norm, tnn.BatchNorm2d):
        expected["norm.num_batches_tracked"] += 1
    out, *gradients = run_model(layer, torch.ones(0, *shape[1:], device=device))
    assert out.shape == (0, *shape[1:])
    assert not any(grad.any() for grad in gradients)
    assert_close(layer.state_dict(), expected, rtol=0, atol=0)


class DoublingBatchNorm(tnn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) * 2


def add_forward_hook(module):
    module.register_forward_hook(lambda _module, _inputs, out: out + 1)
    return module


def wrap_forward(module):
    return set_attributes(module, forward=lambda x: type(module).forward(module, x) + 1)


def add_backward_hook(module):
    module.register_full_backward_hook(lambda _module, gradients, _: (gradients[0] * 2,))
    return module


UNSUPPORTED_CHILDREN = {
    "subclass": lambda: (DoublingBatchNorm(4), tnn.PReLU(4)),
    "layer norm": lambda: (tnn.LayerNorm(4), tnn.PReLU(4)),
    "synchronised": lambda: (tnn.SyncBatchNorm(4), tnn.PReLU(4)),
    "hooked norm": lambda: (add_forward_hook(tnn.BatchNorm2d(4)), tnn.ReLU()),
    "wrapped norm": lambda: (wrap_forward(tnn.GroupNorm(2, 4)), None),
    "backward hook": lambda: (add_backward_hook(tnn.BatchNorm2d(4)), tnn.ReLU()),
    "gelu": lambda: (tnn.BatchNorm2d(4), tnn.GELU()),
    "hooked prelu": lambda: (tnn.BatchNorm2d(4), add_forward_hook(tnn.PReLU(4))),
    "slopes along the last axis": lambda: (tnn.BatchNorm2d(4), nn.PReLU(4, data_format="NHWC")),
    "per-element slopes": lambda: (tnn.BatchNorm2d(4), nn.PReLU(INPUT_SHAPE[1:])),
}


@pytest.mark.parametrize("children", UNSUPPORTED_CHILDREN.values(), ids=UNSUPPORTED_CHILDREN)
def test_norm_layer_with_unsupported_children_calls_them(children, device):
    layer = randomize_model(nn.NormPReLU(*children()), device)
    inputs = [*torch.randn(2, *INPUT_SHAPE, device=device, dtype=torch.float64).requires_grad_()]
    assert_close(
        compute_output_and_gradients(layer, inputs, layer.parameters()),
        compute_output_and_gradients(lambda *a: run_unfused(layer, *a), inputs, layer.parameters()),
    )


def test_norm_layer_with_global_hook_calls_children():
    layer, called_modules = nn.NormPReLU(tnn.BatchNorm2d(4), tnn.ReLU()), []
    with tnn.modules.module.register_module_forward_hook(
        lambda module, *_: called_modules.append(module)
    ):
        layer(torch.randn(INPUT_SHAPE))
    assert called_modules == [layer.norm, layer.activation, layer]


def test_convert_sync_batchnorm_keeps_activation():
    layer = tnn.SyncBatchNorm.convert_sync_batchnorm(nn.NormPReLU(tnn.BatchNorm2d(4), tnn.ReLU()))
    assert type(layer.norm) is tnn.SyncBatchNorm
    with assert_kernels_called() as recorder:
        assert layer(torch.randn(INPUT_SHAPE)).min() == 0
    assert not recorder.has_called("norm")


@pytest.mark.parametrize("half_dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["batch", "tracked instance", "group"])
def test_norm_layer_under_autocast_is_unchanged(name, half_dtype, device):
    norm, shape = NORMS[name]
    layer = randomize_model(nn.NormPReLU(norm(), tnn.PReLU(4)), device, torch.float32)
    for call in layer, reference.force_decomposition(layer):
        for dtype in half_dtype, torch.float32:
            x = torch.randn(shape, device=device, dtype=dtype)
            with torch.autocast(device, half_dtype):
                actual = run_model(layer, x, call)
            assert actual[0].dtype == dtype
            assert_close(actual, run_model(layer, x, call), rtol=0, atol=0)


def make_running_stats(device, dtype=torch.float64):
    return [torch.rand(4, device=device, dtype=dtype) + 0.5 for _ in range(2)]


def run_training_norm(x, mean, variance):
    return F.batch_norm_prelu(x, mean, variance, training=True)


def run_torch_training_norm(x, mean, variance):
    return tnn.functional.batch_norm(x, mean, variance, training=True)


EXECUTION_MODES = {
    "eager": lambda f, x, *state: f(x, *state),
    "requires_grad": lambda f, x, *state: f(x.clone().requires_grad_(), *state),
    "inference": lambda f, x, *state: torch.inference_mode()(f)(x, *state),
    "compiled": lambda f, x, *s: torch.compile(f, backend="aot_eager", fullgraph=True)(x, *s),
    "functionalized": lambda f, x, *state: func.functionalize(f)(x, *state),
    "grad": lambda f, x, *state: func.grad(lambda *a: f(*a).sin().sum())(x, *state),
    "captured by grad": lambda f, x, *state: func.grad(lambda x: f(x, *state).sin().sum())(x),
    "captured by jvp": lambda f, x, *state: func.jvp(lambda x: f(x, *state), (x,), (x.cos(),)),
    "vmap": lambda f, x, *state: func.vmap(f)(x[None], *(t[None] for t in state))[0],
}


@pytest.mark.parametrize("name", EXECUTION_MODES)
def test_batch_norm_in_training_updates_running_stats(name, device):
    x, state = (
        torch.randn(INPUT_SHAPE, device=device, dtype=torch.float64),
        make_running_stats(device),
    )
    expected = [t.clone() for t in state]
    run_torch_training_norm(x, *expected)
    actual = EXECUTION_MODES[name](run_training_norm, x, *state)
    assert_close(state, expected)
    assert not any(t.requires_grad for t in state)
    assert_close(
        actual,
        EXECUTION_MODES[name](lambda x, *_: compute_reference_norm(x, *[None] * 5), x, *state),
    )


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("training", [True, False])
def test_norm_layer_buffer_versions_match_torch(training, momentum, device):
    norm = tnn.BatchNorm2d(4, momentum=momentum).to(device).train(training)
    layer, x = nn.NormPReLU(copy.deepcopy(norm)), torch.randn(INPUT_SHAPE, device=device)
    increments = []
    for module in layer, norm:
        before = [t._version for t in module.buffers()]
        module(x)
        increments.append(
            [t._version - old for t, old in zip(module.buffers(), before, strict=True)]
        )
    assert increments[0] == increments[1] == [0, 0, training]


def test_batch_norm_under_vmap_with_unbatched_stats_raises(device):
    x, state = (
        torch.randn(2, *INPUT_SHAPE, device=device),
        make_running_stats(device, torch.float32),
    )
    before = [t.clone() for t in state]
    with pytest.raises(RuntimeError):
        func.vmap(lambda x: run_training_norm(x, *state))(x)
    assert_close(state, before, rtol=0, atol=0)


@pytest.mark.parametrize("dispatch_path", ["kernels", "differentiable", "decomposition"])
def test_batch_norm_backward_uses_forward_statistics(dispatch_path, device):
    x = torch.randn(INPUT_SHAPE, device=device, dtype=torch.float64, requires_grad=True)
    state, weight = make_running_stats(device), make_running_stats(device)[0].requires_grad_()
    exact = compute_reference_norm(
        x, None, None, weight, None, None, statistics=[t.clone() for t in state]
    )
    call = (
        reference.force_decomposition(F.batch_norm_prelu)
        if dispatch_path == "decomposition"
        else F.batch_norm_prelu
    )
    out = call(x, *state, weight)
    run_training_norm(x.detach() * 9 + 5, *state)
    actual = torch.autograd.grad(
        out, [x, weight], x, create_graph=dispatch_path == "differentiable"
    )
    assert_close(actual, torch.autograd.grad(exact, [x, weight], x))


@pytest.mark.parametrize(
    ("kind", "groups", "training", "activates_first"),
    [
        ("batch", 0, True, False),
        ("batch", 0, False, False),
        ("batch", 0, True, True),
        ("group", 2, True, False),
        ("group", 4, True, False),
        ("group", 1, True, True),
    ],
)
def test_norm_derivatives_to_fourth_order_match_reference(
    kind, groups, training, activates_first, device
):
    shapes = [INPUT_SHAPE, None if activates_first else INPUT_SHAPE, *[(4,)] * 4]
    operands = [
        s and torch.randn(s, device=device, dtype=torch.float64).requires_grad_() for s in shapes
    ]
    state = [None, None] if training else make_running_stats(device)
    config = kind, groups, training, 1e-5, 1.0, False, activates_first, None
    leaves = [t for t in operands if t is not None]

    def generate_derivatives(value):
        for _ in range(4):
            gradients = torch.autograd.grad(value.sin().mean(), leaves, create_graph=True)
            yield gradients
            value = torch.cat([grad.flatten() + 0.5 for grad in gradients]) / 4

    out = ops.norm_chain(*operands, *state, None, 0.1, *config)
    exact = compute_reference_norm(
        *operands, groups, None if training else state, activates_first=activates_first
    )
    assert_close(
        list(generate_derivatives(out)), list(generate_derivatives(exact)), rtol=1e-7, atol=1e-12
    )


@pytest.mark.parametrize("activation", [None, tnn.PReLU(4), tnn.ReLU()], ids=str)
@pytest.mark.parametrize("name", ["batch", "group"])
def test_norm_layer_saves_residual_only_with_activation(name, activation, device):
    layer = nn.NormPReLU(NORMS[name][0](), activation).to(device)
    x, residual = (torch.randn(INPUT_SHAPE, device=device, requires_grad=True) for _ in range(2))
    out = layer(x, residual)
    saved_pointers = [
        t.data_ptr() for t in out.grad_fn.saved_tensors if t is not None and t.dim() == 4
    ]
    assert saved_pointers == [t.data_ptr() for t in ([x, residual] if activation else [x])]
    out.mul_(2).sum().backward()  # this would raise if the output were saved
    assert residual.grad.max() == 2


def test_norm_backward_after_input_bias_mutation_is_unchanged(device):
    x, input_bias = (torch.randn(s, device=device, requires_grad=True) for s in (INPUT_SHAPE, (4,)))
    config = "batch", 0, True, 1e-5, 0.1, False, False, None
    out = ops.norm_chain(x, None, input_bias, *[None] * 6, 0.1, *config)
    expected = torch.autograd.grad(out, [x, input_bias], x, retain_graph=True)
    input_bias.detach().fill_(torch.nan)
    assert_close(torch.autograd.grad(out, [x, input_bias], x), expected, rtol=0, atol=0)


def call_batch_norm(t, x=(2, 3, 4), training=True, eps=1e-5, **arguments):
    arguments = {"running_mean": t.mean, "running_var": t.variance, **arguments}
    return F.batch_norm_prelu(
        t(*x) if type(x) is tuple else x, **arguments, training=training, eps=eps
    )


def call_norm_layer(norm, t, *shapes):
    if getattr(norm, "running_mean", None) is not None:
        norm.running_mean, norm.running_var, norm.num_batches_tracked = (
            t.mean,
            t.variance,
            t.num_batches_tracked,
        )
    norm.weight = norm.bias = None
    return nn.NormPReLU(norm)(*(t(*shape) for shape in shapes))


INVALID_CALLS = [
    (
        lambda t: call_batch_norm(t, (3,)),
        RuntimeError,
        r"batch_norm_prelu: x has shape \[3\]; .* 2 axes",
    ),
    (lambda t: call_batch_norm(t, t(2, 3).long()), RuntimeError, "x has dtype torch.int64"),
    (
        lambda t: call_batch_norm(t, (1, 3, 1)),
        ValueError,
        "more than 1 value per channel when training",
    ),
    (
        lambda t: call_batch_norm(t, (2, 4)),
        RuntimeError,
        r"running_mean has shape \[3\] and x \[2, 4\]",
    ),
    (lambda t: call_batch_norm(t, running_var=t(4)), RuntimeError, r"running_var has shape \[4\]"),
    (lambda t: call_batch_norm(t, running_var=t(3).int()), RuntimeError, "running_var has dtype"),
    (lambda t: call_batch_norm(t, running_var=None), ValueError, "only running_mean is given"),
    (
        lambda t: call_batch_norm(t, training=False, running_var=None),
        RuntimeError,
        "running_var must be defined in evaluation mode",
    ),
    (
        lambda t: call_batch_norm(t, running_var=t(3).requires_grad_()),
        RuntimeError,
        "not differentiable",
    ),
    (
        lambda t: call_batch_norm(t, weight=t(1)),
        RuntimeError,
        r"weight has shape \[1\].*for each channel",
    ),
    (lambda t: call_batch_norm(t, bias=t(3, 1)), RuntimeError, r"bias has shape \[3, 1\]"),
    (
        lambda t: call_batch_norm(t, alpha=t(4)),
        RuntimeError,
        r"alpha has shape \[4\].*or one in all",
    ),
    (
        lambda t: call_batch_norm(t, residual=t(1, 3, 4)),
        RuntimeError,
        "residual has shape.*the same shape",
    ),
    (lambda t: call_batch_norm(t, alpha=t(3).to("meta")), RuntimeError, "alpha is on device meta"),
    (lambda t: call_batch_norm(t, eps=0.0), ValueError, "eps is 0.0; expected a positive number"),
    (
        lambda t: call_batch_norm(t, training=False, eps=-1.0),
        ValueError,
        "eps is -1.0; expected 0 or more",
    ),
    (lambda t: call_batch_norm(t, momentum=None), (TypeError, RuntimeError), "momentum"),
    (lambda t: call_batch_norm(t, momentum="0.1"), (TypeError, RuntimeError), "momentum"),
    (lambda t: F.group_norm_prelu(t(2, 3), 2), RuntimeError, "group_norm_prelu: groups is 2 .* 3"),
    (lambda t: F.group_norm_prelu(t(2, 3), 0), RuntimeError, "groups is 0"),
    (lambda t: F.group_norm_prelu(t(1, 3), 3), ValueError, "more than 1 value per group"),
    (lambda t: call_norm_layer(tnn.BatchNorm2d(3), t, (2, 3, 4)), ValueError, "expected 4D input"),
    (
        lambda t: call_norm_layer(tnn.BatchNorm1d(3), t, (2, 3), (3,)),
        RuntimeError,
        "residual has shape",
    ),
    (
        lambda t: call_norm_layer(tnn.InstanceNorm1d(3), t, (2, 3, 1)),
        ValueError,
        "1 spatial element",
    ),
    (
        lambda t: call_norm_layer(tnn.InstanceNorm1d(3, affine=True), t, (2, 4, 5)),
        ValueError,
        "to match num_features",
    ),
    (lambda t: nn.NormPReLU(tnn.BatchNorm1d), TypeError, "NormPReLU: norm is <class"),
    (lambda t: nn.NormPReLU(tnn.BatchNorm1d(3), "relu"), TypeError, "activation is 'relu'"),
]


@pytest.mark.parametrize(
    ("call", "error", "message"), INVALID_CALLS, ids=[c[2][:30] for c in INVALID_CALLS]
)
def test_norm_with_invalid_arguments_raises_without_mutation(call, error, message, device):
    def check_call():
        def make_tensor(*shape):
            return torch.ones(shape, device=device)

        state = make_tensor.mean, make_tensor.variance, make_tensor.num_batches_tracked = (
            make_tensor(3) * 2,
            make_tensor(3) * 2,
            make_tensor().long() * 2,
        )
        with pytest.raises(error, match=message):
            call(make_tensor)
        return state

    assert all((t == 2).all() and t._version == 0 for t in check_call())
    with FakeTensorMode():
        check_call()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_batch_norm_with_overlapping_running_var_raises_without_mutation(dtype, device):
    x = torch.randn(INPUT_SHAPE, device=device)
    mean, variance = (torch.ones(n, device=device, dtype=dtype).expand(4) for n in (4, 1))
    for call in run_training_norm, reference.force_decomposition(run_training_norm):
        with pytest.raises(RuntimeError, match="overlap"):
            call(x, mean, variance)
    assert mean.tolist() == variance.tolist() == [1] * 4


def test_norm_layer_with_inference_input_raises_without_mutation(device):
    layer = nn.NormPReLU(tnn.BatchNorm2d(4)).to(device)
    before = copy.deepcopy(layer.state_dict())
    with torch.inference_mode():
        x = torch.randn(INPUT_SHAPE, device=device)
    with pytest.raises(RuntimeError, match="cannot be saved for backward"):
        layer(x)
    assert_close(layer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["batch", "group"])
def test_norm_layer_under_checkpoint_or_layout_hook_keeps_gradients(name, device):
    layer = randomize_model(nn.NormPReLU(NORMS[name][0](), tnn.PReLU(4)), device)
    x = make_channels_last_view(torch.randn(INPUT_SHAPE, device=device, dtype=torch.float64))
    expected = run_model(layer, x)
    assert_close(run_model(layer, x, lambda x: checkpoint(layer, x, use_reentrant=False)), expected)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
        assert_close(run_model(layer, x), expected)


def test_norm_layer_supports_meta_device_and_pickle(device):
    with torch.device("meta"):
        layer = nn.NormPReLU(tnn.BatchNorm2d(4), tnn.PReLU(4))
        assert layer(torch.empty(INPUT_SHAPE)).shape == INPUT_SHAPE
    layer = randomize_model(layer.to_empty(device=device), device)
    x = torch.randn(INPUT_SHAPE, device=device, dtype=torch.float64)
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), layer(x))


class AllNormsModel(tnn.Module):
    """For inputs of shape [N, 4, 5, 4]."""

    def __init__(self):
        super().__init__()
        self.batch = nn.NormPReLU(tnn.BatchNorm2d(4), tnn.PReLU(4))
        self.cumulative = nn.NormPReLU(tnn.BatchNorm2d(4, momentum=None), tnn.LeakyReLU(0.3))
        self.instance = nn.NormPReLU(tnn.InstanceNorm2d(4, track_running_stats=True))
        self.group = nn.NormPReLU(tnn.GroupNorm(2, 4), tnn.ReLU())
        self.direct, self.prelu = tnn.BatchNorm2d(4), tnn.PReLU()

    def forward(self, x):
        y = self.group(self.instance(self.cumulative(self.batch(x), x)), x)
        y = F.group_norm_prelu(y, 1, self.direct.weight, alpha=self.prelu.weight, residual=x)
        mean, variance = self.direct.running_mean, self.direct.running_var
        return F.batch_norm_prelu(y, mean, variance, None, self.direct.bias, self.training)


def make_exporter(strict):
    def export_model(model, x):
        batch = {0: torch.export.Dim("n", min=2, max=64)}
        program = torch.export.export(model, (x,), dynamic_shapes=(batch,), strict=strict)
        program = program.run_decompositions()
        assert "paddle_ops" not in program.graph_module.code
        return program.module()

    return export_model


def trace_model(model, x):
    with warnings.catch_warnings():
        warnings.simplefilter("error", torch.jit.TracerWarning)
        module = reload_script_module(torch.jit.trace(model, x, check_trace=False))
    assert "paddle_ops::" not in str(module.inlined_graph)
    return module


def make_compiler(**options):
    def prepare(model, _):
        torch.compiler.reset()
        model.compile(fullgraph=True, **options)
        return model

    return prepare


TOOLS = [
    pytest.param(make_compiler(backend="aot_eager", dynamic=True), id="compile dynamic"),
    pytest.param(make_exporter(strict=False), id="export"),
    pytest.param(make_exporter(strict=True), id="strict export"),
    pytest.param(lambda model, _: torch.fx.symbolic_trace(model), id="fx"),
    pytest.param(trace_model, id="trace", marks=needs_torchscript),
    pytest.param(
        lambda m, _: reload_script_module(torch.jit.script(m)), id="script", marks=needs_torchscript
    ),
]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("prepare", TOOLS)
def test_norms_under_tracers_keep_outputs_gradients_and_state(prepare, training, device):
    model = randomize_model(AllNormsModel(), device).train(training)
    prepared = prepare(
        copy.deepcopy(model), torch.randn(INPUT_SHAPE, device=device, dtype=torch.float64)
    )
    prepared.load_state_dict(model.state_dict(), strict=False)  # a tool may drop unused buffers
    for size in 6, 7:
        x = torch.randn(
            size, *INPUT_SHAPE[1:], device=device, dtype=torch.float64, requires_grad=True
        )
        actual, expected = (
            compute_output_and_gradients(m, [x], [p for _, p in sorted(m.named_parameters())])
            for m in (prepared, model)
        )
        assert_close(actual, expected)
        for name, value in prepared.state_dict().items():
            assert_close(value, model.state_dict()[name], msg=name)


def test_norm_layer_under_inductor_is_numerically_stable(device):
    torch.compiler.reset()
    layer = nn.NormPReLU(tnn.BatchNorm2d(4), tnn.PReLU(4)).to(device)
    reference_layer, call = copy.deepcopy(layer), torch.compile(layer, fullgraph=True)
    x = make_channels_last_view(100 + 0.1 * torch.randn(8, 4, 50, 50, device=device))
    x[:, 0] = 12_345_678
    out = call(x)
    assert out.stride() == x.stride()
    assert not out[:, 0].any()
    assert_close(
        out.double(), compute_reference_norm(x.double(), *[None] * 5, slope=0.25), rtol=0, atol=3e-4
    )
    reference_layer(x)
    assert_close(layer.state_dict(), reference_layer.state_dict())


@pytest.mark.parametrize("dynamo", [True, False])
def test_norms_export_to_onnx(dynamo, tmp_path):
    model = randomize_model(AllNormsModel(), "cpu", torch.float32)
    check_onnx_export(model, torch.randn(INPUT_SHAPE), dynamo, str(tmp_path / "model.onnx"))


def test_norm_ops_pass_opcheck(device):
    def make_tensor(*shape, grad=True):
        return (torch.rand(shape, device=device).double() + 0.5).requires_grad_(grad)

    def make_state():
        return make_tensor(4, grad=False), make_tensor(4, grad=False)

    counter, config = torch.tensor(3, device=device), (0, True, 1e-5, 1.0, True, False, None)
    for op, args in [
        (
            ops.batch_norm_prelu,
            (
                make_tensor(*INPUT_SHAPE),
                *make_state(),
                make_tensor(4),
                make_tensor(4),
                True,
                0.1,
                1e-5,
                make_tensor(4),
            ),
        ),
        (
            ops.batch_norm_prelu,
            (
                make_tensor(6, 4),
                *make_state(),
                None,
                None,
                False,
                0.1,
                1e-5,
                make_tensor(1),
                make_tensor(6, 4),
            ),
        ),
        (
            ops.group_norm_prelu,
            (
                make_channels_last_view(make_tensor(*INPUT_SHAPE)).detach(),
                2,
                make_tensor(4),
                None,
                1e-5,
                make_tensor(4),
            ),
        ),
        (
            ops.norm_chain,
            (
                make_tensor(6, 4),
                None,
                make_tensor(4),
                *[None] * 3,
                *make_state(),
                counter,
                None,
                "batch",
                *config,
            ),
        ),
    ]:
        assert set(torch.library.opcheck(op.default, args).values()) == {"SUCCESS"}
