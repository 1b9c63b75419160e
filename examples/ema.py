"""Moving averages of a model's weights and buffers, each updated by one call."""

import copy
from collections.abc import Iterable

import torch
from torch.optim.swa_utils import AveragedModel

from torch_paddle_ops import functional as F

DECAY, STEPS = 0.999, 1000


def update_averages(
    averages: Iterable[torch.Tensor], currents: Iterable[torch.Tensor], *_: object
) -> None:
    """Averages weights and running statistics, and copies counters, such as a batch norm's."""
    xs, ys = [], []
    for average, current in zip(averages, currents, strict=True):
        if average.is_floating_point():
            xs.append(average)
            ys.append(current)
        else:
            average.copy_(current)
    F.lerp_(xs, ys, 1 - DECAY)


def main() -> None:
    model = torch.nn.BatchNorm1d(64)
    averaged = AveragedModel(model, multi_avg_fn=update_averages, use_buffers=True)
    averaged.update_parameters(model)  # the first call copies the model

    # A bfloat16 model needs a float32 average. torch 2.10's AveragedModel rejects mixed dtypes.
    bfloat16_model = copy.deepcopy(model).bfloat16()
    float32_average, bfloat16_average = copy.deepcopy(model), copy.deepcopy(bfloat16_model)

    for trained in model, bfloat16_model:  # simulates training: values go from 1 to 2
        torch.nn.init.constant_(trained.weight, 2)
        trained.running_var.fill_(2)
        trained.num_batches_tracked.fill_(STEPS)
    for _ in range(STEPS):
        averaged.update_parameters(model)
        for average in float32_average, bfloat16_average:
            update_averages(average.state_dict().values(), bfloat16_model.state_dict().values())

    print(f"exact: {2 - DECAY**STEPS:.4f}")
    results = {
        "AveragedModel": averaged.module,
        "float32 of bfloat16": float32_average,
        "bfloat16": bfloat16_average,
    }
    for name, average in results.items():
        print(
            f"{name}: weight {average.weight[0]:.4f}, running_var {average.running_var[0]:.4f}, "
            f"num_batches_tracked {average.num_batches_tracked}"
        )


if __name__ == "__main__":
    main()
