"""RWKV's token shift: each channel learns how much of the previous token to mix in."""

import torch
from torch import Tensor

from torch_paddle_ops import nn


class TokenShift(torch.nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.mix = nn.Lerp(channels, init=0.5, data_format="NLC")

    def forward(self, tokens: Tensor) -> Tensor:
        previous = torch.nn.functional.pad(tokens, (0, 0, 1, -1))
        return self.mix(tokens, previous)


def main() -> None:
    torch.manual_seed(0)
    tokens, expected_mix = torch.randn(8, 64, 32), torch.rand(32)
    target = tokens * (1 - expected_mix)
    target[:, 1:] += tokens[:, :-1] * expected_mix

    shift = TokenShift(32)
    optimizer = torch.optim.SGD(shift.parameters(), 4.0)
    for _ in range(40):
        optimizer.zero_grad()
        (shift(tokens) - target).square().mean().backward()
        optimizer.step()
    print(f"maximum error of the trained mix: {(shift.mix.weight - expected_mix).abs().max():.4f}")


if __name__ == "__main__":
    main()
