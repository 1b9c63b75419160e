"""The norm's four phases, against the single calls and against the formula in float64."""

import math

import pytest
import torch

from torch_paddle_ops.ops.norm import phases
from torch_paddle_ops.ops.norm.activations import ActivationKind
from torch_paddle_ops.ops.norm.config import NormConfig, NormInputs, RunningStats, make_launch_plan
from torch_paddle_ops.ops.norm.kernels import NATIVE_KERNELS

NORMS = {"batch": {}, "group": {"groups": 3}, "instance": {}}
AFFINE = "weight", "bias"
# The names of the optional inputs, and fields of NormConfig.
VARIANTS = {
    "no parameters": ((), {}),
    "prelu": ((*AFFINE, "alpha", "input_bias", "residual"), {}),
    "single alpha": ((*AFFINE, "single_alpha"), {}),
    "leaky relu": ((*AFFINE, "input_bias"), {"negative_slope": 0.2}),
    "relu": ((*AFFINE, "residual"), {"activation": ActivationKind.RELU}),
    "relu from output": (("residual",), {"activation": ActivationKind.RELU, "saves_output": True}),
    "prelu first": ((*AFFINE, "alpha", "input_bias"), {"activates_first": True}),
    "single alpha first": (("single_alpha",), {"activates_first": True}),
}
MEMORY_FORMATS = [torch.contiguous_format, torch.channels_last]


def make_tensor(device, dtype=torch.float32, memory_format=torch.contiguous_format):
    tensor = torch.randn(5, 12, 9, 11, device=device).to(dtype)
    return tensor.contiguous(memory_format=memory_format)


def make_case(x, kind, variant):
    names, fields = VARIANTS[variant]
    tensors = {name: torch.randn(x.shape[1], device=x.device) for name in names}
    if "residual" in names:
        tensors["residual"] = torch.randn_like(x)
    if "single_alpha" in names:
        tensors["alpha"] = tensors.pop("single_alpha")[:1]
    inputs = NormInputs(x + 2, **tensors)
    config = NormConfig(kind, **NORMS[kind], **fields)
    return inputs, make_launch_plan(inputs, RunningStats(), config)


def make_backward_inputs(grad_output, inputs, output, saved, plan):
    residual = output if plan.config.saves_output else inputs.residual
    output_mask = sum(1 << index for index, tensor in enumerate(inputs) if tensor is not None)
    return phases.BackwardInputs(grad_output, inputs.x, residual, saved, output_mask)


def run_forward_phases(inputs, plan):
    return phases.apply_statistics(inputs, *phases.compute_statistics(inputs, plan), plan)


def run_backward_phases(inputs, plan):
    return phases.apply_gradients(inputs, *phases.reduce_gradients(inputs, plan), plan)


def assert_backward_matches_single_call(inputs, plan):
    *tensors, output_mask, second_grad, scale = inputs
    arguments = plan.config.saves_output, output_mask, *plan.backward_arguments, second_grad, scale
    expected = NormInputs(*NATIVE_KERNELS.backward(*tensors, *arguments))
    assert_identical(run_backward_phases(inputs, plan), expected)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("memory_format", MEMORY_FORMATS, ids=str)
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("kind", NORMS)
def test_phases_match_single_calls_bitwise(kind, variant, memory_format, device):
    for dtype in torch.float16, torch.bfloat16, torch.float32, torch.float64:
        inputs, plan = make_case(make_tensor(device, dtype, memory_format), kind, variant)
        results = run_forward_phases(inputs, plan)
        expected = NATIVE_KERNELS.forward(*inputs, *RunningStats(), True, *plan.forward_arguments)
        assert_identical(results, expected)
        for grad_format in MEMORY_FORMATS:
            grad_output = make_tensor(device, dtype, grad_format)
            backward_inputs = make_backward_inputs(grad_output, inputs, *results, plan)
            assert_backward_matches_single_call(backward_inputs, plan)


@pytest.mark.parametrize("variant", ["leaky relu", "relu"])
def test_backward_phases_match_single_call_with_transposed_grad_output(variant, device):
    """The tensors are large enough for both backends to transpose grad_output."""
    grad_output = torch.randn(6, 32, 40, 40, device=device)
    x = torch.randn_like(grad_output).contiguous(memory_format=torch.channels_last)
    inputs, plan = make_case(x, "batch", variant)
    results = run_forward_phases(inputs, plan)
    backward_inputs = make_backward_inputs(grad_output, inputs, *results, plan)
    assert_backward_matches_single_call(backward_inputs, plan)


@pytest.mark.parametrize("variant", ["prelu", "prelu first"])
@pytest.mark.parametrize("kind", NORMS)
def test_backward_phases_match_single_call_for_every_output_mask(kind, variant, device):
    inputs, plan = make_case(make_tensor(device, torch.bfloat16), kind, variant)
    results = run_forward_phases(inputs, plan)
    all_inputs = make_backward_inputs(torch.randn_like(inputs.x), inputs, *results, plan)
    second_grad_outputs = [None] if plan.config.activates_first else [None, inputs.x.flip(0)]
    for output_mask in {mask & all_inputs.output_mask for mask in range(64)}:
        for second in second_grad_outputs:
            subset = all_inputs._replace(output_mask=output_mask, second_grad_output=second)
            assert_backward_matches_single_call(subset, plan)


def compute_batch_norm_reference(inputs, config):
    x, residual, input_bias, weight, bias, alpha, _ = (
        tensor.view(-1, 1, 1) if tensor is not None and tensor.ndim == 1 else tensor
        for tensor in inputs
    )

    def activate(z):
        slope = 0.0 if config.activation == ActivationKind.RELU else config.negative_slope
        return torch.where(z > 0, z, z * (slope if alpha is None else alpha))

    u = x if input_bias is None else x + input_bias
    u = activate(u) if config.activates_first else u
    variance, mean = torch.var_mean(u, (0, 2, 3), correction=0, keepdim=True)
    z = (u - mean) * (variance + config.eps).rsqrt()
    z = z if weight is None else z * weight + bias
    z = z if residual is None else z + residual
    return z if config.activates_first else activate(z)


@pytest.mark.parametrize("memory_format", MEMORY_FORMATS, ids=str)
@pytest.mark.parametrize("variant", VARIANTS)
def test_unevenly_split_batch_matches_float64(variant, memory_format, device):
    inputs, plan = make_case(make_tensor(device, memory_format=memory_format), "batch", variant)
    inputs.x[0] += 3  # the ranks' means differ
    grad_output = torch.randn_like(inputs.x)
    slices = slice(0, 1), slice(1, 5)
    fractions = torch.tensor([[1 / 5], [4 / 5]], device=device)
    ranks = [
        NormInputs(*(t[rows] if t is not None and t.ndim == 4 else t for t in inputs))
        for rows in slices
    ]

    means, variances = torch.stack([phases.compute_statistics(rank, plan) for rank in ranks], 1)
    mean = (fractions * means).sum(0)
    variance = (fractions * (variances + (means - mean) ** 2)).sum(0)
    outputs, backward_inputs = [], []
    for rank, rows in zip(ranks, slices, strict=True):
        output, saved = phases.apply_statistics(rank, mean, variance, plan)
        outputs.append(output)
        backward_inputs.append(make_backward_inputs(grad_output[rows], rank, output, saved, plan))
    reductions = [phases.reduce_gradients(rank, plan) for rank in backward_inputs]
    coefficients = (fractions * torch.stack([local for _, local in reductions], 1)).sum(1)
    gradients = [
        phases.apply_gradients(rank, grad_inputs, coefficients, plan)
        for rank, (grad_inputs, _) in zip(backward_inputs, reductions, strict=True)
    ]

    leaves = NormInputs(*(t if t is None else t.double().requires_grad_() for t in inputs))
    expected = compute_batch_norm_reference(leaves, plan.config)
    expected.backward(grad_output.double())
    torch.testing.assert_close(torch.cat(outputs).double(), expected, rtol=1e-5, atol=1e-5)
    for leaf, by_rank in zip(leaves, zip(*gradients, strict=True), strict=True):
        if leaf is not None:
            actual, tolerance = (
                (torch.cat(by_rank), 1e-5) if leaf.ndim == 4 else (sum(by_rank), 2e-4)
            )
            torch.testing.assert_close(actual.double(), leaf.grad, rtol=1e-5, atol=tolerance)


@pytest.mark.parametrize("value", [math.inf, math.nan])
@pytest.mark.parametrize("kind", ["batch", "instance"])
def test_apply_propagates_non_finite_input_bias(kind, value, device):
    inputs, plan = make_case(make_tensor(device), kind, "leaky relu")
    mean, variance = phases.compute_statistics(inputs._replace(input_bias=None), plan)
    inputs.input_bias[3] = value
    output, _ = phases.apply_statistics(inputs, mean, variance, plan)
    expected = torch.zeros_like(output, dtype=torch.bool)
    expected[:, 3] = True
    assert torch.equal(output.isnan(), expected)


def test_phases_reject_invalid_arguments(device):
    inputs, plan = make_case(make_tensor(device), "group", "prelu")
    mean, variance = phases.compute_statistics(inputs, plan)
    results = phases.apply_statistics(inputs, mean, variance, plan)
    backward_inputs = make_backward_inputs(inputs.x, inputs, *results, plan)
    grad_inputs, coefficients = phases.reduce_gradients(backward_inputs, plan)
    with pytest.raises(RuntimeError, match=r"variance has shape \[14\]; expected \[15\]"):
        phases.apply_statistics(inputs, mean, variance[1:], plan)
    with pytest.raises(RuntimeError, match=r"the dtype of mean is float64; expected .* float32"):
        phases.apply_statistics(inputs, mean.double(), variance, plan)
    with pytest.raises(RuntimeError, match=r"mean_coefficients has shape \[14\]; expected \[15\]"):
        phases.apply_gradients(backward_inputs, grad_inputs, coefficients[:, 1:], plan)
    with pytest.raises(RuntimeError, match="grad_residual is None; expected a tensor"):
        two_grads = backward_inputs._replace(second_grad_output=inputs.x)
        phases.apply_gradients(two_grads, NormInputs(None), coefficients, plan)
    plan.config = plan.config._replace(activation=99)
    with pytest.raises(RuntimeError, match="activation is 99; expected 0 to"):
        phases.compute_statistics(inputs, plan)
