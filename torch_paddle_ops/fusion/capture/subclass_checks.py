"""Lets a trace see base tensors in place of the subclasses of `fusion/subclasses.py`.

It follows which input's metadata each value would have, and rejects any step that depends on the
class in another way.
"""

import inspect
import operator
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn

from ..._compat import dynamo
from ..._compat.tracing import Operand, OperandKind
from ...graph.nodes import get_example_value, get_op_name, get_tensors
from ...ops.fast_path import BASE_TENSOR_TYPES, make_base_alias
from ..errors import UnsupportedGraphError
from ..subclasses import MetadataProtocol, convert_outputs, get_protocol
from .graph_checks import is_builtin_operation
from .guards import GuardBuilder
from .results import ResultBuilder

# Their functions ask has_torch_function only to pass the whole call to the class.
_DISPATCHING_FILES = nn.functional.__file__, torch.functional.__file__, inspect.getfile(Tensor)


class _DispatchedError(Exception):
    """Its argument is the name of the function that `__torch_function__` received."""


class _Probe(Tensor):
    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        raise _DispatchedError(function.__name__.partition(".")[0])


def _make_probe(fake: Tensor) -> Tensor:
    return torch.empty([1] * fake.dim(), dtype=fake.dtype, device="meta").as_subclass(_Probe)


class SubclassChecker:
    def __init__(self, guards: GuardBuilder) -> None:
        self.inputs: dict[fx.Node, Tensor] = {}  # those of a subclass, by placeholder
        self.alias_variables: dict[fx.Node, str] = {}  # in the guard, by placeholder
        self._guards = guards
        self._aliases: dict[int, Tensor] = {}  # by the id of the input
        self._sources: dict[fx.Node, fx.Node | None] = {}
        self._class: Any = Tensor
        self._protocol = MetadataProtocol()

    def get_traced_value(self, value: Any) -> Any:
        """Returns what the trace sees in place of an object that it reads."""
        cls = type(value)
        if cls in BASE_TENSOR_TYPES or not issubclass(cls, Tensor):
            return value
        if id(value) not in self._aliases:
            if isinstance(protocol := get_protocol(value, *self.inputs.values()), str):
                raise UnsupportedGraphError(
                    f"uses the tensor subclass {cls.__name__}, which {protocol}"
                )
            self._class, self._protocol = cls, protocol
            self._aliases[id(value)] = make_base_alias(value)
        return self._aliases[id(value)]

    def add_substituted_input(self, placeholder: fx.Node, tensor: Tensor) -> None:
        self.inputs[placeholder], self._sources[placeholder] = tensor, placeholder

    def _get_source(self, node: fx.Node) -> fx.Node | None:
        """The input whose metadata the node's tensors would have, or None for base tensors."""
        if node not in self._sources:
            sources = self._get_sources(node.all_input_nodes) if get_tensors(node) else []
            self._sources[node] = sources[0] if sources else None
        return self._sources[node]

    def _get_sources(self, nodes: Iterable[fx.Node]) -> list[fx.Node]:
        return [*dict.fromkeys(filter(None, map(self._get_source, nodes)))]

    def _raise_unsupported(self, action: str) -> NoReturn:
        raise UnsupportedGraphError(f"{action} a {self._class.__name__}")

    def _get_dispatched_name(self, node: fx.Node) -> str:
        """The function that `__torch_function__` gets first. Some, such as `tensor`, bypass it."""

        def get_argument(operand: fx.Node) -> Any:
            value = get_example_value(operand)
            return _make_probe(value) if self._get_source(operand) else value

        try:
            with suppress(dynamo.FakeNodeError, TypeError, IndexError, AttributeError):
                dynamo.run_fake_node(node, *fx.map_arg((node.args, node.kwargs), get_argument))
        except _DispatchedError as dispatched:
            return dispatched.args[0]
        return ""

    def _follows_protocol(self, node: fx.Node) -> bool:
        name, cls = get_op_name(node), self._class
        is_overridden = node.op == "call_method" and (
            getattr(cls, name, None) is not getattr(Tensor, name, None)
        )
        if is_overridden or not is_builtin_operation(node):
            return False
        operands = [operand for operand in node.all_input_nodes if self._get_source(operand)]
        if not all(isinstance(get_example_value(operand), Tensor) for operand in operands):
            return node.target in (operator.getitem, getattr)  # of a tuple of results
        if not get_tensors(node):
            return True
        # Such a call may return a later operand, whose metadata the first one's then replaces.
        returns_operand = len(get_tensors(node)) > 1 or node.kwargs.get("out") is not None
        if returns_operand and len(self._get_sources(operands)) > 1:
            return False
        dispatched_name = self._get_dispatched_name(node)
        is_syntax = node.target in (getattr, getattr(operator, name, None))
        is_dispatched = bool(dispatched_name) if is_syntax else dispatched_name == name
        return is_dispatched and not self._protocol.is_exception(dispatched_name, node)

    def check_node(self, node: fx.Node) -> None:
        if self._get_sources(node.all_input_nodes) and not self._follows_protocol(node):
            self._raise_unsupported(
                f"calls {get_op_name(node)}, which may not keep the metadata of"
            )

    def get_operand_source(self, operand: Operand) -> fx.Node | None:
        return self._get_source(operand.node) if operand.kind is OperandKind.TENSOR else None

    def check_class_query(self, operand: Operand, classes: Iterable[Any] | None = None) -> None:
        """For isinstance with these classes. Without them, for a read of the class itself."""
        if self.get_operand_source(operand) and (
            classes is None
            or any(
                cls in (nn.Parameter, nn.Buffer)  # which read an attribute of the tensor
                or issubclass(self._class, cls) != issubclass(Tensor, cls)
                for cls in classes
            )
        ):
            self._raise_unsupported("depends on the class of")

    def check_override_query(self, operands: Iterable[Operand], filename: str) -> None:
        """For has_torch_function, which is False in the trace."""
        sources = [*map(self.get_operand_source, operands)]
        is_equivalent = filename in _DISPATCHING_FILES and set(sources[1:]) <= {*sources[:1], None}
        if any(sources) and not is_equivalent:
            self._raise_unsupported("calls has_torch_function on")

    def add_conversions(self, result: ResultBuilder) -> None:
        """Makes the guard convert the inputs to base tensors, and `result` the outputs back."""
        if not self.inputs:
            return
        guards, bind = self._guards, self._guards.bind
        names = [*map(guards.get_name, self.inputs.values())]
        guards.require(f"{bind(get_protocol)}({', '.join(names)}) is {bind(self._protocol)}")
        aliases = [guards.load(f"{bind(make_base_alias)}({name})") for name in names]
        self.alias_variables = dict(zip(self.inputs, aliases, strict=True))
        indices = {placeholder: index for index, placeholder in enumerate(self.inputs)}
        source_indices = {
            index: indices[source]
            for index, node in enumerate(result.outputs)
            if node not in indices and (source := self._get_source(node))
        }
        inputs = result.add_guard_variable(f"({', '.join(names)},)")
        alias_values = result.add_guard_variable(f"({', '.join(aliases)},)")
        arguments = f"outputs, {bind(source_indices)}, {inputs}, {alias_values}"
        result.statements[:0] = [
            f"outputs = {bind(convert_outputs)}({arguments})",
            *(
                f"outputs[{index}] = {inputs}[{indices[node]}]"
                for index, node in enumerate(result.outputs)
                if node in indices
            ),
        ]

    def release(self) -> None:
        self.inputs.clear()
        self._aliases.clear()
