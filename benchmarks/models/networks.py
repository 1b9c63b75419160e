"""The networks that benchmarks.models trains: some from papers, the rest from other projects."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class ResidualUnit(nn.Module):
    """ArcFace's improved residual unit (Deng et al., 2019): BN, conv, BN, PReLU, conv, BN."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            nn.BatchNorm2d(in_channels),
            nn.Conv2d(in_channels, out_channels, 3, 1, 1, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.PReLU(out_channels),
            nn.Conv2d(out_channels, out_channels, 3, stride, 1, bias=False),
            nn.BatchNorm2d(out_channels),
        )
        downsample = (
            nn.Conv2d(in_channels, out_channels, 1, stride, bias=False),
            nn.BatchNorm2d(out_channels),
        )
        self.shortcut = nn.Sequential(*downsample) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x) + self.shortcut(x)


def make_iresnet34() -> nn.Module:
    layers, in_channels = (
        [nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.BatchNorm2d(64), nn.PReLU(64)],
        64,
    )
    for width, count in (64, 3), (128, 4), (256, 6), (512, 3):
        layers += [
            ResidualUnit(in_channels, width, 2),
            *(ResidualUnit(width, width, 1) for _ in range(count - 1)),
        ]
        in_channels = width
    return nn.Sequential(*layers, nn.BatchNorm2d(512), nn.Flatten(), nn.Linear(512 * 49, 512))


def make_compact() -> nn.Module:
    """17 x [3x3 convolution, PReLU] at 64 channels, then a convolution to 48."""
    pairs = ((nn.Conv2d(64 if k else 3, 64, 3, padding=1), nn.PReLU(64)) for k in range(17))
    return nn.Sequential(
        *(layer for pair in pairs for layer in pair), nn.Conv2d(64, 48, 3, padding=1)
    )


def make_conv_norm(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, **options: int
) -> list[nn.Module]:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, bias=False, **options)
    return [convolution, nn.BatchNorm2d(out_channels)]


class Bottleneck(nn.Module):
    """MobileNetV2's inverted residual block, with PReLUs: expand, filter depthwise, project."""

    def __init__(self, in_channels: int, out_channels: int, stride: int, expansion: int) -> None:
        super().__init__()
        hidden_channels = in_channels * expansion
        self.branch = nn.Sequential(
            *(*make_conv_norm(in_channels, hidden_channels, 1), nn.PReLU(hidden_channels)),
            *(
                *make_conv_norm(
                    hidden_channels, hidden_channels, 3, stride, padding=1, groups=hidden_channels
                ),
                nn.PReLU(hidden_channels),
            ),
            *make_conv_norm(hidden_channels, out_channels, 1),
        )
        self.is_residual = stride == 1 and in_channels == out_channels

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x) if self.is_residual else self.branch(x)


def make_mobilefacenet() -> nn.Module:
    """Table 1 of Chen et al., 2018."""
    layers = [*make_conv_norm(3, 64, 3, 2, padding=1), nn.PReLU(64)]
    layers += [*make_conv_norm(64, 64, 3, padding=1, groups=64), nn.PReLU(64)]
    stages = (2, 64, 5, 2), (4, 128, 1, 2), (2, 128, 6, 1), (4, 128, 1, 2), (2, 128, 2, 1)
    in_channels = 64
    for expansion, width, count, stride in stages:
        for k in range(count):
            layers.append(Bottleneck(in_channels, width, 1 if k else stride, expansion))
            in_channels = width
    layers += [
        *make_conv_norm(128, 512, 1),
        nn.PReLU(512),
        *make_conv_norm(512, 512, 7, groups=512),
    ]
    return nn.Sequential(*layers, *make_conv_norm(512, 128, 1), nn.Flatten())


def make_fsrcnn() -> nn.Module:
    """FSRCNN(56, 12, 4) of Dong et al., 2016, which upscales by 4."""
    layers: list[nn.Module] = []
    for inputs, outputs, size in (1, 56, 5), (56, 12, 1), *[(12, 12, 3)] * 4, (12, 56, 1):
        layers += nn.Conv2d(inputs, outputs, size, padding=size // 2), nn.PReLU(outputs)
    return nn.Sequential(*layers, nn.ConvTranspose2d(56, 1, 9, 4, 4, 3))


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def make_srresnet() -> nn.Module:
    """The generator of Ledig et al., 2017, which upscales by 4."""
    make_layer = partial(make_conv_norm, 64, 64, 3, padding=1)
    blocks = [Residual(*make_layer(), nn.PReLU(), *make_layer()) for _ in range(16)]
    layers = [nn.Conv2d(3, 64, 9, padding=4), nn.PReLU(), Residual(*blocks, *make_layer())]
    for _ in range(2):
        layers += nn.Conv2d(64, 256, 3, padding=1), nn.PixelShuffle(2), nn.PReLU()
    return nn.Sequential(*layers, nn.Conv2d(64, 3, 9, padding=4))


def make_hifigan() -> nn.Module:
    """The small generator (V2) of Kong et al., 2020."""
    transformers = import_module("transformers")
    config = transformers.SpeechT5HifiGanConfig(upsample_initial_channel=128)
    return transformers.SpeechT5HifiGan(config)


def _build_external(path: str, *args: Any, **kwargs: Any) -> nn.Module:
    module, _, name = path.rpartition(".")
    return getattr(import_module(module), name)(*args, **kwargs)


def make_external_builder(path: str, *args: Any, **kwargs: Any) -> Callable[[], nn.Module]:
    """Returns a builder for another project's network, which imports that project when called."""
    return partial(_build_external, path, *args, **kwargs)


monai_unet = make_external_builder(
    "monai.networks.nets.UNet", 3, 1, 2, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2
)
monai_dynunet = make_external_builder(
    "monai.networks.nets.DynUNet", 3, 1, 3, [3] * 5, [1, 2, 2, 2, 2], [2] * 4
)
resnet50 = make_external_builder("torchvision.models.resnet50")
cgnet = make_external_builder("pytorchcv.models.cgnet.cgnet_cityscapes")
conv_tasnet = make_external_builder("torchaudio.models.ConvTasNet", msk_num_stacks=1)


class Network(NamedTuple):
    build: Callable[[], nn.Module]
    gpu_input: tuple[int, ...]
    cpu_input: tuple[int, ...]
    memory_format: torch.memory_format = torch.preserve_format


CHANNELS_LAST = torch.channels_last
TUNED = {
    "compact": Network(make_compact, (32, 3, 256, 256), (2, 3, 96, 96), CHANNELS_LAST),
    "iresnet34": Network(make_iresnet34, (256, 3, 112, 112), (4, 3, 112, 112), CHANNELS_LAST),
    "iresnet34-contiguous": Network(make_iresnet34, (256, 3, 112, 112), (4, 3, 112, 112)),
    "mobilefacenet": Network(
        make_mobilefacenet, (512, 3, 112, 112), (16, 3, 112, 112), CHANNELS_LAST
    ),
    "monai-unet": Network(monai_unet, (8, 1, 128, 128, 128), (1, 1, 64, 64, 64)),
    "monai-dynunet": Network(monai_dynunet, (2, 1, 128, 128, 128), (1, 1, 32, 32, 32)),
    "conv-tasnet": Network(conv_tasnet, (8, 1, 32000), (1, 1, 8000)),
    "resnet50": Network(resnet50, (256, 3, 224, 224), (4, 3, 224, 224), CHANNELS_LAST),
    "cgnet": Network(cgnet, (16, 3, 512, 1024), (2, 3, 128, 256), CHANNELS_LAST),
}
# These check that the heuristics generalize. Derive no heuristic or threshold from them.
UNTUNED = {
    # Depthwise convolutions, hard-swish and squeeze-and-excitation.
    "mobilenet-v3": Network(
        make_external_builder("torchvision.models.mobilenet_v3_large"),
        (256, 3, 224, 224),
        (4, 3, 128, 128),
    ),
    # Concatenations, each followed by a norm.
    "densenet121": Network(
        make_external_builder("torchvision.models.densenet121"), (96, 3, 224, 224), (2, 3, 96, 96)
    ),
    # Transposed convolutions, and gates of one channel.
    "monai-attentionunet": Network(
        make_external_builder(
            "monai.networks.nets.AttentionUnet", 2, 3, 2, (32, 64, 128, 256), (2, 2, 2)
        ),
        (32, 3, 256, 256),
        (2, 3, 64, 64),
    ),
    # Group norms before their convolutions, in 3-D.
    "monai-segresnet": Network(
        make_external_builder("monai.networks.nets.SegResNet", init_filters=16),
        (2, 1, 128, 128, 128),
        (1, 1, 32, 32, 32),
    ),
    # 1-D convolutions and ReLUs, without norms.
    "wav2letter": Network(
        make_external_builder("torchaudio.models.Wav2Letter"), (64, 1, 160000), (1, 1, 16000)
    ),
    # A transformer, which has nothing to fuse.
    "monai-vit": Network(
        make_external_builder(
            "monai.networks.nets.ViT", 3, 224, 16, 384, 1536, 6, 6, spatial_dims=2
        ),
        (128, 3, 224, 224),
        (1, 3, 224, 224),
    ),
    # PReLUs throughout, and grouped and dilated convolutions.
    "espnetv2": Network(
        make_external_builder("pytorchcv.models.espnetv2.espnetv2_w2"),
        (128, 3, 224, 224),
        (2, 3, 224, 224),
    ),
}
# Super-resolution, real-time segmentation, 3-D medical and speech networks, with depthwise,
# few-channel or 1-D convolutions. espcnet and fpenet each exposed a fault of the cost model.
NARROW = {
    "fsrcnn": Network(make_fsrcnn, (64, 1, 128, 128), (2, 1, 32, 32)),
    "srresnet": Network(make_srresnet, (16, 3, 96, 96), (2, 3, 16, 16)),
    **{
        name: Network(
            make_external_builder(f"pytorchcv.models.{module}.{name}_cityscapes", **options),
            (8, 3, 512, 1024),
            (2, 3, 512, 1024),
        )
        for name, module, options in [
            ("fastscnn", "fastscnn", {"in_size": (512, 1024)}),
            ("dabnet", "dabnet", {}),
            ("fpenet", "fpenet", {}),
            ("edanet", "edanet", {}),
            ("espcnet", "espcnet", {}),
        ]
    },
    "monai-vnet": Network(
        make_external_builder("monai.networks.nets.VNet", out_channels=2),
        (2, 1, 96, 96, 96),
        (2, 1, 32, 32, 32),
    ),
    "monai-basicunet": Network(
        make_external_builder("monai.networks.nets.BasicUNet", features=(16, 16, 32, 64, 128, 16)),
        (2, 1, 128, 128, 128),
        (1, 1, 32, 32, 32),
    ),
    "hifigan": Network(make_hifigan, (32, 128, 80), (2, 8, 80)),
}
# A classifier, a detector's backbone and a latent diffusion decoder, all with SiLU.
SILU = {
    "efficientnet-b0": Network(
        make_external_builder("torchvision.models.efficientnet_b0"),
        (256, 3, 224, 224),
        (4, 3, 128, 128),
    ),
    "cspdarknet": Network(
        make_external_builder("timm.create_model", "cs3darknet_m", features_only=True),
        (32, 3, 640, 640),
        (2, 3, 160, 160),
    ),
    "monai-decoder": Network(
        make_external_builder(
            "monai.networks.nets.autoencoderkl.Decoder",
            *(2, (64, 128, 256), 4, 3, (2, 2, 2), 32, 1e-6, (False,) * 3, False),
        ),
        (16, 4, 64, 64),
        (1, 4, 16, 16),
    ),
}
LIGHT = {name: TUNED[name] for name in ("mobilefacenet", "monai-unet", "conv-tasnet", "cgnet")}
GROUPS = {"light": LIGHT, "tuned": TUNED, "untuned": UNTUNED, "narrow": NARROW, "silu": SILU}
NETWORKS = TUNED | UNTUNED | NARROW | SILU
# Training inputs at which host time, and not the GPU, limits a step.
SMALL_BATCH_INPUTS = {
    "cgnet": (4, 3, 512, 1024),
    "mobilefacenet": (128, 3, 112, 112),
    "resnet50": (32, 3, 224, 224),
    "monai-unet": (2, 1, 96, 96, 96),
    "monai-dynunet": (2, 1, 64, 64, 64),
    "conv-tasnet": (4, 1, 32000),
    "compact": (16, 3, 64, 64),
}
