"""Sparse, nested and masked tensors are supported wherever PyTorch's ops support them."""

import pytest
import torch
from torch.masked import MaskedTensor, masked_tensor
from torch.testing import assert_close

from torch_paddle_ops import functional as F

pytestmark = pytest.mark.filterwarnings("ignore:.*(prototype|beta state)")

KINDS = {
    "coo": lambda data: (data * (data > 1)).to_sparse(),
    "csr": lambda data: (data * (data > 1)).to_sparse_csr(),
    "csc": lambda data: (data * (data > 1)).to_sparse_csc(),
    "nested": lambda data: torch.nested.nested_tensor([data, data[:2]]),
    "jagged": lambda data: torch.nested.nested_tensor([data, data[:2]], layout=torch.jagged),
    "masked": lambda data: masked_tensor(data, data > 1),
}
# The custom op, the PyTorch op, and the tensor kinds that the PyTorch op supports.
CALLS = {
    "sum": (F.sum, torch.sum, "coo csr csc jagged masked"),
    "sum of rows": (
        lambda x: F.sum(x, -1, keepdim=True),
        lambda x: x.sum(-1, keepdim=True),
        "nested masked",
    ),
    "mean": (F.mean, torch.mean, "jagged masked"),
    "mean of columns": (lambda x: F.mean(x, 0), lambda x: x.mean(0), "masked"),
    "max": (F.max, torch.amax, "masked"),
    "min of rows": (lambda x: F.min(x, 1), lambda x: x.amin(1), "masked"),
    "lerp": (lambda x: F.lerp(x, x * x, 0.3), lambda x: x.lerp(x * x, 0.3), "jagged"),
    "lerp_": (lambda x: F.lerp_(x * 2, x, 0.7), lambda x: (x * 2).lerp_(x, 0.7), "jagged"),
    "root": (lambda x: F.pow(x, 0.5), lambda x: x**0.5, "coo jagged masked"),
    "pow 1.5": (lambda x: F.pow(x, 1.5), lambda x: x**1.5, "coo jagged masked"),
}


def to_dense(tensor):
    if isinstance(tensor, MaskedTensor):
        return tensor.to_tensor(0)
    return list(tensor.unbind()) if tensor.is_nested else tensor.to_dense()


@pytest.mark.parametrize(
    ("name", "kind"), [(name, kind) for name, call in CALLS.items() for kind in call[2].split()]
)
def test_op_on_tensor_kind_matches_torch(name, kind, device):
    if (kind, device) == ("nested", "cuda"):
        pytest.skip("PyTorch sums these on the CPU only")
    data = torch.randperm(12, device=device).view(4, 3) / 8 + 0.5

    def run(function):
        x = KINDS[kind](data).requires_grad_()
        out = function(x)
        if kind == "masked" or out.dim() == 0:
            out.sum().backward()
        else:
            out.backward(out.detach())
        return to_dense(out.detach()), to_dense(x.grad)

    assert_close(run(CALLS[name][0]), run(CALLS[name][1]))
