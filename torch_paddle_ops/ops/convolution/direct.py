"""The kernel for dense convolutions with few channels. It has no backward."""

from ..kernels import define_kernel_op
from .options import OPTIONS_SCHEMA

MAX_STRIDE = 4
MAX_WEIGHT_COUNT = 1024  # for each output channel

convolve = define_kernel_op(
    f"direct_convolution(Tensor x, Tensor weight, Tensor? bias, {OPTIONS_SCHEMA}, "
    "int[] output_padding) -> Tensor"
)
