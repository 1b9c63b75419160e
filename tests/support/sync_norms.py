"""References for a synchronized batch norm, and a record of its collectives."""

import copy
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from torch_paddle_ops.fusion.capture import sync_norm_checks


def expand_channels(vector, x):
    return vector.view(-1, *[1] * (x.dim() - 2))


def get_reduced_axes(x):
    return [0, *range(2, x.dim())]


class FormulaNorm(nn.SyncBatchNorm):
    """The definition of a batch norm in training, for the ranks' concatenated batch."""

    def forward(self, x):
        variance, mean = torch.var_mean(x, get_reduced_axes(x), correction=0)
        if self.track_running_stats:
            self.num_batches_tracked += 1
            momentum = self.momentum or 1 / self.num_batches_tracked.item()
            count = x.numel() // x.shape[1]
            self.running_mean.lerp_(mean.detach(), momentum)
            self.running_var.lerp_(variance.detach() * count / (count - 1), momentum)
        out = (x - expand_channels(mean, x)) / expand_channels(variance + self.eps, x).sqrt()
        if self.affine:
            out = out * expand_channels(self.weight, x) + expand_channels(self.bias, x)
        return out


def replace_norm_class(model, cls):
    for layer in model.modules():
        if type(layer) is nn.SyncBatchNorm:
            layer.__class__ = cls
    return model


def make_float64_reference(model):
    return replace_norm_class(copy.deepcopy(model).double(), FormulaNorm)


# The five operations below stand in for those of PyTorch's layer, which have only GPU kernels.


def compute_stats(x, eps):
    variance, mean = torch.var_mean(x, get_reduced_axes(x), correction=0)
    return mean, (variance + eps).rsqrt()


def merge_stats(x, means, inverse_stds, running_mean, running_var, momentum, eps, counts):
    total = counts.sum()
    mean = counts @ means / total
    variance = counts @ (inverse_stds**-2 - eps + (means - mean) ** 2) / total
    if running_mean is not None:
        running_mean.data.lerp_(mean, momentum)
        running_var.data.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def compute_output(x, weight, bias, mean, inverse_std, eps):
    out = (x - expand_channels(mean, x)) * expand_channels(inverse_std, x)
    return out if weight is None else out * expand_channels(weight, x) + expand_channels(bias, x)


def reduce_gradients(grad, x, mean, inverse_std, weight, *needs_grad):
    grad_sum = grad.sum(get_reduced_axes(x))
    product_sum = (grad * (x - expand_channels(mean, x))).sum(get_reduced_axes(x))
    return grad_sum, product_sum, product_sum * inverse_std, grad_sum


def compute_input_gradient(grad, x, mean, inverse_std, weight, grad_sum, product_sum, counts):
    slope = expand_channels(product_sum * inverse_std**2, x)
    projection = expand_channels(grad_sum, x) + (x - expand_channels(mean, x)) * slope
    scale = inverse_std if weight is None else inverse_std * weight
    return (grad - projection / counts.sum()) * expand_channels(scale, x)


class UnfusedNorm(nn.SyncBatchNorm):
    """PyTorch's layer, whose check of the device also accepts the CPU."""

    def forward(self, x):
        with mock.patch.object(torch._C, "_get_privateuse1_backend_name", lambda: "cpu"):
            return super().forward(x)


def make_unfused_copy(model):
    return replace_norm_class(copy.deepcopy(model), UnfusedNorm)


@contextmanager
def allow_cpu_synchronization():
    """Lets `fuse` and UnfusedNorm synchronize CPU tensors."""
    with (
        mock.patch.object(sync_norm_checks, "SYNC_DEVICE_TYPES", ("cpu",)),
        mock.patch.multiple(
            torch,
            batch_norm_stats=compute_stats,
            batch_norm_gather_stats_with_counts=merge_stats,
            batch_norm_elemt=compute_output,
            batch_norm_backward_reduce=reduce_gradients,
            batch_norm_backward_elemt=compute_input_gradient,
        ),
    ):
        yield


@contextmanager
def record_collectives():
    """Yields a list that gets the name, payload size and dtype of each collective."""
    events = []

    def wrap_collective(name, payload_index):
        collective = getattr(dist, name)

        def record(*args, **kwargs):
            events.append((name, args[payload_index].numel(), args[payload_index].dtype))
            if not args[payload_index].is_cuda:
                return collective(*args, **kwargs)
            with set_sync_debug_mode("default"):  # gloo copies to the host, and waits for that
                return collective(*args, **kwargs)

        return mock.patch.object(dist, name, record)

    with ExitStack() as stack:
        stack.enter_context(wrap_collective("all_gather", 1))
        stack.enter_context(wrap_collective("all_reduce", 0))
        yield events


@contextmanager
def set_sync_debug_mode(mode):
    previous = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous)
