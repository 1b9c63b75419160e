"""The command-line options that the benchmarks share."""

import argparse
from pathlib import Path

import torch


def make_parser(module: str, description: str | None) -> argparse.ArgumentParser:
    """Returns a parser with --device and --out."""
    parser = argparse.ArgumentParser(f"python -m {module}", description=description)
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", default=default_device, choices=["cpu", "cuda"])
    add_output_option(parser)
    return parser


def add_output_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        dest="output_directory",
        type=Path,
        default=Path("benchmark-results"),
        help="directory for the results",
    )
