"""Random norm_chain calls in every configuration, checked forward and backward against float64."""

import math
from types import SimpleNamespace

import torch

from tests.support import reference
from tests.support.cases import (
    assert_memory_format,
    draw_dtype,
    draw_shape,
    draw_tensor,
    randomize_layout,
)
from tests.support.norm_reference import (
    apply_activation,
    compute_group_mean,
    compute_moments,
    compute_reference_norm,
    view_per_channel,
)
from tests.support.reference import FLOATS, assert_rounded, get_compute_dtype, ops, to_float64

ULPS = 8


def draw_config(rng, shape, kind=None):
    n, channels, spatial_size = shape[0], shape[1], math.prod(shape[2:])
    kind = kind or rng.choice(["batch"] * 3 + ["group"] * 3 + ["instance", "none"])
    groups = rng.choice(
        [divisor for divisor in range(1, min(channels, 64) + 1) if channels % divisor == 0] + [1]
    )
    groups = rng.choice([groups, groups, max(channels, 1)])
    training = kind == "group" or (kind != "none" and rng.random() < 0.75)
    count = {"group": n * channels // groups, "instance": 1}.get(kind, n) * spatial_size
    if training and count == 1:  # PyTorch rejects this case
        kind, training = "batch", False
    activation = rng.choice(["channel"] * 3 + ["single", "leaky", "relu", None])
    return SimpleNamespace(
        kind=kind,
        groups=groups if kind == "group" else channels if kind == "instance" and training else 0,
        training=training,
        eps=0.0 if kind == "none" else rng.choice([1e-5, 1e-5, 0.1]),
        alpha_shape={"channel": [channels], "single": rng.choice([[1], [], [1, 1]])}.get(
            activation
        ),
        activation_options={
            "slope": rng.choice([0.25, 0.0, -2.0]) if activation == "leaky" else 1.0,
            "rectifies": activation == "relu",
        },
        activates_first=rng.random() < 0.2,
    )


def draw_operands(rng, config, shape, dtype, device, layout):
    has_special_values, has_norm = rng.random() < 0.1, config.kind != "none"

    def draw_data(dtype):
        values = draw_tensor(rng, shape, dtype, device, has_special_values)
        return layout(values) if layout else values

    def draw_vector(size, probability):
        if size is None or rng.random() >= probability:
            return None
        values = draw_tensor(rng, size, draw_dtype(rng, dtype), device)
        # Sets about 10% to zero.
        return randomize_layout(rng, values * (torch.rand(size, device=device) > 0.1))

    has_residual = not config.activates_first and rng.random() < 0.4
    return [
        draw_data(dtype),
        draw_data(rng.choice([dtype, draw_dtype(rng, dtype)])) if has_residual else None,
        *(
            draw_vector(shape[1:2], probability)
            for probability in (0.4, 0.8 * has_norm, 0.8 * has_norm)
        ),
        draw_vector(config.alpha_shape, 1),
    ]


def draw_state(rng, config, channels, dtype, device):
    """Returns running_mean, running_var, num_batches_tracked and momentum."""
    running = [None, None]
    if config.kind in ("batch", "instance") and (not config.training or rng.random() < 0.7):
        running = [
            draw_tensor(
                rng, [channels], draw_dtype(rng, dtype), device, positive=p, may_expand=False
            )
            for p in (False, True)
        ]
    has_counter = config.kind == "batch" and rng.random() < 0.5
    num_batches_tracked = torch.tensor(rng.randint(0, 5), device=device) if has_counter else None
    return *running, num_batches_tracked, rng.choice([0.1, 0.1, 0.0, 1.0] + [None] * has_counter)


class NormReference:
    """A call's float64 results, and the term magnitudes that scale their error tolerances."""

    def __init__(self, config, operands, running):
        self.config, dtype = config, operands[0].dtype
        self.leaves = [t if t is None else to_float64(t, dtype).requires_grad_() for t in operands]
        x, residual, input_bias, weight, bias, alpha = (
            t if t is None else t.detach() for t in self.leaves
        )
        fixed_statistics = (
            None if config.training else [to_float64(t, dtype) for t in running if t is not None]
        )
        fixed_statistics = (
            [x.new_zeros(1), x.new_ones(1)] if config.kind == "none" else fixed_statistics
        )
        norm_arguments = config.groups, fixed_statistics, config.eps, config.activates_first
        self.out = compute_reference_norm(
            *self.leaves, *norm_arguments, **config.activation_options
        )

        def get_magnitude(values, default):
            return default if values is None else view_per_channel(values, x).abs()

        self.slopes = get_magnitude(
            alpha, x.new_full((), abs(config.activation_options["slope"]))
        ).clamp(min=1)
        self.u = x if input_bias is None else x + view_per_channel(input_bias, x)
        u = (
            apply_activation(self.u, alpha, **config.activation_options)
            if config.activates_first
            else self.u
        )
        self.mean, self.variance = (
            (view_per_channel(s, x) for s in fixed_statistics)
            if fixed_statistics
            else compute_moments(u, config.groups)
        )
        self.inverse_std, self.weight = (
            (self.variance + config.eps).rsqrt(),
            get_magnitude(weight, 1),
        )
        self.normalized_scale = 1 + (u - self.mean).abs() * self.inverse_std
        self.offset = self.mean.abs() + get_magnitude(input_bias, 0)
        # A large mean amplifies rounding errors.
        self.condition_number = 1 + self.offset * self.inverse_std
        self.z_scale = self.normalized_scale * self.condition_number * self.weight + get_magnitude(
            bias, 0
        )
        self.z_scale = self.z_scale + (0 if residual is None else residual.abs())
        z = compute_reference_norm(x, residual, input_bias, weight, bias, None, *norm_arguments)
        # Elements whose activation branch depends on rounding.
        self.is_near_zero = (
            z.abs() < ULPS * torch.finfo(get_compute_dtype(dtype)).eps * self.z_scale
        )

    def get_gradient_scales(self, grad_output):
        dz = grad_output.abs() * self.slopes
        du = dz * self.weight
        if self.config.training:
            du = du + self.normalized_scale * compute_group_mean(
                du * self.normalized_scale, self.config.groups
            )
        du = du * self.inverse_std * self.condition_number
        dalpha = (
            du * self.u.abs() if self.config.activates_first else grad_output.abs() * self.z_scale
        )
        return du, dz, du, dz * self.normalized_scale * self.condition_number, dz, dalpha


def assert_near(actual, exact, scale, dtype, term_count=1):
    # torch casts a half tensor to and from float64 through float32.
    compute = get_compute_dtype(dtype) if actual.dtype.itemsize > 2 else None
    ulps = ULPS + 2 * math.log2(term_count)
    assert_rounded(actual, exact.detach(), scale.nan_to_num(math.inf), ulps, compute)


def assert_state(exact, x, before, after, momentum):
    if before[2] is not None:
        assert after[2] == before[2] + exact.config.training
        momentum = 1 / (before[2].item() + 1) if momentum is None else momentum
    if before[0] is None:
        return
    if not exact.config.training or not x.numel():
        assert all(map(torch.equal, before[:2], after[:2]))
        return
    count = x[0, 0].numel() * (1 if exact.config.groups else len(x))
    variance = exact.variance * count / (count - 1)
    scales = exact.offset + variance.sqrt(), variance + exact.offset * variance.sqrt()
    axes = [0, *range(2, x.dim())]
    for old, actual, new, scale in zip(before, after, (exact.mean, variance), scales, strict=False):
        expected = (1 - momentum) * old.double() + momentum * new.mean(axes)
        finite = expected.isfinite()
        assert torch.equal(actual.isfinite(), finite)
        assert_near(
            actual[finite], expected[finite], (old.abs() + scale.mean(axes))[finite], x.dtype
        )


def check_norm(rng, device, shape=None, layout=None, kind=None, dispatch_path=None):
    """`dispatch_path` is "kernels", "decomposition" or "differentiable" (with create_graph)."""
    dispatch_path = dispatch_path or rng.choice(
        ["kernels"] * 4 + ["decomposition", "differentiable"]
    )
    shape = draw_shape(rng, 2) if shape is None else shape
    dtype, config = rng.choice(FLOATS), draw_config(rng, shape, kind)
    operands = draw_operands(rng, config, shape, dtype, device, layout)
    *state, momentum = draw_state(rng, config, shape[1], dtype, device)
    before = [t if t is None else t.clone() for t in state]
    output_dtype = rng.choice([dtype] * 5 + [torch.float32])
    grad_indices = [k for k, t in enumerate(operands) if t is not None and rng.random() < 0.75]
    for k in grad_indices:
        operands[k].requires_grad_()

    x, uses_kernels = operands[0], dispatch_path != "decomposition" and math.prod(shape) > 0
    call = (
        reference.force_decomposition(ops.norm_chain)
        if dispatch_path == "decomposition"
        else ops.norm_chain
    )
    norm_arguments = config.kind, config.groups, config.training, config.eps
    with reference.assert_kernels_called(*["norm_forward"] * uses_kernels):
        out = call(
            *operands,
            *state,
            momentum,
            *norm_arguments,
            *config.activation_options.values(),
            config.activates_first,
            output_dtype,
        )
    assert (out.dtype, out.shape) == (output_dtype, x.shape)
    if not x.numel():
        assert_state(SimpleNamespace(config=config), x, before, state, momentum)
        inputs = [operands[k] for k in grad_indices]
        assert not grad_indices or not any(
            grad.any() for grad in torch.autograd.grad(out.sum(), inputs)
        )
        return
    exact = NormReference(config, operands, before[:2])
    assert_near(out, exact.out, exact.z_scale * exact.slopes, dtype)
    assert_memory_format(out, x)
    assert_state(exact, x, before, state, momentum)
    if not grad_indices:
        return

    grad_output = draw_tensor(rng, shape, output_dtype, device)
    grad_output = layout(grad_output) if layout and rng.random() < 0.8 else grad_output
    if not config.activates_first and exact.is_near_zero.any():
        grad_output = (
            torch.empty_like(grad_output).copy_(grad_output).masked_fill_(exact.is_near_zero, 0)
        )
    inputs = [operands[k] for k in grad_indices]
    gradients = torch.autograd.grad(
        out, inputs, grad_output, create_graph=dispatch_path == "differentiable"
    )
    expected = torch.autograd.grad(
        exact.out, [exact.leaves[k] for k in grad_indices], to_float64(grad_output)
    )
    scales = exact.get_gradient_scales(to_float64(grad_output))
    for k, actual, value in zip(grad_indices, gradients, expected, strict=True):
        assert actual.dtype == operands[k].dtype
        scale = scales[k].expand(shape)
        if k >= 2:
            scale = scale.sum_to_size(view_per_channel(actual, x).shape).reshape(actual.shape)
        is_per_channel = config.groups in (0, shape[1])
        if (
            k == 2
            and uses_kernels
            and config.training
            and not config.activates_first
            and is_per_channel
        ):
            # The norm cancels input_bias exactly, except in a channel whose gradient is NaN.
            torch.testing.assert_close(actual.double(), value * 0, rtol=0, atol=0, equal_nan=True)
        else:
            assert_near(actual, value, scale, dtype, x.numel())
