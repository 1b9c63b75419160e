"""Batch, instance and group norm, fused with a bias, a residual sum and an activation.

    activation last     activation(norm(x + input_bias) * sample_scale + residual)
    activation first    norm(activation(x + input_bias))

`input_bias` is the bias of the preceding layer. A normalization group is the elements that share a
mean and a variance.
"""

from . import phases
from .operators import batch_norm_prelu, group_norm_prelu, norm_chain

__all__ = ["batch_norm_prelu", "group_norm_prelu", "norm_chain", "phases"]
