"""Python expressions for a forward to evaluate, each with an edit that changes its value."""

import os
from typing import NamedTuple

import torch

# Each model gets its own copy of these classes and globals, so that edits reach only that model.
PRELUDE = """
import collections, contextlib, dataclasses, enum, functools, inspect, math, operator, os, types
import torch
from torch import nn
from torch.compiler import is_compiling as is_active
from torch.nn import functional as F

SCALE, SENTINEL, TABLE = 2, object(), {"a": 1}
Pair = collections.namedtuple("Pair", "first second")
settings = types.ModuleType("settings")
settings.gain = 2

class Mode(enum.Enum):
    LOW, HIGH = 1, 2

class Count(int): pass

class Base:
    inherited = 2
    def get_base(self): return 2

class Helper(Base):
    def __init__(self): self.value = 2
    def get(self): return 2
    def get_base(self): return super().get_base() + 1
    @classmethod
    def get_for_class(cls): return 2
    @staticmethod
    def get_static(): return 2
    @property
    def computed(self): return self.value * 2
    def __call__(self): return 2
    def __len__(self): return 2
    def __getitem__(self, index): return self.value + index

class Slotted:
    __slots__ = ("value", "unset")
    def __init__(self): self.value = 2

class Dynamic:
    def __init__(self): self.values = {"a": 2}
    def __getattr__(self, name):
        if name in self.values:
            return self.values[name]
        raise AttributeError(name)

class Intercepting:
    value = 2
    def __getattribute__(self, name): return super().__getattribute__(name)

class Marker(type): pass
class Marked(metaclass=Marker):
    value = 2

class Counter(type):
    def __call__(cls): return types.SimpleNamespace(value=3)
class Counted(metaclass=Counter):
    value = 2

@dataclasses.dataclass
class Record:
    value: object
    default: int = 2

def with_defaults(a=2, *, b=3): return a * b
def with_options(a, *, b): pass
def look_up(key): return TABLE[key]
def look_up_or_default(key):
    try:
        return look_up(key)
    except KeyError:
        return 7
def count_without(key, mapping):
    mapping = collections.OrderedDict(mapping)
    collections.OrderedDict.__delitem__(mapping, key)
    return sum(mapping.values())
def script_if_tracing(function):
    def wrapper(): return 0 if torch._C._is_tracing() else function() * SCALE
    wrapper.__original_fn, wrapper.__script_if_tracing_wrapper = function, True
    return wrapper
scriptable = script_if_tracing(with_defaults)
def make_closure():
    value = 2
    return lambda: value
def generate():
    yield SCALE
    yield 1

class Model(nn.Module):
    shared = 2

    def __init__(self):
        super().__init__()
        self.conv, self.act = nn.Conv2d(3, 3, 1), nn.PReLU(3)
        self.child, self.optional = nn.LeakyReLU(0.5), None
        self.layers = nn.ModuleList([nn.Tanh(), nn.Softplus()])
        self.by_name = nn.ModuleDict({"a": nn.Tanh(), "b": nn.Softplus()})
        self.register_buffer("offset", torch.ones(()))
        self.number, self.zero, self.one, self.text = 2, 0.0, 1, "a"
        self.pair, self.items, self.other_items = Pair(1, 2), [1, 2], [1, 2]
        self.ordered = collections.OrderedDict(a=1, b=2)
        self.mapping, self.members = {"a": 1, "b": 2}, {1, 2}
        self.helper, self.other_helper, self.slotted = Helper(), Helper(), Slotted()
        self.dynamic, self.intercepting = Dynamic(), Intercepting()
        self.mode, self.token = Mode.LOW, object()
        self.namespace, self.closure = types.SimpleNamespace(value=2), make_closure()
        self.bound, self.partial = self.helper.__getitem__, functools.partial(with_defaults, b=2)
        self.tensor, self.other_tensor = torch.ones(()), torch.ones(())
        self.queue, self.function = collections.deque([1]), torch.add
        self.method, self.count, self.mask = torch.Tensor.add, Count(1), None
        self.double()

    def get_scale(self): return 2

    @torch.no_grad()
    def get_gate(self, x): return x.sigmoid() * self.number

    @torch.autocast("cpu", enabled=False)
    def get_exact(self, x): return x * self.number

    def forward(self, x):
"""
VARIABLE = "TORCH_PADDLE_OPS_TEST_VARIABLE"


class Case(NamedTuple):
    expression: str  # of `self` and `x`: a number, or a tensor that broadcasts with x
    edit: str = ""  # statements, of `model` and the prelude's globals
    is_captured: bool | None = True


CASES = [
    # Constants.
    Case("self.number", "model.number = 3"),
    Case("math.copysign(2, self.zero)", "model.zero = -0.0"),
    Case("(x.long() * self.one).element_size()", "model.one = 1.0"),
    Case("len(f'{self.text}{self.number:03}')", "model.text = 'abc'"),
    Case("self.mode.value + (self.mode is Mode.HIGH)", "model.mode = Mode.HIGH"),
    Case("int(self.training)", "model.eval()"),
    # Globals, classes and functions.
    Case("SCALE", "SCALE = 3"),
    Case("settings.gain", "settings.gain = 3"),
    Case("abs(-2)", "abs = lambda value: 5"),
    Case("self.shared", "Model.shared = 3"),
    Case("self.shared + 1", "model.shared = 4"),
    Case("type(self).shared", "Model.shared = 5"),
    Case("self.get_scale()", "model.get_scale = lambda: 3"),
    Case("self.helper.inherited", "Helper.inherited = 3"),
    Case("self.helper.get()", "Helper.get = lambda self: 3"),
    Case("self.helper.get() + 1", "Helper.get.__code__ = (lambda self: 4).__code__"),
    Case("self.helper.get_base()", "Base.get_base = lambda self: 3"),
    Case("Helper.get_for_class()", "Helper.get_for_class = classmethod(lambda cls: 3)"),
    Case("self.helper.get_static()", "Helper.get_static = staticmethod(lambda: 3)"),
    Case("self.helper.computed", "Helper.computed = property(lambda self: 3)"),
    Case("self.helper()", "Helper.__call__ = lambda self: 3"),
    Case("len(self.helper)", "Helper.__len__ = lambda self: 3"),
    Case("3 if self.helper else 4", "Helper.__len__ = lambda self: 0"),
    Case("self.helper[1]", "model.helper.value = 3"),
    Case("Helper().get()", "Helper.get = lambda self: 5"),
    Case("Record(1).default", "Record.__init__.__defaults__ = (3,)"),
    Case("with_defaults()", "with_defaults.__defaults__ = (5,)"),
    Case("with_defaults(1)", "with_defaults.__kwdefaults__['b'] = 5"),
    Case("self.closure()", "model.closure.__closure__[0].cell_contents = 3"),
    Case("self.bound(1)", "model.helper.value = 4"),
    Case("self.partial()", "model.partial.keywords['b'] = 7"),
    Case("look_up_or_default('b')", "TABLE['b'] = 3"),
    Case("look_up_or_default('c')", "look_up.__code__ = (lambda key: 3).__code__"),
    Case("sum(generate())", "SCALE = 4"),
    Case("self.function(x, x)", "model.function = torch.mul"),
    Case("int(is_active()) + int(torch.compiler.is_dynamo_compiling())"),
    Case("torch.compiler.is_exporting() + torch.jit.isinstance(x, torch.Tensor)"),
    Case("int(torch.jit.isinstance(self.mask, torch.Tensor))", "model.mask = model.tensor"),
    Case("len(str(type(self.helper)))", "Helper.__qualname__ = 'Renamed'"),
    Case(
        "len(dataclasses.fields(Record(1)))",
        "Record.__dataclass_fields__['copy'] = Record.__dataclass_fields__['value']",
    ),
    Case("scriptable()", "SCALE = 5"),
    Case("count_without('a', self.mapping)", "model.mapping['b'] = 5"),
    Case(
        "len(inspect.signature(self.helper.__call__).parameters.keys())",
        "Helper.__call__.__code__ = (lambda self, **options: 2).__code__",
    ),
    Case(
        "int('b' in set(inspect.signature(with_options).parameters.keys()))",
        "with_options = lambda a: None",
    ),
    Case("len({value % 2 for value in self.items})", "model.items[:] = 1, 3"),
    # Attributes.
    Case("getattr(self, 'absent', 2)", "model.absent = 3"),
    Case("int(hasattr(self.helper, 'absent'))", "Base.absent = 3"),
    Case("self.slotted.value", "model.slotted.value = 3"),
    Case("getattr(self.slotted, 'unset', 2)", "model.slotted.unset = 3"),
    Case("self.dynamic.a", "model.dynamic.values['a'] = 3"),
    Case("self.intercepting.value", "model.intercepting.value = 3"),
    Case("self.namespace.value", "model.namespace.value = 3"),
    Case("int(isinstance(self.other_helper, Helper))", "model.other_helper = Base()"),
    # Containers.
    Case("self.pair.second", "model.pair = Pair(1, 3)"),
    Case("self.items[-1]", "model.items.append(3)"),
    Case("sum(k * v for k, v in enumerate(self.items))", "model.items.reverse()"),
    Case("[*self.ordered.values()][0]", "model.ordered.move_to_end('a')"),
    Case("len(next(iter(self.ordered)) * self.ordered['a'])", "model.ordered['a'] = 3"),
    Case("[v for v in self.mapping.values()][0]", "model.mapping['a'] = model.mapping.pop('a')"),
    Case("self.mapping.get('c', 2)", "model.mapping['c'] = 3"),
    Case("int(3 in self.members)", "model.members.add(3)"),
    Case("functools.reduce(operator.mul, self.other_items)", "model.other_items[0] = 3"),
    # Identity.
    Case("int(self.token is SENTINEL)", "model.token = SENTINEL"),
    Case("int(self.helper is self.other_helper)", "model.other_helper = model.helper"),
    Case("int(self.items is self.other_items)", "model.other_items = model.items"),
    Case("int(self.tensor is self.other_tensor)", "model.other_tensor = model.tensor"),
    Case("TABLE.get(self, 2)", "TABLE[model] = 3"),
    # Modules and tensors.
    Case("self.child(x)", "model.child.negative_slope = 0.25"),
    Case("self.child(-x)", "vars(model)['child'] = torch.sin"),
    Case("self.child(x + 1)", "model.child.forward = torch.cos"),
    Case("1 if self.optional is None else self.optional(x)", "model.optional = nn.Tanh()"),
    Case("self.layers[-1](x)", "model.layers.append(nn.Sigmoid())"),
    Case("sum(layer(x) for layer in self.layers[1:])", "model.layers.insert(0, nn.Sigmoid())"),
    Case("[*self.by_name.values()][0](x)", "model.by_name['a'] = model.by_name.pop('a')"),
    Case("int('c' in self.by_name)", "model.by_name['c'] = nn.Tanh()"),
    Case("nn.LeakyReLU(self.number)(x)", "model.number = 4"),
    Case("self.get_gate(x)", "model.number = 5"),
    Case("self.get_exact(x)", "model.number = 6"),
    Case("sum(map(self.child, [x, -x]))", "model.child.negative_slope = 0.125"),
    Case("self.offset", "model.offset = model.offset + 1"),
    Case("self.tensor.dim()", "model.tensor = torch.ones(1)"),
    Case("int(self.conv.weight.requires_grad)", "model.conv.requires_grad_(False)"),
    Case("next(self.parameters()).dim()", "model.first = nn.Parameter(torch.ones(1))"),
    Case("len(list(self.children()))", "model.last = nn.Tanh()"),
    # Sizes, which vary from call to call.
    Case("x.shape[3] // 2 - x.size(2) % 3"),
    Case("max(x.shape[3], 13) + min(x.shape[2:])"),
    Case("math.ceil(x.shape[3] / 4) + int(x.shape[3] * 0.3)"),
    Case("2 if x.shape[3] % 2 else 3"),
    Case("2 if x.shape[3] * x.shape[2] > 80 else 3"),
    Case("x.flatten(2).view(*x.shape)[..., : x.shape[3] // 2].mean()"),
    Case("sum(range(x.shape[3]))"),
    Case("(1, 2, 3, 4, 5)[x.shape[3] % 5] + (x.shape[3] >> 1)"),
    Case("F.interpolate(F.avg_pool2d(x, 2), size=x.shape[2:])"),
    Case("torch.max(x, 1, keepdim=True).values"),
    # Expressions that cannot be guarded.
    Case("round(x.shape[3], -1)", is_captured=False),
    Case("len(str(x.shape[3] * 7))", is_captured=False),
    Case("torch.FloatTensor(x[0, :2, 0].size()).normal_().numel()", is_captured=False),
    Case("torch.Tensor(x[0, :2, 0].size()).numel()", is_captured=False),
    Case("2 if (v := (x / 0 * 0).sum().item()) != v else 3", is_captured=False),
    Case("2 if (v := float((x / 0 * 0).sum())) != v else 3", is_captured=False),
    Case("len(x[x > 0])", is_captured=False),
    Case("max(x.sum() * math.nan, x.sum()).nan_to_num()", is_captured=False),
    Case("int(self.tensor.grad_fn is None)", "model.tensor = model.conv.bias[0] * 2", False),
    Case("int(self.conv.bias.grad is None)", "model.conv.bias.sum().backward()", False),
    Case("getattr(self.tensor, 'tag', 2)", "model.tensor.tag = 3", False),
    Case("int(x.contiguous() is x)", is_captured=False),
    Case("int(torch.jit.isinstance(self.items, list[int]))", is_captured=False),
    Case("len({each for each in (x, (x * 2).contiguous())})", is_captured=False),
    Case("len({x, (x * 2).contiguous()})", is_captured=False),
    Case("len({x: 1, (x * 2).contiguous(): 2})", is_captured=False),
    Case("len({each: 1 for each in (x, (x * 2).contiguous())})", is_captured=False),
    Case("len(set([x, (x * 2).contiguous()]))", is_captured=False),
    Case("len(dict([(x, 1), ((x * 2).contiguous(), 2)]))", is_captured=False),
    Case("Counted().value", is_captured=False),
    Case("[*{8, self.one, 16}][0]", is_captured=False),
    Case("len(self.queue)", "model.queue.append(2)", False),
    Case("torch.tensor(self.queue).sum()", "model.queue.append(3)", False),
    Case("inspect.signature(with_defaults).parameters['a'].default", is_captured=False),
    Case("id(self) - id(self)", is_captured=False),
]
# Whether these are captured depends on how the version of torch emulates them.
VERSION_DEPENDENT_CASES = [
    Case(f"int(os.environ.get({VARIABLE!r}, '2'))", f"os.environ[{VARIABLE!r}] = '3'", None),
    Case(f"int(os.getenv({VARIABLE!r}, '2'))", f"os.environ[{VARIABLE!r}] = '3'", None),
    Case(f"int({VARIABLE!r} in os.environ)", f"os.environ[{VARIABLE!r}] = '3'", None),
    Case("5 if self.helper else 6", "Helper.__bool__ = lambda self: False", None),
    Case("Marked().value", "Marker.__call__ = lambda cls: types.SimpleNamespace(value=3)", None),
    Case("x.roll(self.count, 3)", "model.count = Count(2)", None),
    Case("self.method(x, x)", "model.method = torch.Tensor.mul", None),
]


class Program:
    """A model whose forward runs `statements`. Its PReLU is fused only if it is captured."""

    def __init__(self, statements):
        os.environ.pop(VARIABLE, None)
        lines = [*statements, "return self.act(self.conv(x))"]
        self.scope = {"__name__": __name__}
        exec(PRELUDE + "".join(f"        {line}\n" for line in lines), self.scope)
        torch.manual_seed(0)
        self.model = self.scope["Model"]()

    def apply_edit(self, edit):
        self.scope["model"] = self.model
        exec(edit, self.scope)
