"""The public models, with random weights, and their inputs as each library's loader gives them.

A model keeps its kinds of layer, but a large one has fewer blocks and channels than its default.
The libraries are imported on use, so that a missing one fails only its own models.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

BATCH_SIZE = 2


class Case(NamedTuple):
    model: nn.Module
    args: tuple[Tensor, ...] = ()
    kwargs: Mapping[str, Any] = {}


def _make_images(size: int, channel_count: int = 3) -> Tensor:
    return torch.randn(BATCH_SIZE, channel_count, size, size)


def make_monai_case(name: str, shape: tuple[int, ...], /, **settings: Any) -> Case:
    """MONAI's loader collates MetaTensors."""
    from monai import data, transforms
    from monai.networks import nets

    samples = [{"image": torch.randn(shape).numpy()} for _ in range(BATCH_SIZE)]
    transform = transforms.EnsureChannelFirstd("image", channel_dim="no_channel")
    (batch,) = data.DataLoader(data.Dataset(samples, transform), batch_size=BATCH_SIZE)
    model = getattr(nets, name)(spatial_dims=len(shape), in_channels=1, out_channels=2, **settings)
    return Case(model, (batch["image"],))


def make_timm_case(name: str) -> Case:
    import timm

    return Case(timm.create_model(name, num_classes=10), (_make_images(64),))


def make_transformers_case(prefix: str, task: str, /, **settings: Any) -> Case:
    """The keywords are the BatchFeature of the model's image processor."""
    import transformers

    if backbone := settings.pop("backbone_prefix", None):
        settings["backbone_config"] = getattr(transformers, f"{backbone}Config")(
            depths=[2, 2, 2, 2], hidden_sizes=[32, 64, 128, 256], out_indices=[2, 3, 4]
        )
    config = getattr(transformers, f"{prefix}Config")(**settings)
    processor = getattr(transformers, f"{prefix}ImageProcessor")(
        do_resize=False, do_center_crop=False
    )
    images = [*torch.randint(256, (BATCH_SIZE, 96, 96, 3), dtype=torch.uint8).numpy()]
    return Case(
        getattr(transformers, prefix + task)(config), (), processor(images, return_tensors="pt")
    )


def make_wav2vec2_case() -> Case:
    import transformers

    config = transformers.Wav2Vec2Config(
        hidden_size=96, num_hidden_layers=2, intermediate_size=128, conv_dim=[32] * 7
    )
    waveforms = [*torch.randn(BATCH_SIZE, 8000).numpy()]
    extractor = transformers.Wav2Vec2FeatureExtractor()
    features = extractor(waveforms, sampling_rate=16000, return_tensors="pt")
    return Case(transformers.Wav2Vec2ForCTC(config), (), features)


def make_diffusion_unet_case(is_conditional: bool) -> Case:
    import diffusers

    settings: Any = {"block_out_channels": (32, 64, 64, 64), "layers_per_block": 1}
    timesteps = torch.randint(1000, (BATCH_SIZE,))
    if not is_conditional:
        return Case(diffusers.UNet2DModel(**settings), (_make_images(32), timesteps))
    model = diffusers.UNet2DConditionModel(cross_attention_dim=32, **settings)
    text = {"encoder_hidden_states": torch.randn(BATCH_SIZE, 7, 32)}
    return Case(model, (_make_images(32, 4), timesteps), text)


def make_autoencoder_case() -> Case:
    import diffusers

    model = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        block_out_channels=(32, 64, 64),
    )
    return Case(model, (_make_images(32),), {"sample_posterior": True})


def make_spandrel_case(name: str, **settings: Any) -> Case:
    import spandrel

    model = getattr(getattr(spandrel.architectures, name), name)(**settings)
    return Case(model, (_make_images(16),))


def make_asteroid_case() -> Case:
    from asteroid.models import ConvTasNet

    model = ConvTasNet(2, n_blocks=4, n_repeats=2, hid_chan=64, n_filters=64)
    return Case(model, (torch.randn(BATCH_SIZE, 2000),))


def make_speechbrain_separator_case() -> Case:
    from speechbrain.lobes.models.conv_tasnet import MaskNet

    model = MaskNet(N=64, B=32, H=64, P=3, X=4, R=2, C=2)
    return Case(model, (torch.randn(BATCH_SIZE, 64, 250),))


def make_speechbrain_speaker_case() -> Case:
    from speechbrain.lobes.models.ECAPA_TDNN import ECAPA_TDNN

    model = ECAPA_TDNN(80, channels=[64, 64, 64, 64, 192])
    return Case(model, (torch.randn(4, 100, 80), torch.tensor([1.0, 0.9, 0.8, 0.7])))


def make_conformer_case() -> Case:
    from torchaudio.models import Conformer

    model = Conformer(80, num_heads=4, ffn_dim=128, num_layers=4, depthwise_conv_kernel_size=31)
    return Case(model, (torch.randn(BATCH_SIZE, 100, 80), torch.tensor([100, 80])))


_VOLUME = 32, 32, 32
_DETECTOR = {"decoder_layers": 2, "encoder_layers": 1, "num_queries": 20}
_TIMM_NAMES = (
    *("resnet50", "efficientnet_b0", "mobilenetv2_100", "mobilenetv3_large_100"),
    *("cs3darknet_m", "resnetv2_50x1_bit"),
)
MODELS: dict[str, Callable[[], Case]] = {
    "monai/UNet": partial(
        make_monai_case, "UNet", _VOLUME, channels=(8, 16, 32), strides=(2, 2), num_res_units=2
    ),
    "monai/DynUNet": partial(
        *(make_monai_case, "DynUNet", _VOLUME),
        **{"kernel_size": [3] * 4, "strides": [1, 2, 2, 2], "upsample_kernel_size": [2] * 3},
        filters=[4, 8, 16, 32],
    ),
    "monai/SegResNet": partial(make_monai_case, "SegResNet", (16, 16, 16)),
    "monai/DenseNet121": partial(make_monai_case, "DenseNet121", (64, 64)),
    "monai/SwinUNETR": partial(make_monai_case, "SwinUNETR", (64, 64), feature_size=12),
    **{f"timm/{name}": partial(make_timm_case, name) for name in _TIMM_NAMES},
    "transformers/DETR": partial(
        make_transformers_case, "Detr", "ForObjectDetection", backbone_prefix="ResNet", **_DETECTOR
    ),
    "transformers/RT-DETR": partial(
        *(make_transformers_case, "RTDetr", "ForObjectDetection"),
        **{"backbone_prefix": "RTDetrResNet", "encoder_in_channels": [64, 128, 256], **_DETECTOR},
    ),
    "transformers/SegFormer": partial(
        make_transformers_case, "Segformer", "ForSemanticSegmentation"
    ),
    "transformers/MobileViT": partial(
        make_transformers_case, "MobileViT", "ForImageClassification"
    ),
    "transformers/Wav2Vec2": make_wav2vec2_case,
    "diffusers/UNet2DModel": partial(make_diffusion_unet_case, False),
    "diffusers/UNet2DConditionModel": partial(make_diffusion_unet_case, True),
    "diffusers/AutoencoderKL": make_autoencoder_case,
    "spandrel/ESRGAN": partial(make_spandrel_case, "ESRGAN", num_filters=16, num_blocks=2),
    "spandrel/Compact": partial(make_spandrel_case, "Compact"),
    "asteroid/ConvTasNet": make_asteroid_case,
    "speechbrain/ConvTasNet": make_speechbrain_separator_case,
    "speechbrain/ECAPA-TDNN": make_speechbrain_speaker_case,
    "torchaudio/Conformer": make_conformer_case,
}
