"""Runs TorchDynamo's bytecode interpreter, and shows each step of it to an observer.

Only the interpreter is used. torch.compile would also patch torch for the whole process, split the
graph under DDP, and mix its errors with the user's. Its guards skip what rarely changes.
"""

import builtins
import dis
import enum
import operator
import os
import sys
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from enum import Enum, auto
from functools import partial
from types import CodeType
from typing import Any, NamedTuple, Protocol
from unittest import mock

import torch
from torch import Tensor, fx
from torch._C._dynamo.guards import TensorGuards
from torch._dynamo import (
    config,
    convert_frame,
    mutation_guard,
    pgo,
    symbolic_convert,
    utils,
    variables,
)
from torch._dynamo.exc import TorchDynamoException
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables import VariableTracker, base, ctx_manager
from torch._dynamo.variables.builder import VariableBuilder
from torch._guards import CompileContext, GuardsSet, compile_context
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.nn.modules import utils as module_utils
from torch.utils import _triton

from .dynamo import apply_missing_autocast

_C: Any = torch._C

# The namespaces of torch's tensor operations, besides the public Python ones.
NATIVE_NAMESPACES = _C._VariableFunctions, _C._nn, _C._fft, _C._linalg, _C._special
TUPLE_HELPERS = [getattr(module_utils, f"_{n}") for n in ("single", "pair", "triple", "quadruple")]
AUTOCAST_ATTRIBUTES = "device", "fast_dtype", "_enabled", "_cache_enabled"
OPERATOR_TYPES = torch._ops.OpOverload, torch._ops.OpOverloadPacket
SHAPE_GUARD_SCOPE: dict[str, Any] = SYMPY_INTERP
get_tracing_state = _C._get_tracing_state
torch_assert = torch._assert
is_compiling_alias = torch._dynamo.is_compiling

_SETTINGS = {
    "trace_numpy": False,
    "specialize_int": True,
    "specialize_float": True,
    "rewrite_assert_with_torch_assert": False,
}
# Dynamo interprets this code in place of builtins, and for an enum member's `value`. The observer
# has seen the call or the attribute load that led there.
_UNOBSERVED_PATHS = (
    os.path.dirname(utils.__file__),
    operator.__file__,
    enum.__file__,
    types.__file__,
)
_LIBRARY_PACKAGES = sys.stdlib_module_names | {"torch", __name__.partition(".")[0]}
# Keys in a node's `meta`. The second has the file and line of the model's code that created it.
_IS_CHECKED, LOCATION = "is_checked", "location"
_SCRIPT_WRAPPER_FLAG = "__script_if_tracing_wrapper"
_NEW = base.AttributeMutationNew, base.ValueMutationNew
_EXISTING = base.AttributeMutationExisting, base.ValueMutationExisting


class _Missing(Enum):
    MISSING = auto()


MISSING: Any = _Missing.MISSING


class UnknownType:
    """Stands for a type that Dynamo does not tell, as for some iterators and methods."""


class TracerError(Exception):
    """Dynamo cannot interpret the code, or the code raises for these arguments."""

    def __str__(self) -> str:
        summary = str(self.args[0]).strip().partition("\n")[0]
        return summary or type(self.args[0]).__name__


class OperandKind(Enum):
    TENSOR = auto()
    SYMBOL = auto()  # a number computed from sizes that may vary
    SUPER = auto()
    PARTIAL = auto()
    MODE = auto()  # no_grad, autocast or nullcontext, or its __enter__ or __exit__
    LOCAL_FUNCTION = auto()  # defined while tracing
    OPAQUE_FUNCTION = auto()  # Dynamo emulates it, or records it as one node
    OTHER = auto()


_KINDS: list[tuple[Any, OperandKind]] = [
    (variables.TensorVariable, OperandKind.TENSOR),
    (variables.SymNodeVariable, OperandKind.SYMBOL),
    (variables.SuperVariable, OperandKind.SUPER),
    (variables.FunctoolsPartialVariable, OperandKind.PARTIAL),
    (ctx_manager.GradModeVariable, OperandKind.MODE),
    (ctx_manager.AutocastModeVariable, OperandKind.MODE),
    (ctx_manager.NullContextVariable, OperandKind.MODE),
    (ctx_manager.WithEnterFunctionVariable, OperandKind.MODE),
    (ctx_manager.WithExitFunctionVariable, OperandKind.MODE),
    (variables.NestedUserFunctionVariable, OperandKind.LOCAL_FUNCTION),
    (variables.TorchInGraphFunctionVariable, OperandKind.OPAQUE_FUNCTION),
    (variables.SkipFunctionVariable, OperandKind.OPAQUE_FUNCTION),
]


@contextmanager
def _convert_tracer_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Dynamo can fail on users' code in any way
        raise TracerError(error) from error


class Operand:
    """A value on the interpreter's stack. Creating one makes Dynamo read the value."""

    def __init__(self, variable: Any, tracer: "Tracer") -> None:
        with _convert_tracer_errors():
            self._variable = variable = variable.realize()
        self._tracer = tracer
        self.key = id(variable)  # valid while this operand lives
        matches = (kind for cls, kind in _KINDS if isinstance(variable, cls))
        self.kind = next(matches, OperandKind.OTHER)

    @property
    def is_new(self) -> bool:
        """Whether the traced code created this object."""
        return isinstance(self._variable.mutation_type, _NEW)

    @property
    def is_existing(self) -> bool:
        """Whether Dynamo read this object from the arguments, or from a global or closure."""
        return self.key in self._tracer.sources

    @property
    def is_bound_method(self) -> bool:
        return isinstance(self._variable, variables.UserMethodVariable)

    @property
    def value(self) -> Any:
        """The object that existed before the trace, or the constant. Otherwise MISSING."""
        variable = self._variable
        if self.is_existing:
            return self._tracer.sources[self.key][0]
        if isinstance(variable, variables.UserDefinedObjectVariable):
            return MISSING if self.is_new else variable.value
        if isinstance(variable, variables.UserFunctionVariable):
            return variable.fn
        with _convert_tracer_errors():
            return variable.as_python_constant() if variable.is_python_constant() else MISSING

    @property
    def type(self) -> Any:
        if self.is_existing:  # Dynamo takes some wrappers for what they wrap
            return type(self.value)
        variable = self._variable
        if isinstance(variable, variables.GetAttrVariable) and variable.name == "__dict__":
            return dict  # which has no type in torch 2.10
        try:
            return variable.python_type()
        except NotImplementedError:
            return UnknownType

    @property
    def node(self) -> fx.Node:
        return self._variable.as_proxy().node

    def get_elements(self) -> list["Operand"]:
        """Of a sequence; or the (key, value) pairs of a dict."""
        variable, tx = self._variable, symbolic_convert.InstructionTranslator.current_tx()
        with _convert_tracer_errors():
            if issubclass(self.type, dict):
                variable = variable.call_method(tx, "items", [], {})
            elements = VariableTracker.build(tx, list).call_function(tx, [variable], {}).items
        return [Operand(element, self._tracer) for element in elements]

    def get_new_attributes(self) -> dict[str, "Operand"]:
        assigned = self._tracer.output.side_effects.store_attr_mutations.get(self._variable, {})
        return {name: Operand(value, self._tracer) for name, value in assigned.items()}

    def get_out_argument(self) -> Any:
        """Of a tensor: the existing one that its operation took as `out`, or else MISSING."""
        return self._tracer.get_input_tensors().get(self.node.kwargs.get("out"), MISSING)  # type: ignore[arg-type]

    def get_super_arguments(self) -> tuple["Operand", "Operand"]:
        variable = self._variable
        return Operand(variable.typevar, self._tracer), Operand(variable.objvar, self._tracer)

    def get_partial_call(self) -> tuple["Operand", list["Operand"]]:
        bound = *self._variable.args, *self._variable.keywords.values()
        return Operand(self._variable.func, self._tracer), self._tracer.wrap_all(bound)


class Frame(NamedTuple):
    code: CodeType
    globals: dict[str, Any]
    builtins: dict[str, Any]
    is_starting: bool
    get_local: Callable[[str], Operand]
    next_instructions: list[dis.Instruction]  # the two after the current one


class CallerFrame(NamedTuple):
    code: CodeType
    get_local_value: Callable[[str], Any]  # its Operand.value, or MISSING if it is unbound


# Each gives the result of the step that it was returned for.
ResultCallback = Callable[[Callable[[], Operand]], None]


class ConstantResult(NamedTuple):
    """Replaces a call to which Dynamo would give another result than Python does."""

    value: Any
    skipped_instruction_count: int = 0  # after the call; `value` is their result


class SubstituteCall(NamedTuple):
    """Replaces a call by one node, whose target is `function`."""

    function: Callable[..., Any]
    arguments: list[Operand]


class Observer(Protocol):
    """Its methods run before the step that they name. Any exception of theirs ends the trace."""

    def check_instruction(
        self, frame: Frame, instruction: dis.Instruction, peek: Callable[[int], list[Operand]]
    ) -> int | None:
        """To skip an instruction that has no effect, returns the count of operands that it pops."""

    def check_keys(self, keys: list[Operand]) -> None: ...

    def check_attribute(self, owner: Operand, name: str) -> ResultCallback | None: ...

    def check_call(
        self, callee: Operand, get_arguments: Callable[[], list[Operand]]
    ) -> ResultCallback | ConstantResult | None: ...

    def check_node(self, node: fx.Node, frames: list[CallerFrame]) -> None: ...

    def get_traced_value(self, value: Any) -> Any:
        """Returns the object that Dynamo reads, or a tensor that it reads in place of a tensor."""

    def add_substituted_input(self, placeholder: fx.Node, tensor: Tensor) -> None: ...

    def check_result(self, result: Operand, has_mutations: bool) -> None:
        """`has_mutations` tells whether an object that existed before the trace has changed."""


def _is_observed(code: CodeType) -> bool:
    return not code.co_filename.startswith(_UNOBSERVED_PATHS)


class _Step(NamedTuple):
    code: CodeType
    location: str  # of the innermost frame outside torch and the standard library, if any
    is_library_code: bool

    def describe(self) -> str:
        """As a message's suffix."""
        separator = ", called at " if self.is_library_code else " at "
        return f", in {self.code.co_name}{self.location and separator}{self.location}"


def _make_step(tx: Any, caller: _Step | None) -> _Step:
    code, package = tx.f_code, str(tx.f_globals.get("__name__")).partition(".")[0]
    if package in _LIBRARY_PACKAGES:
        return _Step(code, caller.location if caller else "", True)
    instruction = tx.instructions[tx.instruction_pointer]
    line = getattr(instruction.positions, "lineno", None) or instruction.starts_line or tx.lineno
    return _Step(code, f"{code.co_filename}:{line}", False)


class _Stop(BaseException):
    """Unwinds the interpreter, past its `except Exception` clauses."""


def _patch_in_thread(owner: Any, name: str, wrapper: Any) -> AbstractContextManager[Any]:
    """In this thread only, calls of the attribute go to wrapper(original, *arguments)."""
    original, thread = getattr(owner, name), threading.get_ident()

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return wrapper(original, *args, **kwargs)
        return original(*args, **kwargs)

    return mock.patch.object(owner, name, dispatch)


def _fold_arange(call: Any, tensor: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Code for TorchScript spells a list of axes `torch.arange(1, n).tolist()`.

    Dynamo would take those numbers for data, and then fail on the reduction that gets them.
    """
    node = tensor.proxy.node
    is_range = name == "tolist" and node.target is torch.arange and not (node.kwargs or node.users)
    if is_range and all(type(bound) is int for bound in node.args):
        return VariableTracker.build(tx, list(range(*node.args)))
    return call(tensor, tx, name, args, kwargs)


def _run_fake_node(run: Any, tracer: Any, node: fx.Node, args: Any, kwargs: Any, *more: Any) -> Any:
    # A batch norm's `momentum=None` is a number read from a tensor. No fake result needs it.
    if node.target is torch.nn.functional.batch_norm:
        args = [0.0 if isinstance(arg, torch.SymFloat) else arg for arg in args]
    return run(tracer, node, *apply_missing_autocast(node.target, args, kwargs), *more)


def _get_loaded_module(import_module: Any, name: str) -> Any:
    """An import would deadlock on a module whose own import waits for this trace."""
    return sys.modules.get(name) or import_module(name)


def is_module_initializing(module: types.ModuleType) -> bool:
    return getattr(vars(module).get("__spec__"), "_initializing", False)


@contextmanager
def enter_capture_scope() -> Iterator[None]:
    """Excludes other traces, and hides any GPU from this thread unless CUDA is initialized.

    Dynamo and fake tensors query each GPU that they find, after which a forked child could not use
    CUDA. If they find none, torch 2.10 registers an object of this thread for the whole process.
    """
    with convert_frame.compile_lock, ExitStack() as stack:
        stack.enter_context(_patch_in_thread(_C, "_ensureCUDADeviceGuardSet", lambda _: None))
        if torch.backends.cuda.is_built() and not torch.cuda.is_initialized():
            stack.enter_context(_patch_in_thread(_C, "_cuda_getDeviceCount", lambda _: 0))
            for function in vars(_triton).values():  # which would cache that there is no GPU
                if hasattr(function, "cache_clear") and not function.cache_info().currsize:
                    stack.callback(function.cache_clear)
        yield


class Tracer:
    """One trace. It has no effect on the traced objects, and needs `enter_capture_scope`."""

    def __init__(self, observer: Observer) -> None:
        self.output: Any = None
        self.sources: dict[int, tuple[Any, Any]] = {}  # by id(variable): (real value, variable)
        self.error_location = ""  # where the trace failed, as a message's suffix
        self._observer = observer
        self._frames: list[_Step] = []
        self._interpreters: list[Any] = []  # Dynamo's, for each of `_frames`
        self._last_step: _Step | None = None  # of observed code; an error has unwound `_frames`
        self._mutating_step: _Step | None = None  # the first that changed an existing object
        self._error: BaseException | None = None

    @property
    def graph(self) -> fx.Graph:
        return self.output.graph

    def wrap_all(self, values: Any) -> list[Operand]:
        is_value = (v for v in values if not isinstance(v, variables.misc.NullVariable | None))
        return [Operand(value, self) for value in is_value]

    def _notify(self, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return method(*arguments)
        except Exception as error:
            self._error, self.error_location = error, self._get_location()
            raise _Stop from None

    def _get_location(self) -> str:
        steps = [step for step in self._frames[1:] if _is_observed(step.code)]
        # Without such a frame, the result is being checked.
        step = steps[-1] if steps else self._mutating_step or self._last_step
        return step.describe() if step else ""

    def _check_instruction(self, tx: Any) -> int | None:
        instruction = tx.instructions[tx.instruction_pointer]
        # However a dict or set was filled, it is on top of the stack before code can use it.
        if tx.stack and isinstance(
            items := getattr(tx.stack[-1], "__dict__", {}).get("items"), dict
        ):
            keys = (key.vt for key in items if not isinstance(key.vt, variables.ConstantVariable))
            self._observer.check_keys(self.wrap_all(keys))
        if len(self._frames) == 1 and instruction.opname == "RETURN_VALUE":
            modified = self.output.side_effects._get_modified_vars()
            has_mutations = any(isinstance(each.mutation_type, _EXISTING) for each in modified)
            self._observer.check_result(Operand(tx.stack[-1], self), has_mutations)
            raise _Stop
        index = tx.instruction_pointer
        state = tx.f_code, tx.f_globals, tx.f_builtins, index == 0
        upcoming = tx.instructions[index + 1 : index + 3]
        frame = Frame(*state, lambda name: Operand(tx.symbolic_locals[name], self), upcoming)
        return self._observer.check_instruction(
            frame, instruction, lambda count: self.wrap_all(tx.stack[-count:])
        )

    def _check_new_nodes(self) -> None:
        """Placeholders go to the graph's start, and all other nodes to its end."""
        for node in reversed(self.graph.nodes):
            if node.op == "placeholder" or _IS_CHECKED in node.meta:
                break
            node.meta[_IS_CHECKED] = True
            node.meta[LOCATION] = self._frames[-1].location if self._frames else ""
            observed = (tx for tx in self._interpreters if _is_observed(tx.f_code))
            frames = [CallerFrame(tx.f_code, partial(self._get_local_value, tx)) for tx in observed]
            self._observer.check_node(node, frames)

    def _get_local_value(self, tx: Any, name: str) -> Any:
        operands = self.wrap_all([tx.symbolic_locals.get(name)])
        return operands[0].value if operands else MISSING

    def _step(self, step: Any, tx: Any) -> Any:
        self.output = tx.output
        if tx.instruction_pointer is None:
            return step(tx)
        self._notify(self._check_new_nodes)
        self._frames.append(_make_step(tx, self._frames[-1] if self._frames else None))
        self._interpreters.append(tx)
        if len(self._frames) > 1 and _is_observed(tx.f_code):
            self._last_step = self._frames[-1]
        try:
            if _is_observed(tx.f_code) and (pop_count := self._notify(self._check_instruction, tx)):
                tx.popn(pop_count)
                tx.instruction_pointer += 1
                return True
            should_continue = step(tx)
            self._notify(self._check_new_nodes)
            return should_continue
        finally:
            self._frames.pop()
            self._interpreters.pop()

    def _run_checked(self, tx: Any, check: Callable[[], Any], run: Callable[[], None]) -> None:
        callback = self._notify(check) if _is_observed(tx.f_code) else None
        if isinstance(callback, ConstantResult):
            tx.push(VariableTracker.build(tx, callback.value))
            tx.instruction_pointer += callback.skipped_instruction_count
            return
        if isinstance(callback, SubstituteCall):
            function = variables.TorchInGraphFunctionVariable(callback.function)
            tx.push(function.call_function(tx, [a._variable for a in callback.arguments], {}))
            return
        run()
        if callback:
            self._notify(self._check_new_nodes)
            self._notify(callback, lambda: Operand(tx.stack[-1], self))

    def _load_attribute(self, load: Any, tx: Any, name: str) -> None:
        def check() -> ResultCallback | None:
            return self._observer.check_attribute(Operand(tx.stack[-1], self), name)

        def run() -> None:
            # For this attribute, torch 2.10 and 2.11 give the descriptor instead of its value.
            if name == "__class__" and Operand(tx.stack[-1], self).type is types.FunctionType:
                tx.stack[-1] = VariableTracker.build(tx, types.FunctionType)
            else:
                load(tx, name)

        self._run_checked(tx, check, run)

    def _call(self, call: Any, tx: Any, callee: Any, args: Any, kwargs: Any) -> None:
        def check() -> ResultCallback | ConstantResult | None:
            arguments = *args, *kwargs.values()
            return self._observer.check_call(
                Operand(callee, self), lambda: self.wrap_all(arguments)
            )

        self._run_checked(tx, check, lambda: call(tx, callee, args, kwargs))

    def _record_mutation(self, check: Any, side_effects: Any, variable: Any) -> Any:
        if isinstance(variable.mutation_type, _EXISTING):
            self._mutating_step = self._mutating_step or self._last_step
        return check(side_effects, variable)

    def _build_variable(self, build: Any, builder: Any, value: Any) -> Any:
        traced_value = self._notify(self._observer.get_traced_value, value)
        if type(value) is types.FunctionType and _SCRIPT_WRAPPER_FLAG in vars(value):
            # Dynamo would skip the wrapper, and run the function that it wraps.
            variable = variables.UserFunctionVariable(value, source=builder.source)
        else:
            variable = build(builder, traced_value)
        if traced_value is not value:
            self._observer.add_substituted_input(variable.as_proxy().node, value)
        self.sources.setdefault(id(variable), (value, variable))
        return variable

    def run(self, code: CodeType, arguments: dict[str, Any], shape_history: list[Any]) -> None:
        """Interprets the code up to its `return`. Raises TracerError, or the observer's error.

        Sizes that differ from those of earlier traces with this `shape_history` become symbolic.
        """
        interpreter = symbolic_convert.InstructionTranslatorBase
        patches = [
            (interpreter, "step", self._step),
            (interpreter, "_load_attr", self._load_attribute),
            (interpreter, "call_function", self._call),
            (VariableBuilder, "__call__", self._build_variable),
            (SideEffects, "check_allowed_side_effect", self._record_mutation),
            (variables.TensorVariable, "call_method", _fold_arange),
            (utils, "run_node", _run_fake_node),
            (symbolic_convert, "_import_module", _get_loaded_module),
            (GuardsSet, "add", lambda *args, **kwargs: None),
            # Its decorator would restore the process's random state and settings at the end.
            (convert_frame, "trace_frame", lambda f, *a, **k: f.__wrapped__(*a, **k)),
        ]
        scope = {"__name__": __name__, "__builtins__": vars(builtins)}
        # After the closure: no backend, one graph, and no reasons for a restart.
        frame: Any = code, scope, dict(arguments), vars(builtins), (), None, True, set()
        with ExitStack() as stack:
            for patch in patches:
                stack.enter_context(_patch_in_thread(*patch))
            stack.enter_context(config.patch(_SETTINGS))
            stack.enter_context(utils.maybe_disable_inference_mode_for_fake_prop())
            stack.enter_context(utils.chromium_event_timed("fuse", reset_event_log_on_exit=True))
            stack.enter_context(utils.get_metrics_context())
            stack.enter_context(compile_context(CompileContext(convert_frame.get_compile_id({}))))
            # Dynamo would keep the history in this table for the life of the process.
            histories, code_id = pgo.get_code_state(), pgo.CodeId.make(code)
            histories[code_id] = shape_history.pop() if shape_history else pgo.CodeState()
            stack.callback(lambda: shape_history.append(histories.pop(code_id)))
            try:
                convert_frame.compile_frame(*frame)
            except _Stop:
                pass
            except Exception as error:
                if self.output is None and not isinstance(error, TorchDynamoException):
                    raise  # neither the code nor the arguments are at fault
                self._error = TracerError(error)
                self.error_location = self._last_step.describe() if self._last_step else ""
        if self._error:
            raise self._error

    def get_input_tensors(self) -> dict[fx.Node, Tensor]:
        """The real tensor behind each placeholder."""
        pairs = self.sources.values()
        return {v.proxy.node: x for x, v in pairs if isinstance(v, variables.TensorVariable)}

    def get_shape_guard(self, fake_tensors: list[Tensor]) -> str | None:
        """An expression of L["t0"], L["t1"] and so on, for SHAPE_GUARD_SCOPE."""
        # A size that the trace specialized is static here, but symbolic to the tensor guard.
        return self.output.shape_env.produce_guards_expression(fake_tensors, ignore_static=False)

    def release(self) -> None:
        """Drops the references to real tensors now: `swap_tensors` refuses even a weak one."""
        self.sources.clear()
        self._error = None
        if self.output is not None:
            context = self.output.tracing_context
            describer = context.fake_mode.fake_tensor_converter.meta_converter.describer
            context.tensor_to_context.clear()
            describer.lookup_tensor.clear()
            describer.lookup_storage.clear()


def make_tensor_guard(tensors: list[Tensor], fake_tensors: list[Tensor]) -> Callable[..., bool]:
    """Checks that tensors are distinct, and have these ones' metadata, symbolic sizes aside."""
    sizes: Any = [[size if type(size) is int else None for size in x.shape] for x in fake_tensors]
    strides: Any = [
        [real if type(traced) is int else None for real, traced in pairs]
        for pairs in map(zip, map(Tensor.stride, tensors), (x.stride() for x in fake_tensors))
    ]
    return TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def get_symbol(size: Any) -> object:
    """Is equal for two sizes that the trace knows to be equal."""
    return size.node.expr if isinstance(size, torch.SymInt) else size


def has_symbolic_sizes(fake_tensor: Tensor) -> bool:
    return any(type(size) is not int for size in (*fake_tensor.shape, *fake_tensor.stride()))


def get_interpreted_function(function: Any) -> Any:
    """torch.compile wraps Module.__init__ for the whole process, and Dynamo skips that wrapper."""
    is_wrapper = function.__code__.co_filename == mutation_guard.__file__
    return mutation_guard.unpatched_nn_module_init if is_wrapper else function
