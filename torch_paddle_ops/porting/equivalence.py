"""Finds values with which a PyTorch layer would compute other outputs than Paddle's layer."""

from collections.abc import Callable, Iterator

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from .mapping import iterate_local_tensors

_MIN_NORM = 1e-12  # Paddle's weight norm divides by at least this


def find_output_mismatches(
    model: nn.Module, get_new_value: Callable[[Tensor], Tensor | None]
) -> Iterator[str]:
    """One message per mismatch. `get_new_value` returns what a model's tensor would load."""
    for name, layer in model.named_modules():
        tensors = {local_name: tensor for local_name, tensor, _ in iterate_local_tensors(layer)}
        for check in _check_padding_row, _check_weight_norms:
            for message in check(layer, tensors, get_new_value):
                yield f"{repr(name) if name else 'the model'} {message}"


def _check_padding_row(
    layer: nn.Module, tensors: dict[str, Tensor], get_new_value: Callable[[Tensor], Tensor | None]
) -> Iterator[str]:
    if not isinstance(layer, nn.Embedding) or (index := layer.padding_idx) is None:
        return
    # With a weight norm or a spectral norm, the row is zero if one of its factors is.
    has_nonzero_row = [
        bool(value.expand(layer.num_embeddings, -1)[index].to(tensors[name].dtype).any())
        for name in ("weight", "weight_orig", "weight_v", "weight_g")
        if name in tensors and (value := get_new_value(tensors[name])) is not None and value.dim()
    ]
    if has_nonzero_row and all(has_nonzero_row):
        yield (
            f"has padding_idx={index}, but row {index} of its weight is not zero in the file. "
            "PyTorch would return that row where Paddle returns zeros. Set padding_idx=None and, "
            "if Paddle's layer has a padding_idx, mask the output with "
            f".masked_fill((ids == {index}).unsqueeze(-1), 0), which keeps the row for a tied head"
        )


def _check_weight_norms(
    layer: nn.Module, tensors: dict[str, Tensor], get_new_value: Callable[[Tensor], Tensor | None]
) -> Iterator[str]:
    for name in (name.removesuffix("_v") for name in tensors if name.endswith("_v")):
        # The hook stores the weight as an attribute. Other tensors named *_v are the user's own.
        is_computed = name in vars(layer) or is_parametrized(layer, name)
        magnitude, direction = tensors.get(f"{name}_g"), tensors[f"{name}_v"]
        if not is_computed or magnitude is None or (value := get_new_value(direction)) is None:
            continue
        squared_norms = value.to(direction.dtype).float().square().sum_to_size(magnitude.shape)
        if (squared_norms < _MIN_NORM**2).any():
            yield (
                f"has a weight norm, but a slice of {name}_v has a norm below {_MIN_NORM} in the "
                "file. Paddle clamps that norm and PyTorch does not, so zeros would become NaN. "
                "Call remove_weight_norm in Paddle before saving, and load without the weight norm"
            )
