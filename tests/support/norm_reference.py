"""A reference norm, written from the definition, because PyTorch's norms have known errors."""

import torch


def view_per_channel(values, x):
    return values.reshape(-1, *[1] * (x.dim() - 2))


def compute_group_mean(values, groups):
    """Returns each element's mean over its channel or, if `groups`, its group in one sample."""
    if not groups:
        return values.mean([0, *range(2, values.dim())], keepdim=True).expand_as(values)
    grouped = values.reshape(len(values), groups, -1)
    return grouped.mean(2, keepdim=True).expand_as(grouped).reshape(values.shape)


def compute_moments(x, groups):
    mean = compute_group_mean(x, groups)
    return mean, compute_group_mean((x - mean).square(), groups)


def apply_activation(z, alpha, slope=1.0, rectifies=False):
    if rectifies:
        return z.relu()
    return z * torch.where(
        z > 0, 1, z.new_full((), slope) if alpha is None else view_per_channel(alpha, z)
    )


def compute_reference_norm(
    x,
    residual,
    input_bias,
    weight,
    bias,
    alpha,
    groups=0,
    statistics=None,
    eps=1e-5,
    activates_first=False,
    **activation_options,
):
    """Differentiable to any order. `statistics` is a mean and variance that replace x's."""
    u = x if input_bias is None else x + view_per_channel(input_bias, x)
    u = apply_activation(u, alpha, **activation_options) if activates_first else u
    mean, variance = (
        (view_per_channel(s, x) for s in statistics) if statistics else compute_moments(u, groups)
    )
    z = (u - mean) / (variance + eps).sqrt()
    z = z if weight is None else z * view_per_channel(weight, x)
    z = z if bias is None else z + view_per_channel(bias, x)
    z = z if residual is None else z + residual
    return z if activates_first else apply_activation(z, alpha, **activation_options)
