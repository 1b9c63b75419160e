"""torch.compile(model, backend="paddle_ops"): the passes of `fuse`, and then Inductor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from ._compat import dynamo
from .graph.layout.conversion import CHOSEN_FORMAT
from .graph.nodes import get_tensors
from .graph.passes import get_unsupported_reason, run_passes
from .ops.compile_cache import add_autocast_to_cache_key, add_sources_to_cache_key

__all__ = ["compile_graph"]


def _is_supported_tensor(tensor: torch.Tensor) -> bool:
    is_strided = dynamo.is_base_fake_tensor(tensor) and tensor.layout is torch.strided
    return is_strided and not tensor.is_nested and not has_free_unbacked_symbols(tensor)


def rewrite_graph(module: fx.GraphModule) -> None:
    """Runs the passes on a training graph from TorchDynamo, and on its activation checkpoints."""
    tensors = [tensor for node in module.graph.nodes for tensor in get_tensors(node)]
    if (
        not any(tensor.requires_grad and not tensor.is_leaf for tensor in tensors)
        or not all(map(_is_supported_tensor, tensors))
        or any(map(get_unsupported_reason, module.graph.nodes))
    ):
        return
    for node in module.graph.nodes:
        if node.target is dynamo.checkpoint:
            rewrite_graph(getattr(module, node.args[0].target))
    run_passes(module.graph, for_compiler=True)
    module.recompile()
    add_sources_to_cache_key()


def _has_contiguous_region(module: fx.GraphModule) -> bool:
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    nodes = (node for graph in graphs for node in graph.nodes)
    return any(node.meta.get(CHOSEN_FORMAT) == "contiguous" for node in nodes)


def compile_graph(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    **kwargs: Any,
) -> Callable[..., Any]:
    """The backend. torch.compile also takes this function in place of the name "paddle_ops"."""
    rewrite_graph(module)
    add_autocast_to_cache_key()
    if _has_contiguous_region(module):  # which Inductor would convert to channels-last again
        options = {"layout_optimization": False} | (options or {})
    return dynamo.Inductor(mode, options, None, **kwargs)(module, inputs)


compile_graph.reset = dynamo.reset_cuda_graphs  # type: ignore[attr-defined]
