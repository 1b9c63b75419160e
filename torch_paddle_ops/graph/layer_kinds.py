"""The kinds of layer that the report counts. A new row of LAYER_KINDS extends its first line."""

from typing import NamedTuple

from torch import nn


class LayerKind(NamedTuple):
    plural_name: str
    op_names: frozenset[str]  # as a graph has them, without an in-place suffix
    layer_classes: tuple[type[nn.Module], ...]  # for the modules that run as Python

    def has_op(self, name: str) -> bool:
        return name.removesuffix("_") in self.op_names


def _make_kind(plural_name: str, op_names: str, class_names: str) -> LayerKind:
    classes = tuple(getattr(nn, name) for name in class_names.split())
    return LayerKind(plural_name, frozenset(op_names.split()), classes)


NORM_KIND = _make_kind(
    "norms",
    "batch_norm instance_norm group_norm",
    "BatchNorm1d BatchNorm2d BatchNorm3d SyncBatchNorm InstanceNorm1d InstanceNorm2d "
    "InstanceNorm3d GroupNorm",
)
ACTIVATION_KIND = _make_kind(
    "activations",
    "prelu relu relu6 leaky_relu rrelu elu selu celu gelu silu mish hardswish hardsigmoid "
    "hardtanh sigmoid tanh softplus",
    "PReLU ReLU LeakyReLU RReLU ELU SELU CELU GELU SiLU Mish Hardswish Hardsigmoid "
    "Hardtanh Sigmoid Tanh Softplus",
)
CONVOLUTION_KIND = _make_kind(
    "convolutions",
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d",
    "Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d ConvTranspose3d",
)
LAYER_KINDS = [NORM_KIND, ACTIVATION_KIND, CONVOLUTION_KIND]
RUNS_ON_CUDNN = "runs_on_cudnn"  # key in the `meta` of a convolution that a pass has replaced
