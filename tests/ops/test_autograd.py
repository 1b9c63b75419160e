"""Derivatives of every order and mode, compared with PyTorch's ops."""

import itertools

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

from tests.support.reference import assert_kernels_called, ops
from tests.support.samples import (
    AllLayersModel,
    compute_output_and_gradients,
    each_sample,
    run_model,
)


@each_sample
def test_op_in_eager_mode_calls_kernels_and_matches_reference(sample, device):
    inputs = sample.make_inputs(device)
    with assert_kernels_called() as recorder:
        actual = compute_output_and_gradients(sample.custom_op, inputs)
    custom_op_names = [name for name in recorder.names if name.startswith("paddle_ops::")]
    assert custom_op_names[0].startswith(f"paddle_ops::{sample.kernel}")
    assert custom_op_names[-1].endswith("_backward")
    assert_close(actual, compute_output_and_gradients(sample.reference_function, inputs))


@each_sample
def test_op_passes_gradcheck(sample, device):
    inputs = sample.make_inputs(device)
    assert gradcheck(sample.custom_op, inputs, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(sample.custom_op, inputs, check_fwd_over_rev=True, check_batched_grad=True)


def make_loss(f):
    return lambda *args: f(*args).sin().sum()


def get_argnums(args):
    return tuple(range(len(args)))


def make_batches(args):
    """No operand has a dimension of size 7, so a misplaced batch axis cannot broadcast."""
    return [torch.stack([a * (1 + k / 10) for k in range(7)]) for a in args]


TRANSFORMS = {
    "grad": lambda f, a: func.grad(make_loss(f), get_argnums(a))(*a),
    "jvp": lambda f, a: func.jvp(f, tuple(a), tuple(t.cos() for t in a)),
    "jacfwd": lambda f, a: func.jacfwd(f, get_argnums(a))(*a),
    "hessian": lambda f, a: func.hessian(make_loss(f), get_argnums(a))(*a),
    "jacfwd twice": lambda f, a: func.jacfwd(func.jacfwd(make_loss(f)))(*a),
    "functionalize": lambda f, a: func.functionalize(f)(*a),
}


@each_sample
@pytest.mark.parametrize("name", TRANSFORMS)
def test_op_under_func_transform_matches_reference(name, sample, device):
    inputs = sample.make_inputs(device, requires_grad=False)
    assert_close(
        TRANSFORMS[name](sample.custom_op, inputs),
        TRANSFORMS[name](sample.reference_function, inputs),
    )


@each_sample
def test_vmap_with_any_batched_subset_matches_loop(sample, device, request):
    unbatched = sample.make_inputs(device, requires_grad=False)
    for dims in list(itertools.product([0, None], repeat=len(unbatched)))[:-1]:
        inputs = [
            t if d is None else make_batches([t])[0] for t, d in zip(unbatched, dims, strict=True)
        ]
        batched = func.vmap(sample.custom_op, dims)
        if "lerp_" in request.node.name and dims[0] is None:
            # Like Tensor.lerp_, because x is not batched.
            with pytest.raises(RuntimeError, match="vmap"):
                batched(*inputs)
            continue

        def run_in_loop(*args, function=sample.reference_function, dims=dims):
            pairs = list(zip(args, dims, strict=True))
            results = [function(*(t if d is None else t[k] for t, d in pairs)) for k in range(7)]
            return tree_map(lambda *parts: torch.stack(parts), *results)

        custom_op, reference_function = (
            func.grad(make_loss(f), get_argnums(unbatched))
            for f in (sample.custom_op, sample.reference_function)
        )
        assert_close(
            func.vmap(custom_op, dims)(*inputs), run_in_loop(*inputs, function=reference_function)
        )
        leaves = [t.detach().requires_grad_() for t in inputs]
        assert_close(
            compute_output_and_gradients(batched, leaves),
            compute_output_and_gradients(run_in_loop, leaves),
        )


@each_sample
def test_backward_with_sparse_grad_output_matches_reference(sample, device):
    """An embedding with sparse=True produces a sparse grad_output."""
    inputs = sample.make_inputs(device)
    out, expected_out = sample.custom_op(*inputs), sample.reference_function(*inputs)
    grad_output = torch.randn_like(out).relu()
    actual = torch.autograd.grad(out, inputs, grad_output.to_sparse(min(grad_output.dim(), 1)))
    assert_close(actual, torch.autograd.grad(expected_out, inputs, grad_output))


@each_sample
def test_backward_with_dual_or_batched_grad_output_matches_reference(sample, device):
    inputs = sample.make_inputs(device)
    out, expected_out = sample.custom_op(*inputs), sample.reference_function(*inputs)
    grad_output, tangent = torch.randn_like(out), torch.randn_like(out)

    def compute_vjp(result, grad_output, **options):
        return torch.autograd.grad(result, inputs, grad_output, retain_graph=True, **options)

    with forward_ad.dual_level():
        tangents = [
            forward_ad.unpack_dual(grad).tangent
            for grad in compute_vjp(out, forward_ad.make_dual(grad_output, tangent))
        ]
    assert_close(tangents, list(compute_vjp(expected_out, tangent)))
    batched_grad_output = torch.stack([grad_output, tangent])
    expected = compute_vjp(expected_out, batched_grad_output, is_grads_batched=True)
    assert_close(compute_vjp(out, batched_grad_output, is_grads_batched=True), expected)
    assert_close(func.vmap(lambda v: compute_vjp(out, v))(batched_grad_output), expected)


@each_sample
def test_gradient_penalty_matches_reference(sample, device):
    def make_penalty(f):
        def run(*args):
            (dx,) = torch.autograd.grad(make_loss(f)(*args), args[0], create_graph=True)
            return dx.square().sum()

        return run

    inputs = sample.make_inputs(device)
    assert_close(
        compute_output_and_gradients(make_penalty(sample.custom_op), inputs),
        compute_output_and_gradients(make_penalty(sample.reference_function), inputs),
    )


def test_pow_at_exponent_zero_has_mixed_second_derivative(device):
    x, y = (torch.tensor([v], device=device, requires_grad=True) for v in (4.0, 0.0))
    (dx,) = torch.autograd.grad(ops.elementwise_pow(x, y), x, create_graph=True)
    assert torch.autograd.grad(dx, y)[0].item() == 0.25
    for outer in func.grad, func.jacfwd:
        assert outer(func.grad(ops.elementwise_pow), 1)(x[0], y[0]).item() == 0.25


@pytest.mark.parametrize("reentrant", [False, True])
def test_layers_under_checkpoint_keep_gradients(reentrant, device):
    model, x = (
        AllLayersModel().to(device),
        torch.randn(2, 3, 6, 6, device=device, requires_grad=True),
    )
    expected = torch.autograd.grad(model(x).sum(), [x, *model.parameters()])
    checkpoint(model, x, use_reentrant=reentrant).sum().backward()
    assert_close([t.grad for t in (x, *model.parameters())], list(expected))


def test_layers_under_saved_tensor_hooks_keep_gradients(device):
    model, x = (
        AllLayersModel().to(device),
        torch.randn(2, 3, 6, 6, device=device).to(memory_format=torch.channels_last),
    )
    packed = []

    def pack(tensor):
        packed.append(tensor.shape)
        return tensor.detach().contiguous().clone()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        actual = run_model(model, x)
    assert packed
    assert_close(actual, run_model(model, x))


@each_sample
def test_op_in_inference_mode_calls_kernels(sample, device):
    inputs = sample.make_inputs(device)
    with (
        torch.inference_mode(),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
    ):
        out = sample.custom_op(*inputs)
    assert_close(out, sample.reference_function(*inputs))
    names = [event.name for event in profile.events()]
    assert {f"paddle_ops::{sample.kernel}_forward", "paddle_ops::lerp_overwrite"} & set(names), (
        names
    )
