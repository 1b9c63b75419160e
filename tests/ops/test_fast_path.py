"""make_dispatcher, on an op with as many tensor arguments as a fused norm."""

import pytest
import torch
from torch import Tensor
from torch.overrides import BaseTorchFunctionMode

from torch_paddle_ops.ops.fast_path import can_use_backward_kernel, can_use_kernel, make_dispatcher


def run_kernel(
    x: Tensor,
    y: Tensor,
    weight: Tensor | float,
    eps: float = 1e-5,
    a: Tensor | None = None,
    b: Tensor | None = None,
    c: Tensor | None = None,
    d: Tensor | None = None,
    e: Tensor | None = None,
):
    return "kernels", eps


dispatch = make_dispatcher(run_kernel, lambda *arguments: ("fallback", arguments[3]))


class Subclass(Tensor):
    pass


def test_dispatcher_checks_every_tensor_argument(device):
    t = torch.ones(2, device=device)
    assert dispatch(t, t, 2) == dispatch(t, torch.nn.Parameter(t), t, e=t) == ("kernels", 1e-5)
    for index in 0, 1, 2, 4, 5, 6, 7, 8:
        for replacement in t.as_subclass(Subclass), t.to("meta"), [1.0], None, 0.5:
            arguments = [t, t, t, 0.1, t, t, t, t, t]
            arguments[index] = replacement
            uses_kernel = (
                index > 3 if replacement is None else index == 2 and isinstance(replacement, float)
            )
            assert dispatch(*arguments) == ("kernels" if uses_kernel else "fallback", 0.1)
            del arguments[3]
            assert can_use_kernel(*arguments) == (replacement is None and index > 0)


@pytest.mark.parametrize("behind_modes", [False, True])
def test_dispatcher_under_function_mode_follows_option(behind_modes):
    t = torch.ones(2)
    with BaseTorchFunctionMode():
        dispatch_path, _ = make_dispatcher(run_kernel, lambda *_: ("fallback", 0), behind_modes)(
            t, t, t
        )
    assert dispatch_path == ("kernels" if behind_modes else "fallback")


def test_backward_kernel_with_grad_enabled_is_not_used():
    with torch.no_grad():
        assert can_use_backward_kernel(torch.ones(2), None, torch.ones(1))
    assert not can_use_backward_kernel(torch.ones(2))
