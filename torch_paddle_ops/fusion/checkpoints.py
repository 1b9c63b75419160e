"""Makes a checkpoint's recomputation run as its first pass did.

A fused call saves other tensors than its layers do, and a non-reentrant checkpoint matches the two
passes' tensors by position. So a hook or mode that is active in only one pass must have no effect.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from .._compat.module_calls import get_checkpoint_frame, get_saved_tensor_hooks

# By decision key: the decisions of each checkpoint, and those that each recomputation has not used.
_recorded: WeakKeyDictionary[Any, dict[object, list[Any]]] = WeakKeyDictionary()
_remaining: WeakKeyDictionary[Any, dict[object, list[Any]]] = WeakKeyDictionary()


def replay_decision_on_recompute(owner: object, decide: Callable[..., Any], *arguments: Any) -> Any:
    """Returns decide(*arguments), or in a recomputation what that returned in the first pass."""
    hooks = get_saved_tensor_hooks(True)
    if hooks is None:
        return decide(*arguments)
    checkpoint, is_recomputing = get_checkpoint_frame(hooks[0])
    if checkpoint is None:
        return decide(*arguments)
    decision_key = owner, decide
    decisions = _recorded.setdefault(checkpoint, defaultdict(list))[decision_key]
    if not is_recomputing:
        decisions.append(decide(*arguments))
        return decisions[-1]
    remaining = _remaining.setdefault(hooks[0], {}).setdefault(decision_key, decisions[::-1])
    return remaining.pop() if remaining else decide(*arguments)
