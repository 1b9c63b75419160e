"""Generalised-mean pooling for image retrieval, mean(x ** p) ** (1 / p), with a trainable p."""

import torch
from torch import Tensor

from torch_paddle_ops import functional as F


class GeM(torch.nn.Module):
    def __init__(self, p: float = 3.0) -> None:
        super().__init__()
        self.p = torch.nn.Parameter(torch.tensor([p]))

    def forward(self, features: Tensor) -> Tensor:
        pooled = F.mean(F.pow(features.clamp(min=1e-6), self.p), axis=[2, 3])
        return F.pow(pooled, 1 / self.p)


def main() -> None:
    torch.manual_seed(0)
    features = torch.randn(16, 64, 7, 7).relu()
    target = features.pow(4.5).mean((2, 3)).pow(1 / 4.5)

    pool = GeM()
    optimizer = torch.optim.SGD(pool.parameters(), 10.0)
    for _ in range(60):
        optimizer.zero_grad()
        (pool(features) - target).square().mean().backward()
        optimizer.step()
    print(f"trained p: {pool.p.item():.2f} (the target was pooled with 4.50)")


if __name__ == "__main__":
    main()
