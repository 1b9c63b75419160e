"""Turns one call of a module into a rewritten graph, with the guard that says when it is valid."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from .._compat import dynamo, tracing
from .._compat.tracing import Tracer, TracerError
from .._libraries import is_cuda_ready
from ..graph.nodes import get_example_value, get_tensors
from ..graph.passes import run_passes
from .capture.graph_checks import check_graph
from .capture.guards import GuardBuilder
from .capture.thread import Modes, get_modes, run_in_thread, set_thread_modes
from .capture.trace_checks import TraceChecker
from .errors import UnsupportedGraphError
from .graph_report import GraphReporter
from .replay.eligibility import ReplayableGraph, analyze_graph
from .report import GraphReport


class CacheEntry(NamedTuple):
    # These two take (module, args, kwargs), and return the graph's inputs and the existing objects
    # that the result holds. The first returns False if the entry is not valid for the call.
    check_guards: Callable[..., Any]
    load_values: Callable[..., Any]
    run_graph: Callable[..., Any]
    build_result: Callable[..., Any]  # from the graph's outputs and those objects
    replayable: ReplayableGraph | str | None  # or why not; None if it uses no GPU
    is_dynamic: bool  # it has symbolic sizes
    has_default_device: bool
    report: GraphReport


def run_eager_forward(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return module.forward(*args, **kwargs)


def _enter_autocast(contexts: list[Any], *settings: Any) -> None:
    contexts.append(dynamo.enter_autocast(*settings))


def _exit_autocast(contexts: list[Any]) -> None:
    dynamo.exit_autocast(contexts.pop())


def _compile_graph(graph: fx.Graph) -> Callable[..., Any]:
    """A graph has no `finally`, so an error in it would leave its no_grad or autocast active."""
    if not any(node.target in dynamo.MODE_SWITCHES for node in graph.nodes):
        return dynamo.compile_to_function(graph)
    with graph.inserting_before():
        open_contexts = graph.placeholder("open_contexts")
    for node in graph.nodes:
        if node.target is dynamo.enter_autocast:
            node.target, node.args = _enter_autocast, (open_contexts, *node.args)
        elif node.target is dynamo.exit_autocast:
            node.target, node.args = _exit_autocast, (open_contexts,)
    function = dynamo.compile_to_function(graph)

    def run(*inputs: Any) -> Any:
        contexts: list[Any] = []
        grad_mode = torch.is_grad_enabled()
        try:
            return function(contexts, *inputs)
        except BaseException:
            while contexts:
                _exit_autocast(contexts)
            torch.set_grad_enabled(grad_mode)
            raise

    return run


def _finish_graph(graph: fx.Graph, outputs: list[fx.Node]) -> None:
    """Adds the output node, and removes the inputs and sizes that nothing uses."""
    graph.output(tuple(outputs))
    for node in reversed(graph.nodes):
        is_size = isinstance(get_example_value(node), torch.SymInt | torch.Size)
        if not node.users and (is_size or node.op == "placeholder"):
            graph.erase_node(node)


def _get_graph_arguments(graph: fx.Graph, variables: dict[fx.Node, str]) -> str:
    """An expression for each placeholder, from the guard's variable for each input tensor."""
    expressions: dict[object, str] = {**variables}  # type: ignore[dict-item]
    for node, variable in variables.items():
        for method in "stride", "size":
            for axis, size in enumerate(getattr(get_example_value(node), method)()):
                expressions[tracing.get_symbol(size)] = f"{variable}.{method}({axis})"
    placeholders = (node for node in graph.nodes if node.op == "placeholder")
    keys = [n if n in variables else tracing.get_symbol(get_example_value(n)) for n in placeholders]
    if not all(key in expressions for key in keys):
        raise UnsupportedGraphError("has an input that cannot be guarded")
    return "".join(f"{expressions[key]}, " for key in keys)


def _add_tensor_guards(guards: GuardBuilder, tracer: Tracer, modes: Modes) -> None:
    inputs = tracer.get_input_tensors()
    names, fakes = [*map(guards.get_name, inputs.values())], [*map(get_example_value, inputs)]
    with torch.inference_mode(modes.is_inference):  # the guard records this thread's modes
        set_thread_modes(modes)
        check = tracing.make_tensor_guard([*inputs.values()], fakes)
    guards.require(f"{guards.bind(check)}({', '.join(names)})")
    for name, fake, tensor in zip(names, fakes, inputs.values(), strict=True):
        if type(tensor) is torch.Tensor and fake.dim() > 1:  # most likely an argument
            sizes = [f"{name}.size({i}) == {n}" for i, n in enumerate(fake.shape) if type(n) is int]
            rank = f"not {name}.is_nested and {name}.dim() == {fake.dim()}"
            guards.require_early(name, " and ".join((rank, *sizes)))
    pairs = zip(names, fakes, strict=True)
    if symbolic := {name: fake for name, fake in pairs if tracing.has_symbolic_sizes(fake)}:
        tensors = ", ".join(f"'t{index}': {name}" for index, name in enumerate(symbolic))
        condition = tracer.get_shape_guard([*symbolic.values()]) or "True"
        guards.require(f"(L := {{{tensors}}}) and ({condition})")


def _add_mode_guard(guards: GuardBuilder, graph: fx.Graph, modes: Modes) -> None:
    uses_cuda = any(tensor.is_cuda for node in graph.nodes for tensor in get_tensors(node))
    if uses_cuda and modes.cuda_device is None:  # the trace saw no GPU
        raise UnsupportedGraphError("initializes CUDA")
    expected = tuple(modes if uses_cuda else modes._replace(cuda_device=None))
    guards.require(f"{guards.bind(get_modes)}({uses_cuda}) == {guards.bind(expected)}")


class GraphCache:
    """The graphs of all submodules with one structure key: identical blocks are traced once."""

    def __init__(self, inplace: bool, cuda_graphs: bool, is_submodule: bool) -> None:
        self.inplace, self.cuda_graphs, self.is_submodule = inplace, cuda_graphs, is_submodule
        self.entries: list[CacheEntry] = []
        self.failures: dict[Any, list[str]] = {}  # the reasons, by call key
        self._shape_history: list[Any] = []

    def capture(
        self, module: nn.Module, args: Any, kwargs: Any, has_default_device: bool
    ) -> CacheEntry | Exception:
        """Returns a new entry, an UnsupportedGraphError, or any other error of this package."""
        for gpu in {p.get_device() for p in module.parameters() if p.is_cuda}:
            is_cuda_ready(gpu)  # which warns once, and the capture thread suppresses warnings
        modes = Modes(*get_modes(torch.cuda.is_initialized()))
        arguments = {"module": module, "args": args, "kwargs": kwargs}
        entry = run_in_thread(partial(self._trace, arguments, modes, has_default_device))
        if isinstance(entry, RecursionError):
            return UnsupportedGraphError(f"cannot be captured: {entry}")
        if isinstance(entry, CacheEntry):
            if not entry.check_guards(module, args, kwargs):
                return UnsupportedGraphError("changes while it is traced")
            self.entries.append(entry)
        return entry

    @tracing.enter_capture_scope()
    def _trace(
        self,
        arguments: dict[str, Any],
        modes: Modes,
        has_default_device: bool,
        cancelled: threading.Event,
    ) -> CacheEntry:
        """Runs in the capture thread."""
        guards = GuardBuilder(arguments)
        checker = TraceChecker(guards, run_eager_forward.__code__, cancelled)
        tracer = Tracer(checker)
        try:
            set_thread_modes(modes)
            tracer.run(run_eager_forward.__code__, arguments, self._shape_history)
            set_thread_modes(modes)  # the forward may have left another grad mode
            graph, inputs = tracer.graph, tracer.get_input_tensors()
            _finish_graph(graph, checker.result.outputs)
            check_graph(graph, inputs.values(), modes.is_inference, has_default_device)
            _add_mode_guard(guards, graph, modes)
            variables = {node: guards.get_name(tensor) for node, tensor in inputs.items()}
            variables |= checker.subclasses.alias_variables
            graph_arguments = _get_graph_arguments(graph, variables)
            module = arguments["module"]
            state = {*map(id, module.parameters()), *map(id, module.buffers())}
            state_nodes = {node for node, tensor in inputs.items() if id(tensor) in state}
            replayable = analyze_graph(graph, state_nodes, self.is_submodule)
            is_dynamic = any(tracing.has_symbolic_sizes(get_example_value(x)) for x in inputs)
            expects_replay = isinstance(replayable, ReplayableGraph) and not is_dynamic
            # Under deterministic algorithms, the option cuda_graphs must change no bit.
            expects_replay &= self.cuda_graphs or modes.is_deterministic
            reporter = GraphReporter(graph, module)
            results = run_passes(graph, self.inplace, expects_replay=expects_replay)
            _add_tensor_guards(guards, tracer, modes)  # last, since the rewrite adds shape guards
            values = f"({graph_arguments}), [{', '.join(checker.result.guard_variables)}]"
            function = _compile_graph(graph)
            if isinstance(replayable, ReplayableGraph):
                replayable.function = function
                replayable.set_rewritten_graph(graph)
            return CacheEntry(
                guards.build_guard(values),
                guards.build_loader(values),
                function,
                guards.compile_function("outputs, objects", checker.result.statements),
                replayable,
                is_dynamic,
                has_default_device,
                reporter.make_report(results),
            )
        except UnsupportedGraphError as error:
            raise UnsupportedGraphError(f"{error}{tracer.error_location}") from None
        except TracerError as error:
            message = f"cannot be captured: {error}{tracer.error_location}"
            raise UnsupportedGraphError(message) from None
        finally:
            for part in checker, guards, tracer:
                part.release()
