"""The tensor subclasses that only carry metadata, such as MONAI's MetaTensor.

A graph runs on base tensors that alias them. The class's own `__torch_function__` then converts
each output once, which gives what converting the result of every operation would have given.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor, fx

from .._compat.core import has_own_storage
from ..graph.nodes import get_example_value
from ..ops.fast_path import call_with_history

# A class may define these, since no tensor operation calls them.
_UNUSED_NAMES = frozenset(
    (
        *("__module__", "__doc__", "__dict__", "__weakref__", "__annotations__", "__slots__"),
        *("__firstlineno__", "__static_attributes__", "__annotate_func__", "__annotations_cache__"),
        *("__new__", "__init__", "__repr__", "__str__", "__format__", "__init_subclass__"),
        *("__deepcopy__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"),
    )
)
# Tensor does not have these, but Python would call them.
_IMPLICIT_NAMES = "__call__", "__del__", "__getattr__", "__imatmul__"


class MetadataProtocol(NamedTuple):
    """A `__torch_function__` that computes as Tensor does, and gives each result the class and the
    metadata of the first operand that has them.
    """

    module_prefixes: tuple[str, ...] = ()  # of the classes that implement it
    # Whether a call follows another rule. Takes the name that `__torch_function__` would see.
    is_exception: Callable[[str, fx.Node], bool] = lambda name, node: False
    common_attribute: str = ""  # the rule holds only if all operands have the same value


def _selects_samples(name: str, node: fx.Node) -> bool:
    """MONAI selects the samples' metadata too."""
    if name == "unbind":
        dim = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", 0)
        return type(dim) is not int or dim == 0
    if name != "__getitem__":
        return False
    index = node.args[1]
    first_index = index[0] if isinstance(index, tuple) and index else index
    has_samples = get_example_value(node.args[0]).dim() > 0  # or else MONAI raises
    return not has_samples or first_index not in (slice(None), Ellipsis, None)


def _copies_input(name: str, node: fx.Node) -> bool:
    """torchvision keeps the class through these, even where other results are base tensors."""
    is_copy = name in ("clone", "to", "detach", "pin_memory")
    return is_copy and node.all_input_nodes[0].op == "placeholder"


# By the module that defines `__torch_function__`. Any other may change what a function computes.
_PROTOCOLS = {
    Tensor.__torch_function__.__module__: MetadataProtocol(),
    "monai.data.meta_tensor": MetadataProtocol(("monai.data.",), _selects_samples, "is_batch"),
    "torchvision.tv_tensors._tv_tensor": MetadataProtocol(
        ("torchvision.tv_tensors.",), _copies_input
    ),
}


@cache
def _get_reserved_names(cls: type) -> frozenset[str]:
    return frozenset((*dir(cls), *_IMPLICIT_NAMES)) - _UNUSED_NAMES


def _get_class_protocol(cls: Any) -> MetadataProtocol | str:
    function = getattr(cls.__torch_function__, "__func__", None)
    # A wrapper copies `__module__`, but has its own globals.
    protocol = _PROTOCOLS.get(getattr(function, "__globals__", {}).get("__name__", ""))
    if protocol is None:
        return "has an unknown __torch_function__"
    prefixes = protocol.module_prefixes
    known_base = next(
        (each for each in cls.__mro__ if each.__module__.startswith(prefixes)), Tensor
    )
    reserved_names = _get_reserved_names(known_base)
    for base in cls.__mro__:
        is_known = base in known_base.__mro__
        if not is_known and (overrides := reserved_names.intersection(vars(base))):
            return f"overrides {min(overrides)}"
    return protocol


def get_protocol(first: Tensor, *others: Tensor) -> MetadataProtocol | str:
    """Returns the protocol of a graph's subclass inputs, or else a clause on why there is none."""
    cls = type(first)
    if isinstance(protocol := _get_class_protocol(cls), str):
        return protocol
    for tensor in first, *others:
        if type(tensor) is not cls:
            return f"is combined with a {type(tensor).__name__}"
        if not has_own_storage(tensor):
            return "is not a strided tensor with its own storage"
        if overrides := _get_reserved_names(Tensor).intersection(vars(tensor)):
            return f"overrides {min(overrides)}"
    name = protocol.common_attribute
    if name and any(getattr(tensor, name) != getattr(first, name) for tensor in others):
        return f"differs from another one in {name}"
    return protocol


def _select_output(source: Tensor, output: Tensor) -> Tensor:
    """Stands for the graph's operations. MONAI caches each function that it sees, so it is one."""
    return output


def convert_outputs(
    outputs: Sequence[Any],
    source_indices: dict[int, int],
    inputs: Sequence[Any],
    aliases: Sequence[Tensor],
) -> list[Any]:
    """`source_indices` maps an output's index to that of the input whose metadata it gets.

    `aliases` are the base tensors that the graph took for `inputs`.
    """
    results = list(outputs)
    # An operation that returns its operand, as an in-place one does, returns the same object.
    converted = dict(zip(map(id, aliases), inputs, strict=True))
    for index, source_index in source_indices.items():
        output, source = outputs[index], inputs[source_index]
        arguments = source, converted.get(id(output), output)
        results[index] = call_with_history(
            output, source.__torch_function__, _select_output, (type(source),), arguments
        )
        converted.setdefault(id(output), results[index])
    return results
