"""Maps each tensor of a PyTorch model to its keys and layout in a Paddle checkpoint."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Size, Tensor, nn

from .._compat.core import BUFFERS, CHILDREN, DATA_PARALLEL, PARAMETERS, WRAPPED_CHILDREN
from ..nn import Lerp, Pow
from .errors import raise_if_errors

# A graph module does not identify the weights of linear layers.
_GRAPH_MODULE_TYPES = (torch.jit.ScriptModule, torch.fx.GraphModule, torch.export.UnflattenedModule)
INSTANCE_NORMS: tuple[type, ...] = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
_PROJECTION = re.compile(r"(in|q|k|v)_proj_(weight|bias)")
_RECURRENT = re.compile(r"(\w+_(?:ih|hh|hr))_l(\d+)(_reverse)?")
# Paddle's names, for layers of any class.
_PADDLE_STATISTIC_NAMES = {"running_mean": "_mean", "running_var": "_variance"}
# The tensors of PyTorch's weight norm and spectral norm, with Paddle's suffixes.
_PARAMETRIZATIONS = [
    {"original0": "_g", "original1": "_v"},
    {"original": "_orig", "0._u": "_u", "0._v": "_v"},
]


@dataclass
class ParameterMapping:
    """A tensor of the model, and the keys of the arrays that are concatenated into it."""

    name: str
    layer: nn.Module
    target: Tensor
    keys: list[str]
    unsupported_reason: str
    is_transposed: bool = False
    is_flattened: bool = False  # Paddle stores it as one row
    ignores_size_one_dims: bool = False

    def split_target(self) -> dict[str, Tensor]:
        """A view of the target for each key, with its axes in Paddle's order."""
        target = self.target.detach()
        parts = target.chunk(len(self.keys)) if len(self.keys) > 1 else [target]
        views = [part.t() if self.is_transposed else part for part in parts]
        return dict(zip(self.keys, views, strict=False))

    def is_shape_compatible(self, shape: Size, expected: Size) -> bool:
        if self.is_flattened and shape == (expected.numel(),):
            return True
        is_vector = 1 in (len(shape), len(expected))
        # Paddle 2.4 has no 0-d tensors.
        if is_vector or self.ignores_size_one_dims or expected.numel() == 1:
            return [size for size in shape if size != 1] == [size for size in expected if size != 1]
        return shape == expected


def get_memory_key(tensor: Tensor) -> tuple[Any, ...]:
    """Is equal for tied tensors."""
    return tensor.device, tensor.data_ptr() or id(tensor), tensor.shape, tensor.stride()


def is_dense(tensor: Tensor) -> bool:
    is_strided = tensor.layout == torch.strided and not tensor.is_nested
    return type(tensor.data) is Tensor and is_strided and not tensor.is_quantized


def is_recurrent_alias(key: Any, keys: Collection[str]) -> bool:
    """Paddle repeats the cells' tensors under PyTorch's names, wrongly if they project."""
    if not isinstance(key, str):
        return False
    prefix, local_name = split_key(key)
    cell_keys = (f"{prefix}0.{cell}.weight_ih" for cell in ("cell", "cell_fw"))
    return bool(_RECURRENT.fullmatch(local_name)) and any(name in keys for name in cell_keys)


def split_key(key: str) -> tuple[str, str]:
    """The layer's prefix, with its trailing dot, and the tensor's name in that layer."""
    layer_name, dot, local_name = key.rpartition(".")
    return layer_name + dot, local_name


class ModelMapper:
    """Checks once that a model can be loaded, and then maps it to any number of state dicts."""

    def __init__(self, model: nn.Module) -> None:
        if (graph := _find_graph_module(model)) is not None:
            name = repr(graph) if graph else "the model"
            raise_if_errors([f"{name} is a graph: load before scripting, tracing or exporting"])
        self._model, state = model, model.state_dict(keep_vars=True)
        self._state_ids = {id(value) for value in state.values()}
        self.default_mappings = mappings = self.get_mappings(())
        mapped_ids = {id(mapping.target) for mapping in mappings}
        errors = [f"{m.name!r} {text}" for m in mappings if (text := _get_unsupported_reason(m))]
        errors += [
            f"{name!r} is not a parameter or buffer, so it cannot be mapped: load before quantizing"
            for name, value in state.items()
            if id(value) not in mapped_ids
        ]
        raise_if_errors(errors)

    def get_mappings(self, keys: Collection[str]) -> list[ParameterMapping]:
        """One mapping per entry of the model's state dict. `keys` are the checkpoint's."""
        return [m for m in _iterate_mappings(self._model, keys) if id(m.target) in self._state_ids]


def _get_unsupported_reason(mapping: ParameterMapping) -> str:
    target = mapping.target
    if torch.nn.parameter.is_lazy(target):
        return "has no shape yet: call the model once first"
    if target.is_meta:
        return "is on the meta device: call model.to_empty(device=...) first"
    if not is_dense(target):
        return "is not a dense torch.Tensor: load before sharding, sparsifying or quantizing"
    if any(n > 1 and stride == 0 for n, stride in zip(target.shape, target.stride(), strict=True)):
        return "is expanded, so it cannot be written: clone it first" if target.numel() else ""
    return mapping.unsupported_reason


def _iterate_mappings(
    layer: nn.Module, checkpoint: Collection[str], name: str = "", key: str = ""
) -> Iterator[ParameterMapping]:
    """Yields one mapping per name of each parameter and buffer. `checkpoint` has the keys."""
    for local_name, target, reason in iterate_local_tensors(layer):
        mapping = ParameterMapping(name + local_name, layer, target, [key + local_name], reason)
        _map_paddle_keys(mapping, layer, local_name, key, checkpoint)
        yield mapping
    for local_name, child in vars(layer)[CHILDREN].items():
        if child is None or local_name == "parametrizations":
            continue
        if local_name in WRAPPED_CHILDREN or isinstance(layer, DATA_PARALLEL):
            key_segment = ""
        elif local_name == "multihead_attn" and isinstance(layer, nn.TransformerDecoderLayer):
            key_segment = "cross_attn."
        else:
            key_segment = f"{local_name}."
        yield from _iterate_mappings(child, checkpoint, f"{name}{local_name}.", key + key_segment)


def _find_graph_module(model: nn.Module) -> str | None:
    """The name of the first submodule that is a traced or scripted graph with tensors."""
    graphs = (item for item in model.named_modules() if isinstance(item[1], _GRAPH_MODULE_TYPES))
    return next((name for name, graph in graphs if graph.state_dict()), None)


def iterate_local_tensors(layer: Any) -> Iterator[tuple[str, Tensor, str]]:
    """Yields (name, tensor, unsupported reason or "") for the layer's direct tensors."""
    for local_name, tensor in (vars(layer)[PARAMETERS] | vars(layer)[BUFFERS]).items():
        if tensor is not None:
            yield local_name, tensor, ""
    for local_name, transforms in vars(layer)[CHILDREN].get("parametrizations", {}).items():
        tensors = transforms.state_dict(keep_vars=True)
        suffixes = next((s for s in _PARAMETRIZATIONS if s.keys() == tensors.keys()), {})
        if [type(item).__module__ for item in transforms] != [nn.utils.parametrizations.__name__]:
            suffixes = {}
        reason = "" if suffixes else "has a parametrization that Paddle lacks: add it after loading"
        for part, tensor in tensors.items():
            yield local_name + suffixes.get(part, ""), tensor, reason


def _map_paddle_keys(
    mapping: ParameterMapping, layer: nn.Module, local_name: str, key: str, keys: Collection[str]
) -> None:
    """Updates `mapping` wherever Paddle's layer differs from PyTorch's. `keys` are the file's."""
    has_torch_name = key + local_name in keys
    paddle_name = _PADDLE_STATISTIC_NAMES.get(local_name, local_name)
    if local_name == "num_batches_tracked" and not has_torch_name:
        mapping.keys = []
    elif local_name.endswith("_g") and hasattr(layer, local_name[:-2]):  # a weight norm's
        mapping.ignores_size_one_dims = True
        is_square = isinstance(layer, nn.Linear) and layer.in_features == layer.out_features
        if is_square and mapping.target.numel() > 1:
            mapping.unsupported_reason = (
                "is the weight norm of a square linear layer. The file does not store its axis, "
                "and dim=0 means the inputs in Paddle but the outputs in PyTorch: remove it in "
                "Paddle before saving, and add it here after loading"
            )
    elif isinstance(layer, nn.Linear):
        mapping.is_transposed = local_name in ("weight", "weight_v", "weight_orig")
    elif isinstance(layer, nn.PReLU | Lerp | Pow) and local_name == "weight":
        mapping.ignores_size_one_dims = True
        paddle_name = "_weight" if isinstance(layer, nn.PReLU) else local_name
    elif isinstance(layer, INSTANCE_NORMS) and local_name == "weight":
        paddle_name = "scale"
    elif isinstance(layer, nn.LayerNorm):
        mapping.is_flattened = local_name in ("weight", "bias")
    elif isinstance(layer, nn.MultiheadAttention) and (match := _PROJECTION.fullmatch(local_name)):
        parts = "qkv" if match[1] == "in" else match[1]
        mapping.keys = [f"{key}{part}_proj.{match[2]}" for part in parts]
        mapping.is_transposed = True
    elif isinstance(layer, nn.RNNBase) and (match := _RECURRENT.fullmatch(local_name)):
        cell = "cell_bw" if match[3] else "cell_fw" if layer.bidirectional else "cell"
        mapping.keys = [f"{key}{match[2]}.{cell}.{match[1].replace('_hr', '_ho')}"]
        mapping.is_transposed = match[1] == "weight_hr"
    # A custom Paddle layer may use PyTorch's name.
    if paddle_name != local_name and (key + paddle_name in keys or not has_torch_name):
        mapping.keys = [key + paddle_name]
