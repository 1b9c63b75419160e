"""Finds the state dicts in a nested checkpoint, and selects the one that fits the model."""

import re
from collections import deque
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .errors import CheckpointError, join_truncated, raise_if_errors
from .limits import MAX_STATE_DICTS
from .mapping import ModelMapper
from .pairing import Pairing, pair_tensors

# Such as linear_0.w_0_moment1_0, or the same after a name that the parameter was given.
_OPTIMIZER_KEY = re.compile(r".*(\.[wb]_\d+_[a-z]\w*|_moment\d|_velocity|_pow_acc)_\d+")
_SELECTION_HINT = "Select one from the result of read_paddle, and pass it to load_paddle"
# () or (the parent's path, a key). A flat tuple per container would multiply memory by the depth.
KeyPath = tuple[Any, ...]


def select_pairing(mapper: ModelMapper, checkpoint: Any, strict: bool, match: str) -> Pairing:
    """Pairs the model with the one state dict that fits. An exact fit precedes partial ones."""
    candidates = _find_state_dicts(checkpoint)
    exact: list[int] = []
    partial: list[int] = []
    scores = []
    for index, (_, state) in enumerate(candidates):
        pairing = pair_tensors(mapper, state, match)
        if not any(pairing.list_errors(strict)):
            (partial if any(pairing.list_errors(strict=True)) else exact).append(index)
        scores.append((pairing.paired_count, index in partial[-1:], len(state)))
    closest = scores.index(max(scores))
    # A size mismatch in the closest state dict must not select another that shares a few keys.
    fitting = exact or (partial if closest in partial else [])
    if len(fitting) > 1:
        paths = join_truncated([_format_path(candidates[index][0]) for index in fitting])
        raise CheckpointError(
            f"has {len(fitting)} state dicts that fit the model, at {paths}. {_SELECTION_HINT}"
        )
    path, state = candidates[fitting[0] if fitting else closest]
    summary = f"does not match the model at {_format_path(path)}" if path else ""
    if len(candidates) > 1:
        paths = join_truncated([_format_path(other_path) for other_path, _ in candidates])
        summary = (
            f"has state dicts at {paths}, and none fits the model. "
            f"The closest is at {_format_path(path)}"
        )
    pairing = pair_tensors(mapper, state, match)
    raise_if_errors(*pairing.list_errors(strict), summary=summary)
    return pairing


def _find_state_dicts(checkpoint: Any) -> list[tuple[KeyPath, dict[Any, Tensor]]]:
    """The tensors of each mapping that has any, except for optimizers' states."""
    found, has_optimizer, visited = [], False, {id(checkpoint): checkpoint}
    queue: deque[tuple[KeyPath, Any]] = deque([((), checkpoint)])
    while queue:
        path, container = queue.popleft()
        if isinstance(container, Mapping):
            state = _get_tensors(container)
            if state and all(isinstance(k, str) and _OPTIMIZER_KEY.fullmatch(k) for k in state):
                has_optimizer = True
                container = {k: v for k, v in container.items() if k != "master_weights"}
            elif state:
                found.append((path, state))
            items: Any = container.items()
        else:
            items = enumerate(container) if isinstance(container, list | tuple) else ()
        if len(found) > MAX_STATE_DICTS:
            raise CheckpointError(
                f"exceeds the limit of {MAX_STATE_DICTS} state dicts. {_SELECTION_HINT}"
            )
        for key, value in items:
            if isinstance(value, Mapping | list | tuple) and id(value) not in visited:
                visited[id(value)] = value
                queue.append(((path, key), value))
    if not found and has_optimizer:
        raise CheckpointError("holds an optimizer's state; expected the layers' .pdparams file")
    if not found and not isinstance(checkpoint, Mapping):
        kind = "one array" if isinstance(checkpoint, Tensor) else f"a {type(checkpoint).__name__}"
        raise CheckpointError(f"holds {kind}; expected a layer's state_dict()")
    return found or [((), {})]


def _get_tensors(mapping: Mapping[Any, Any]) -> dict[Any, Tensor]:
    for key, value in mapping.items():
        # Ignoring NumPy's or Paddle's arrays would report them as missing keys.
        is_array = hasattr(value, "__array__") and getattr(value, "ndim", 0) > 0
        if is_array and not isinstance(value, Tensor):
            raise CheckpointError(
                f"holds {key!r} as a {type(value).__module__}.{type(value).__name__}; "
                "expected a torch.Tensor, as read_paddle returns"
            )
    return {key: value for key, value in mapping.items() if isinstance(value, Tensor)}


def _format_path(path: KeyPath) -> str:
    subscripts = []
    while path:
        path, key = path
        subscripts.append(f"[{key!r}]")
    return "".join(reversed(subscripts)) or "the top level"
