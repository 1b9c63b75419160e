"""Counts layers without `fusion_report`: in the eager model's calls, and in a fused profile."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torch_paddle_ops.graph.layer_kinds import ACTIVATION_KIND, NORM_KIND

# Parts of the names of the classes that compute a batch or group norm by tensor arithmetic.
_EXPANDED_NORM_CLASSES = "FrozenBatchNorm", "GlobLN", "GlobalLayerNorm"
_NORM_KERNEL = torch.ops.paddle_ops.norm_forward.default
_EPS_INDEX = [argument.name for argument in _NORM_KERNEL._schema.arguments].index("eps")

ActivationKey = tuple[str, tuple[int, ...]]  # the operation's name and its input's shape


def _make_key(name: str, shape: Any) -> ActivationKey:
    return name.removesuffix("_"), tuple(shape)


class _Activation(NamedTuple):
    call_index: int
    key: ActivationKey


class EagerCounter(TorchFunctionMode):
    """An activation is beside a norm if it reads the norm's output, or the norm reads its output.

    A sum and an inactive dropout may lie between the norm and the activation after it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.norm_count = 0
        self.activations: list[_Activation] = []
        self.adjacent_activations: set[_Activation] = set()
        # By id: the tensor, so that the id stays valid, and the operation that last wrote it.
        self._producers: dict[int, tuple[Tensor, _Activation | str | None]] = {}

    def _get_producer(self, x: object) -> _Activation | str | None:
        return self._producers.get(id(x), (None, None))[1]

    def _add_norm(self, x: Tensor, out: Tensor) -> None:
        self.norm_count += 1
        if isinstance(producer := self._get_producer(x), _Activation):
            self.adjacent_activations.add(producer)
        self._producers[id(out)] = out, "norm"

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        out = function(*args, **kwargs or {})
        if not (isinstance(out, Tensor) and args):
            return out
        name, producer = getattr(function, "__name__", ""), self._get_producer(args[0])
        if NORM_KIND.has_op(name):
            self._add_norm(args[0], out)
        elif ACTIVATION_KIND.has_op(name):
            activation = _Activation(len(self.activations), _make_key(name, out.shape))
            self.activations.append(activation)
            if producer in ("norm", "sum"):
                self.adjacent_activations.add(activation)
            self._producers[id(out)] = out, activation
        elif name.strip("_") in ("add", "iadd"):
            follows_norm = "norm" in map(self._get_producer, args)
            self._producers[id(out)] = out, "sum" if follows_norm else None
        return out

    def run(self, model: nn.Module, forward: Callable[[], Any]) -> None:
        with ExitStack() as stack:
            for layer in model.modules():
                if any(part in type(layer).__name__ for part in _EXPANDED_NORM_CLASSES):
                    hook = layer.register_forward_hook(lambda _, xs, y: self._add_norm(xs[0], y))
                    stack.enter_context(hook)
            with self:
                forward()
        self._producers.clear()


class FusedProfile(NamedTuple):
    kernel_norm_count: int
    aten_activations: Counter[ActivationKey]


def profile_forward(forward: Callable[[], Any]) -> FusedProfile:
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        forward()
    norm_count, activations = 0, Counter[ActivationKey]()
    for event in profile.function_events:
        namespace, _, name = event.name.partition("::")
        is_nested = event.cpu_parent is not None and event.cpu_parent.name.startswith("aten::")
        if event.name == _NORM_KERNEL.name():
            norm_count += event.concrete_inputs[_EPS_INDEX] > 0  # it is 0 in a call with no norm
        elif namespace == "aten" and ACTIVATION_KIND.has_op(name) and not is_nested:
            activations[_make_key(name, event.input_shapes[0])] += 1
    return FusedProfile(norm_count, activations)


def count_adjacent_on_kernels(eager: EagerCounter, fused: FusedProfile) -> int:
    """A lower bound: a remaining activation counts as adjacent unless its key shows otherwise."""
    adjacent = Counter(activation.key for activation in eager.adjacent_activations)
    known_keys = {activation.key for activation in eager.activations}
    unknown_count = sum(n for key, n in fused.aten_activations.items() if key not in known_keys)
    return max(0, (adjacent - fused.aten_activations).total() - unknown_count)
