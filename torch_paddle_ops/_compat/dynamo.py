"""The private names in TorchDynamo's graphs, which take seconds to import."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch._dynamo
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

enter_autocast, exit_autocast = torch.amp._enter_autocast, torch.amp._exit_autocast
set_grad_enabled = torch._C._set_grad_enabled
MODE_SWITCHES = (enter_autocast, exit_autocast, set_grad_enabled)
factories = torch.utils._device._device_constructors()
log_api_usage = torch._C._log_api_usage_once
checkpoint = torch.ops.higher_order.tag_activation_checkpoint
Inductor: Any = torch._TorchCompileInductorWrapper


def compile_to_function(graph: fx.Graph) -> Callable[..., Any]:
    """The graph as Python code that keeps neither the graph nor its fake tensors alive."""
    code = graph.python_code("self")
    scope = dict(code.globals)
    exec(compile(code.src, "<fused graph>", "exec"), scope)
    return scope["forward"].__get__(graph.__class__)


def is_base_fake_tensor(tensor: torch.Tensor) -> bool:
    """Not a subclass that wraps a fake tensor, nor a tensor inside a torch.func transform."""
    if type(tensor) is FakeTensor:
        return True
    # A C++ fake tensor has the class of the real one.
    is_cpp_fake = getattr(torch._C, "_is_fake_tensor", lambda tensor: False)
    is_base_class = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return is_base_class and torch.func.debug_unwrap(tensor) is tensor and is_cpp_fake(tensor)


@contextmanager
def enter_fake_mode(tensor: torch.Tensor) -> Iterator[None]:
    """Runs operations as the trace that produced this fake tensor did."""
    fake_mode: Any = torch._subclasses.fake_tensor.maybe_get_fake_mode(tensor)
    with fake_mode, enable_python_dispatcher():
        yield


class FakeNodeError(Exception):
    """A node of a graph cannot be run again on fake tensors."""


def apply_missing_autocast(target: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Under CUDA's autocast, interpolate computes in float32. Its fake call skips that cast."""
    if target is not torch.nn.functional.interpolate or not torch.is_autocast_enabled("cuda"):
        return args, kwargs
    arguments = inspect.signature(target).bind(*args, **kwargs).arguments
    if (x := arguments["input"]).is_cuda and x.itemsize == 2 and x.is_floating_point():
        arguments["input"] = x if arguments.get("mode") == "area" else x.float()
    return (), arguments


def run_fake_node(node: fx.Node, args: Any, kwargs: Any) -> Any:
    tensors = torch.utils._pytree.tree_leaves(node.meta["example_value"])
    if free_unbacked_symbols(tensors) or isinstance(node.target, HigherOrderOperator):
        raise FakeNodeError(f"{node.name} has an inner graph or a data-dependent size")
    try:
        if node.op == "call_method":
            return getattr(args[0], str(node.target))(*args[1:], **kwargs)
        function: Any = node.target
        args, kwargs = apply_missing_autocast(function, args, kwargs)
        return function(*args, **kwargs)
    except (RuntimeError, ValueError) as error:
        raise FakeNodeError(f"{node.name} raised {error}") from error


def get_hint(number: Any) -> Any:
    """The value of a symbolic number in this trace, with no guard. None if it depends on data."""
    return number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat) else number


def reset_cuda_graphs() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees  # slow to import

    reset_cudagraph_trees()
