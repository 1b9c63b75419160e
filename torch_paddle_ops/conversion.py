"""Converts torch.nn.PReLU layers to this package's, and back."""

import math
from types import MethodType
from typing import Any

import torch
from torch.nn.utils import parametrize

from ._model_checks import Model, check_is_module
from .fusion import unfuse
from .nn import PReLU
from .ops.operands import CHANNELS_LAST

_ADDED_ATTRIBUTES = {"data_format": "NCHW", "inplace": False, "mode": None}


def set_class(module: torch.nn.Module, new: Any) -> None:
    if parametrize.is_parametrized(module):
        # Such a layer has a subclass that holds its properties, which its copies share.
        new = type(f"Parametrized{new.__name__}", (new,), dict(vars(type(module))))
    old_forward = MethodType(type(module).forward, module)
    module.__class__ = new
    # Wrappers, such as accelerate's hooks, keep the bound method, and leave it behind as `forward`.
    for name, value in list(vars(module).items()):
        if isinstance(value, MethodType) and value == old_forward:
            if name == "forward":
                delattr(module, name)
            else:
                setattr(module, name, MethodType(new.forward, module))


def convert(model: Model) -> Model:
    """Makes every torch.nn.PReLU in the model, or the model itself, a torch_paddle_ops.nn.PReLU.

    The layers stay the same objects, so parameters, sharing, hooks, training flags and state-dict
    keys stay too. Subclasses of torch.nn.PReLU are left alone. Returns the model.
    """
    check_is_module("convert", model)
    for module in model.modules():
        if parametrize.type_before_parametrizations(module) is torch.nn.PReLU:
            set_class(module, PReLU)
            vars(module).update(_ADDED_ATTRIBUTES)
    return model


def _get_unsupported_reason(layer: Any) -> str | None:
    """What this layer does that torch.nn.PReLU cannot."""
    slopes = layer.weight
    if slopes.dim() > 1:
        return f"has slopes of shape {list(slopes.shape)}, not one for each channel"
    if layer.mode is None and slopes.numel() > 1 and CHANNELS_LAST[layer.data_format]:
        return f"has its channels on the last axis (data_format={layer.data_format!r})"
    if layer.inplace:
        return "overwrites its input; if nothing relies on that, set its `inplace` to False"
    return None


def revert(model: Model) -> Model:
    """Undoes `fuse` and `convert` in place, and returns the model.

    If torch.nn.PReLU cannot replace a PReLU, this raises ValueError and changes nothing. Subclasses
    stay, as do the layers that PyTorch has no class for.
    """
    check_is_module("revert", model)
    layers: dict[str, Any] = {
        repr(name) if name else "the model": module
        for name, module in model.named_modules()
        if parametrize.type_before_parametrizations(module) is PReLU
    }
    reasons = {name: _get_unsupported_reason(layer) for name, layer in layers.items()}
    if errors := [f"{name} {reason}" for name, reason in reasons.items() if reason]:
        lines = ["revert: torch.nn.PReLU cannot replace these, so nothing is changed:", *errors]
        raise ValueError("\n  ".join(lines))
    unfuse(model)
    for layer in layers.values():
        set_class(layer, torch.nn.PReLU)
        if layer.mode == "element":  # of a sample with one axis, which is that of the channels
            layer.num_parameters = math.prod(layer.num_parameters)
        for name in _ADDED_ATTRIBUTES:
            delattr(layer, name)
    return model
