"""The ways to run a network, and which of them count towards the best baseline."""

from typing import NamedTuple

MODES = ("step", "inference")
BASELINES = ("reduce-overhead", "compile")  # torch.compile's modes
COMPILED = (*BASELINES, "backend")
NAMES = ("eager", "fuse", "fuse+cudnn-benchmark", "fuse-in-place", *COMPILED)


class Variant(NamedTuple):
    name: str
    uses_other_format: bool = False  # channels-last for a contiguous network, and conversely
    uses_cudnn_benchmark: bool = False

    def __str__(self) -> str:
        """The variant's key in a result file."""
        suffixes = "+other-format" * self.uses_other_format
        return self.name + suffixes + "+cudnn-benchmark" * self.uses_cudnn_benchmark


def is_baseline(key: str) -> bool:
    return key.partition("+")[0] in BASELINES


def expand_variants(names: list[str], formats: list[str], cudnn_modes: list[str]) -> list[Variant]:
    """Returns each baseline in every configuration, and the other variants once.

    Those with cudnn.benchmark come last, so that they find their code in the compile cache.
    """
    variants = [
        Variant(name, memory_format == "other", cudnn_mode == "on")
        if name in BASELINES
        else Variant(name.partition("+")[0], uses_cudnn_benchmark="+" in name)
        for cudnn_mode in sorted(cudnn_modes)
        for name in names
        for memory_format in formats
    ]
    return list(dict.fromkeys(variants))
