"""Random pools and upsamplings."""

from functools import partial

from torch.nn import functional as F


def draw_resampling(rng):
    """Returns a function that the resampling kernels support, and its input's spatial sizes."""
    kind = rng.choice(["max", "average", "adaptive", "linear", "linear", "nearest"])
    rank = 2 if kind in ("average", "adaptive") else rng.choice([2, 2, 3])
    sizes = [rng.randint(7, 11 if rank == 3 else 23) for _ in range(rank)]

    def draw_values(low, high):
        return [rng.randint(low, high) for _ in sizes]

    if kind == "adaptive":
        return partial(F.adaptive_avg_pool2d, output_size=draw_values(2, 12)), sizes
    if kind == "nearest":
        mode = rng.choice(["nearest", "nearest-exact"])
        return partial(F.interpolate, scale_factor=draw_values(1, 3), mode=mode), sizes
    if kind == "linear":
        options = {"mode": ("bi", "tri")[rank - 2] + "linear", "align_corners": rng.random() < 0.5}
        if rng.random() < 0.5:
            return partial(F.interpolate, scale_factor=rng.choice([2, 3]), **options), sizes
        size = [rng.randint(size, 3 * size) for size in sizes]
        return partial(F.interpolate, size=size, **options), sizes
    window = draw_values(1, 4)
    options = {"kernel_size": window, "stride": draw_values(1, 3), "ceil_mode": rng.random() < 0.5}
    options["padding"] = [rng.randint(0, size // 2) for size in window]
    if kind == "max":
        return partial((F.max_pool2d, F.max_pool3d)[rank - 2], **options), sizes
    return partial(F.avg_pool2d, count_include_pad=rng.random() < 0.5, **options), sizes
