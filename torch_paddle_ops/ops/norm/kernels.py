"""The two internal operators behind every norm. csrc/bindings documents their arguments."""

from torch import Tensor

from ..fast_path import can_use_backward_kernel
from ..kernels import KernelPair, define_kernel_op

INPUTS_SCHEMA = (
    "Tensor x, Tensor? residual, Tensor? input_bias, Tensor? weight, Tensor? bias, Tensor? alpha, "
    "Tensor? sample_scale"
)
RUNNING_STATS_SCHEMA = (
    "Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor(c!)? num_batches_tracked"
)
CONFIG_SCHEMA = (
    "int groups, bool training, float eps, float negative_slope, int activation, "
    "bool activates_first"
)
BACKWARD_SCHEMA = (
    "Tensor grad_output, Tensor x, Tensor? residual, Tensor? saved, bool has_output, "
    "int output_mask, int input_bias_dtype, int weight_dtype, int bias_dtype, int alpha_dtype, "
    f"bool has_single_alpha, {CONFIG_SCHEMA}, Tensor? second_grad_output, Tensor? sample_scale"
)


NATIVE_KERNELS = KernelPair(
    define_kernel_op(
        f"norm_forward({INPUTS_SCHEMA}, {RUNNING_STATS_SCHEMA}, float momentum, bool saves_values, "
        f"int dtype, bool contiguous, {CONFIG_SCHEMA}) -> (Tensor, Tensor?)"
    ),
    define_kernel_op(f"norm_backward({BACKWARD_SCHEMA}) -> ({', '.join(['Tensor?'] * 6)})"),
    can_use_backward_kernel,
)


def get_saved_sizes(x: Tensor, groups: int) -> list[int]:
    """The lengths of mean, variance, input_bias, weight, bias and alpha in `saved`."""
    channel_count = x.shape[1]
    group_count = x.shape[0] * groups if groups else channel_count
    return [group_count] * 2 + [channel_count] * 4
