"""Opens the fused layers that version 0.1.0 pickled, as PyTorch's own layers."""

from typing import Any

from torch import nn


def __getattr__(name: str) -> type:
    if not name.startswith("Deferring"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    layer_class = getattr(nn, name.removeprefix("Deferring"))

    def migrate(layer: nn.Module, state: dict[str, Any]) -> None:
        layer.__class__ = layer_class
        del state["prelu_inplace"], state["only_matrices"]
        layer.__setstate__(state)

    return type(name, (nn.Module,), {"__setstate__": migrate})
