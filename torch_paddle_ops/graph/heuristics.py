"""When a kernel beats Inductor, which fuses whatever it gets with its neighbours.

The kernels win where backward sums over a channel, which costs them no extra pass.
"""

import math
from collections.abc import Iterable
from typing import Any

from .._compat.dynamo import get_hint
from .layout.memory_formats import has_size_one_dim
from .node_patterns import BIAS
from .nodes import get_example_value
from .types import PatternMatch

# Of x, by device. With fewer, a call takes more host time than its kernels save.
MIN_ELEMENT_COUNTS = {"cpu": 2**16, "cuda": 2**21}


def count_elements(sizes: Any) -> int:
    """For the sizes of the call that is compiled, without a guard."""
    return math.prod(map(get_hint, sizes))


def can_beat_inductor(match: PatternMatch, saved_operands: Iterable[Any]) -> bool:
    x, aliases = get_example_value(match.input_node), match.context.aliases
    operands = *saved_operands, match[BIAS].attributes.bias if BIAS in match else None
    return (
        match.grad_enabled
        and get_example_value(match.output_node).requires_grad
        and count_elements(x.shape) >= MIN_ELEMENT_COUNTS[x.device.type]
        # Inductor does not track the stride of such a dimension, from which a format is inferred.
        and not has_size_one_dim(x)
        # Inductor would remove the clone that keeps a mutated input's values for backward.
        and not any(
            aliases.escapes_graph(operand) and aliases.is_mutated_after(operand, match.nodes[0])
            for operand in filter(None, operands)
        )
    )
