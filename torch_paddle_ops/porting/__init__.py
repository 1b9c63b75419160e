"""read_paddle and load_paddle: check the arguments, run the stages, and copy."""

import contextlib
import io
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import IO, Any, Literal

import torch

from .._model_checks import Model, check_is_module
from .copies import plan_copies
from .errors import CheckpointError
from .files import is_safetensors, read_checkpoint
from .mapping import ModelMapper
from .selection import select_pairing

__all__ = ["load_paddle", "read_paddle"]
PathOrFile = str | os.PathLike[str] | IO[bytes]


def read_paddle(path: PathOrFile) -> Any:
    """Returns what paddle.save wrote: the same nesting, keys and layouts, with CPU tensors.

    Needs neither Paddle nor NumPy, and runs no code from the file. Keys of one dict that name
    the same parameter share a tensor. A file that cannot be read raises a ValueError.
    """
    with _open_checkpoint("read_paddle", path, "a path or a seekable binary file") as file:
        return read_checkpoint(file)


def load_paddle(
    model: Model,
    path: PathOrFile | Mapping[Any, Any],
    *,
    strict: bool = True,
    match: Literal["name", "order"] = "name",
) -> Model:
    """Loads a file of paddle.save, or a mapping from read_paddle, and returns the model.

    From a nested checkpoint it takes the one state dict that fits. `strict=False` permits missing
    and unexpected keys, and warns with both lists. `match="order"` pairs the layers in definition
    order instead of by name. On any mismatch it raises a ValueError, and the model is unchanged.
    """
    check_is_module("load_paddle", model)
    if not isinstance(strict, bool):
        raise TypeError(f"load_paddle: strict is a {type(strict).__name__}; expected a bool")
    if match not in ("name", "order"):
        raise ValueError(f"load_paddle: match is {match!r}; expected 'name' or 'order'")
    with contextlib.ExitStack() as stack:
        if isinstance(path, Mapping):
            stack.enter_context(_convert_errors("load_paddle", "the mapping"))
            checkpoint = path
        else:
            expected = "a path, a seekable binary file or a mapping"
            file = stack.enter_context(_open_checkpoint("load_paddle", path, expected))
            if match == "order" and is_safetensors(file):
                raise CheckpointError(
                    "is a safetensors file, which does not store the definition order that "
                    "match='order' needs: reorder or rename the keys that read_paddle returns"
                )
            checkpoint = read_checkpoint(file)
        pairing = select_pairing(ModelMapper(model), checkpoint, strict, match)
        copies = plan_copies(model, pairing)
    if pairing.missing_keys or pairing.unexpected_keys:  # first, since a filter may make it raise
        warnings.warn(
            f"load_paddle: missing keys {pairing.missing_keys}, "
            f"unexpected keys {pairing.unexpected_keys}",
            stacklevel=2,
        )
    with torch.inference_mode():  # unlike no_grad, it can also write tensors that were made in it
        for target, value in copies:
            target.copy_(value)
    return model


@contextlib.contextmanager
def _open_checkpoint(function: str, path: Any, expected: str) -> Iterator[IO[bytes]]:
    is_path = isinstance(path, str | os.PathLike)
    if not is_path and (isinstance(path, io.TextIOBase) or not hasattr(path, "seek")):
        raise TypeError(f"{function}: path is a {type(path).__name__}; expected {expected}")
    with (
        open(path, "rb") if is_path else contextlib.nullcontext(path) as file,
        _convert_errors(function, getattr(file, "name", "the file")),
    ):
        yield file


@contextlib.contextmanager
def _convert_errors(function: str, checkpoint_name: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise ValueError(f"{function}: {checkpoint_name} {error}") from error.__cause__
