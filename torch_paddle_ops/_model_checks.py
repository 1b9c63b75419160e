"""The argument check of the functions that take a model."""

from typing import Any, TypeVar

from torch import nn

Model = TypeVar("Model", bound=nn.Module)


def check_is_module(function: str, model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"{function}: model is a {type(model).__name__}; expected a torch.nn.Module"
        )
