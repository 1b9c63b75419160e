"""Trains a batch-norm PReLU network on scikit-learn's handwritten digits, eager and fused."""

import argparse
import copy

import torch
from sklearn.datasets import load_digits
from torch import nn
from tqdm import tqdm

import torch_paddle_ops


def make_network() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.BatchNorm2d(32), nn.PReLU(32)),
        *(nn.Conv2d(32, 32, 1), nn.BatchNorm2d(32), nn.PReLU(32)),
        *(nn.Flatten(), nn.Linear(32 * 8 * 8, 64), nn.BatchNorm1d(64), nn.PReLU(64)),
        nn.Linear(64, 10),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()
    torch.manual_seed(0)
    pixels, digits = load_digits(return_X_y=True)
    images = torch.tensor(pixels / 8 - 1, dtype=torch.float32, device=options.device).view(
        -1, 1, 8, 8
    )
    labels = torch.tensor(digits, device=options.device)
    test_indices, train_indices = torch.randperm(len(labels)).tensor_split([360])

    eager = make_network().to(options.device)
    models = {"eager": eager, "fused": torch_paddle_ops.fuse(copy.deepcopy(eager))}
    optimizers = {
        name: torch.optim.Adam(model.parameters(), 2e-3) for name, model in models.items()
    }
    for _ in tqdm(range(options.steps), f"training on {options.device}"):
        batch = train_indices[torch.randint(len(train_indices), [256])]
        for name, model in models.items():
            optimizers[name].zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizers[name].step()
    print(torch_paddle_ops.compare(eager, images[train_indices[:256]], seconds=0.3), end="\n\n")

    with torch.no_grad():
        predictions = {
            name: model.eval()(images[test_indices]).argmax(1) for name, model in models.items()
        }
    print(models["fused"].fusion_report)
    for name, prediction in predictions.items():
        accuracy = (prediction == labels[test_indices]).float().mean()
        print(f"{name} accuracy {accuracy:.1%}")
    print(
        f"agreement: the same prediction for {torch.eq(*predictions.values()).sum()} of "
        f"{len(test_indices)} test images"
    )


if __name__ == "__main__":
    main()
