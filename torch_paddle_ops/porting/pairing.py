"""Pairs the model's tensors with those of one state dict, by keys and shapes alone."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .mapping import ModelMapper, ParameterMapping, get_memory_key, is_recurrent_alias
from .order import pair_keys_by_order


@dataclass
class Source:
    """An entry of the state dict, and the view of the model's tensor that receives it."""

    mapping: ParameterMapping
    key: str
    value: Tensor
    target: Tensor

    def describe_target(self) -> str:
        return (
            "the model" if self.mapping.name == self.key else f"the model's {self.mapping.name!r}"
        )


@dataclass
class Pairing:
    paired_count: int = 0  # of keys
    # For each tensor of the model, the sources under each of its names that the state dict has.
    sources: list[list[list[Source]]] = field(default_factory=list)
    counters: list[Tensor] = field(default_factory=list)  # Paddle has no num_batches_tracked
    missing_keys: list[str] = field(default_factory=list)
    unexpected_keys: list[Any] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    def list_errors(self, strict: bool) -> list[list[str]]:
        """The errors by category. All categories are empty if the state dict fits."""
        if not strict and (self.sources or self.errors):
            return [self.errors]
        return [
            [] if strict else ["no key matches, so nothing would be loaded"],
            [f"missing key {key!r}" for key in self.missing_keys],
            [f"unexpected key {key!r}" for key in self.unexpected_keys],
            self.errors,
        ]


def pair_tensors(mapper: ModelMapper, state: dict[Any, Tensor], match: str) -> Pairing:
    if match == "order":
        file_keys, error = pair_keys_by_order(mapper, state)
        if error:  # every later pair may be shifted, so its errors would be noise
            return Pairing(len(file_keys), errors=[error])
    else:
        file_keys = {key: key for key in state}
    mappings, pairing = mapper.get_mappings(file_keys), Pairing()
    tied_mappings: dict[Any, list[ParameterMapping]] = {}
    for mapping in mappings:
        if mapping.keys:
            tied_mappings.setdefault(get_memory_key(mapping.target), []).append(mapping)
    incomplete_layers = set()
    for tied in tied_mappings.values():
        # Paddle ties an output layer by multiplying with the embedding, so it has one name there.
        found = [mapping for mapping in tied if all(key in file_keys for key in mapping.keys)]
        if not found:
            found = [max(tied, key=lambda mapping: len(file_keys.keys() & mapping.keys))]
            pairing.missing_keys += [key for key in found[0].keys if key not in file_keys]
            incomplete_layers.add(id(found[0].layer))
        sources = [_list_sources(mapping, state, file_keys) for mapping in found]
        if sources[0]:
            pairing.sources.append(sources)
        pairing.errors += [
            _get_size_error(s) for group in sources for s in group if _has_size_mismatch(s)
        ]
    pairing.counters = [
        m.target for m in mappings if not m.keys and id(m.layer) not in incomplete_layers
    ]
    paired_keys = [file_keys[key] for m in mappings for key in m.keys if key in file_keys]
    # Paddle saves a layer that is registered twice under both names.
    loaded_ids = {id(state[key]) for key in paired_keys}
    pairing.paired_count = len(paired_keys)
    pairing.unexpected_keys = [
        key
        for key, value in state.items()
        if id(value) not in loaded_ids and not is_recurrent_alias(key, state)
    ]
    return pairing


def _list_sources(
    mapping: ParameterMapping, state: dict[Any, Tensor], file_keys: dict[str, str]
) -> list[Source]:
    return [
        Source(mapping, file_keys[key], state[file_keys[key]], part)
        for key, part in mapping.split_target().items()
        if key in file_keys
    ]


def _has_size_mismatch(source: Source) -> bool:
    return not source.mapping.is_shape_compatible(source.value.shape, source.target.shape)


def _get_size_error(source: Source) -> str:
    is_transposed = source.mapping.is_transposed and source.target.dim() == 2
    return (
        f"size mismatch: {source.key!r} has shape {list(source.value.shape)}, but "
        f"{source.describe_target()} needs {list(source.target.shape)}"
        + (", which it transposes" if is_transposed else "")
    )
