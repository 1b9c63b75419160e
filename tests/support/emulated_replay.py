"""Emulates CUDA graphs on the CPU, so that replay's policy and autograd run without a GPU."""

from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def get_tensors(nested):
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


def view_memory(x):
    """Like a kernel argument, the result refers to the storage, but has no history or version."""
    return x.data


class EmulatedGraph(TorchDispatchMode):
    """Records each operator with its memory. As on a GPU, the capture itself mutates nothing."""

    def __init__(self, device):
        super().__init__()
        self.device, self.calls, self.backups = device, [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        for index, parameter in enumerate(operator._schema.arguments):
            value = args[index] if index < len(args) else kwargs.get(parameter.name)
            is_statistic = parameter.name.startswith("running_")  # which ATen does not annotate
            if is_statistic or (parameter.alias_info and parameter.alias_info.is_write):
                self.backups += [(view_memory(x), x.clone()) for x in get_tensors(value)]
        result = operator(*args, **kwargs)
        if not operator.is_view:
            memory = tree_map_only(torch.Tensor, view_memory, (args, kwargs, result))
            self.calls.append((operator, *memory))
        return result

    def replay(self):
        self.device.launch_count += 1
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, result in self.calls:
                new_tensors = get_tensors(operator(*args, **kwargs))
                for old, new in zip(get_tensors(result), new_tensors, strict=True):
                    old.copy_(new)


class EmulatedDevice:
    """Has the methods of fusion.replay.cuda.Device. A test sets the attributes."""

    device = torch.device("cpu")

    def __init__(self):
        self.launch_count = self.capture_count = self.reserved_bytes = 0
        self.state_key, self.obstacle, self.capture_error = "default", None, None
        self.is_caller_capturing, self.is_host_bound, self.byte_limit = False, True, float("inf")

    def get_state_key(self):
        return self.state_key

    def is_capturing(self):
        return self.is_caller_capturing

    def get_random_state(self):
        return torch.get_rng_state()

    def set_random_state(self, state):
        torch.set_rng_state(state)

    def get_recording_obstacle(self):
        return self.obstacle

    def is_memory_short(self, recorded_bytes):
        return recorded_bytes > self.byte_limit

    def get_reserved_bytes(self):
        return self.reserved_bytes

    def time_call(self, function):
        return function(), lambda: self.is_host_bound

    def use_capture_stream(self):
        return nullcontext()

    @contextmanager
    def record_graphs(self, has_backward):
        graphs = []

        def capture(function):
            if self.capture_error:
                raise self.capture_error
            graphs.append(graph := EmulatedGraph(self))
            self.reserved_bytes += 100
            with graph:
                return graph.replay, function()

        self.capture_count += 1
        try:
            with torch.random.fork_rng([]):
                yield capture
        finally:
            for memory, values in reversed([each for graph in graphs for each in graph.backups]):
                memory.copy_(values)
