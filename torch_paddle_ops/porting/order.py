"""match="order": pairs a state dict's layers with the model's in definition order."""

import re
from typing import Any

from torch import Tensor, nn

from .errors import join_truncated
from .mapping import (
    INSTANCE_NORMS,
    ModelMapper,
    ParameterMapping,
    get_memory_key,
    is_recurrent_alias,
    split_key,
)
from .values import get_parameter_name

# Each kind's classes in PyTorch, and the pattern of Paddle's default parameter names for it.
_LAYER_KINDS: dict[str, tuple[tuple[type, ...], str]] = {
    "linear layer": ((nn.Linear, nn.MultiheadAttention), "linear"),
    "bilinear layer": ((nn.Bilinear,), "bilinear"),
    "embedding": ((nn.Embedding, nn.EmbeddingBag), "embedding"),
    "convolution": ((nn.Conv1d, nn.Conv2d, nn.Conv3d), r"conv\dd"),
    "transposed convolution": (
        (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
        r"conv\dd_transpose",
    ),
    "batch norm": (
        (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
        r"(sync_)?batch_norm(\dd)?",
    ),
    "instance norm": (INSTANCE_NORMS, r"instance_norm(\dd)?"),
    "group norm": ((nn.GroupNorm,), "group_norm"),
    "layer norm": ((nn.LayerNorm,), "layer_norm"),
    "PReLU": ((nn.PReLU,), "p_re_lu"),
    "recurrent cell": ((nn.RNNBase, nn.RNNCellBase), "(simple_rnn|lstm|gru)_cell"),
}
# A layer's tensors by their names in that layer.
FileLayer = dict[str, Tensor]
ModelLayer = dict[str, tuple[ParameterMapping, Tensor]]


def pair_keys_by_order(mapper: ModelMapper, state: dict[Any, Tensor]) -> tuple[dict[str, str], str]:
    """Returns the key in `state` for each key of the model, and the first error or ""."""
    file_layers = _group_file_layers(state)
    if _is_sorted_alphabetically(file_layers):
        return {}, (
            "the keys are in alphabetical order, as safetensors stores them, but match='order' "
            "needs the order of Paddle's state_dict(): reorder or rename them"
        )
    pairs = list(zip(_list_model_prefixes(mapper), file_layers, strict=False))
    # A layer's keys depend on the file's, since a custom Paddle layer may use PyTorch's names.
    renamed_keys = {prefix + name for prefix, source in pairs for name in file_layers[source]}
    model_layers = _group_model_layers(mapper.get_mappings(renamed_keys))
    file_keys: dict[str, str] = {}
    for index, (prefix, source) in enumerate(pairs):
        model_layer, file_layer = model_layers[prefix], file_layers[source]
        names = _pair_tensor_names(model_layer, file_layer)
        if difference := _find_difference(model_layer, file_layer, names):
            return file_keys, (
                f"{difference} mismatch at layer {index} in definition order: the checkpoint has "
                f"{_describe_layer(source, _get_file_kind(file_layer), file_layer)}, but the model "
                f"has {_describe_model_layer(prefix, model_layer)} in Paddle's layout"
            )
        file_keys |= {prefix + name: source + file_name for name, file_name in names.items()}
    return file_keys, ""


def _group_file_layers(state: dict[Any, Tensor]) -> dict[str, FileLayer]:
    layers: dict[str, FileLayer] = {}
    for key, tensor in state.items():
        if isinstance(key, str) and not is_recurrent_alias(key, state):
            prefix, name = split_key(key)
            layers.setdefault(prefix, {})[name] = tensor
    identities = {prefix: set(map(id, layer.values())) for prefix, layer in layers.items()}
    return {prefix: layers[prefix] for prefix in _drop_repeated_layers(identities)}


def _group_model_layers(mappings: list[ParameterMapping]) -> dict[str, ModelLayer]:
    """Groups by Paddle's keys, under which attention and recurrent layers have sublayers."""
    layers: dict[str, ModelLayer] = {}
    for mapping in mappings:
        for key, part in mapping.split_target().items():
            prefix, name = split_key(key)
            layers.setdefault(prefix, {})[name] = mapping, part
    return layers


def _list_model_prefixes(mapper: ModelMapper) -> list[str]:
    identities = {
        prefix: {
            (get_memory_key(mapping.target), part.storage_offset())
            for mapping, part in layer.values()
        }
        for prefix, layer in _group_model_layers(mapper.default_mappings).items()
    }
    return _drop_repeated_layers(identities)


def _drop_repeated_layers(identities: dict[str, set[Any]]) -> list[str]:
    """The prefixes of the layers that have a tensor which no earlier layer has."""
    prefixes: list[str] = []
    seen: set[Any] = set()
    for prefix, tensor_identities in identities.items():
        if not tensor_identities <= seen:
            prefixes.append(prefix)
            seen |= tensor_identities
    return prefixes


def _is_sorted_alphabetically(layers: dict[str, FileLayer]) -> bool:
    """In Paddle's order a weight precedes its bias, so a sorted state dict was reordered."""
    keys = [prefix + name for prefix, layer in layers.items() for name in layer]
    has_bias = any(layer.keys() >= {"weight", "bias"} for layer in layers.values())
    return len(layers) > 1 and has_bias and keys == sorted(keys)


def _pair_tensor_names(model_layer: ModelLayer, file_layer: FileLayer) -> dict[str, str]:
    """Pairs equal names, and then the remaining tensors of a custom layer in order."""
    names = {name: name for name in model_layer if name in file_layer}
    model_names = [name for name in model_layer if name not in names]
    file_names = [name for name in file_layer if name not in names]
    if not _get_model_kind(model_layer) and len(model_names) == len(file_names):
        names |= dict(zip(model_names, file_names, strict=True))
    return names


def _find_difference(model_layer: ModelLayer, file_layer: FileLayer, names: dict[str, str]) -> str:
    """Returns "kind", "size" or "". A bias on one side only is a missing or unexpected key."""
    kinds = {_get_model_kind(model_layer), _get_file_kind(file_layer)} - {""}
    unpaired = (model_layer.keys() - names.keys()) | (file_layer.keys() - names.values())
    if len(kinds) > 1 or unpaired - {"bias"} or not names:
        return "kind"
    for name, file_name in names.items():
        mapping, part = model_layer[name]
        if not mapping.is_shape_compatible(file_layer[file_name].shape, part.shape):
            return "size"
    return ""


def _get_model_kind(layer: ModelLayer) -> str:
    mapping, _ = next(iter(layer.values()))
    kinds = (kind for kind, (types, _) in _LAYER_KINDS.items() if isinstance(mapping.layer, types))
    return next(kinds, "")


def _get_file_kind(layer: FileLayer) -> str:
    """Only the parameter names distinguish, say, an embedding from a linear layer."""
    name = get_parameter_name(next(iter(layer.values())))
    kinds = (kind for kind, (_, stem) in _LAYER_KINDS.items() if re.match(rf"{stem}_\d+\.", name))
    return next(kinds, "")


def _describe_model_layer(prefix: str, layer: ModelLayer) -> str:
    parts = {name: part for name, (_, part) in layer.items()}
    return _describe_layer(prefix, _get_model_kind(layer), parts)


def _describe_layer(prefix: str, kind: str, tensors: FileLayer) -> str:
    shapes = [f"{name} {list(tensor.shape)}" for name, tensor in tensors.items()]
    return f"the {kind or 'layer'} {prefix.removesuffix('.')!r} with {join_truncated(shapes)}"
