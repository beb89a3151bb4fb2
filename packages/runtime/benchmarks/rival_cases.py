"""The models that bench_rivals.py measures: real architectures with seeded weights, at fixed shapes."""

import copy
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

LIGHT = [
    "bert-base:1",
    "bert-base:32",
    "resnet-50:1",
    "resnet-50:32",
    "vit-b16:32",
    "convnext-t:32",
    "swin-t:8",
    "whisper-base-encoder:1",
    "llama-12x576:1",
    "gpt2:8",
]
# These keep the GPU busy, so that the time to launch kernels does not count.
HEAVY = [
    "sam-b-encoder:1",
    "bert-base-512:32",
    "eva02-s:16",
    "dinov2-b:4",
    "unet:2",
    "qwen3-8x1024:8",
    "efficientnet-b0:32",
    "deberta-6x768:8",
    "r3d-18:4",
    "vae-decoder:1",
]
CASES = LIGHT + HEAVY

Made = tuple[Any, dict[str, Any]]
"""A module and its keyword arguments."""


def import_libraries() -> None:
    for name in ("timm", "diffusers.models.unets", "diffusers.models.autoencoders"):
        importlib.import_module(name)
    for name in ("bert", "gpt2", "llama", "whisper", "sam", "dinov2", "qwen3", "deberta_v2"):
        importlib.import_module(f"transformers.models.{name}.modeling_{name}")


def _timm(name: str, batch: int) -> Made:
    return importlib.import_module("timm").create_model(name), {"x": torch.randn(batch, 3, 224, 224)}


def _transformer(family: str, settings: dict[str, Any]) -> Any:
    library = importlib.import_module("transformers")
    return getattr(library, f"{family}Model")(getattr(library, f"{family}Config")(**settings))


def _text(family: str, tokens: int, batch: int, **settings: Any) -> Made:
    """The last quarter of every second row is padding."""
    module, mask = _transformer(family, settings), torch.ones(batch, tokens, dtype=torch.int64)
    mask[1::2, -tokens // 4 :] = 0
    return module, {"input_ids": torch.randint(30000, mask.shape), "attention_mask": mask}


def _image(family: str, side: int, batch: int, **settings: Any) -> Made:
    module = _transformer(family, settings | {"image_size": side})
    return module, {"pixel_values": torch.randn(batch, 3, side, side)}


def _whisper(batch: int) -> Made:
    whisper = importlib.import_module("transformers.models.whisper.modeling_whisper")
    config = whisper.WhisperConfig(
        d_model=512, encoder_layers=6, encoder_attention_heads=8, encoder_ffn_dim=2048
    )
    return whisper.WhisperEncoder(config), {"input_features": torch.randn(batch, 80, 3000)}


def _unet(batch: int) -> Made:
    """The two outer levels of Stable Diffusion's, for images of 512 x 512."""
    module = importlib.import_module("diffusers").UNet2DConditionModel(
        down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
        up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
        block_out_channels=[320, 640],
        layers_per_block=1,
        attention_head_dim=8,
        cross_attention_dim=768,
    )
    return module, {
        "sample": torch.randn(batch, 4, 64, 64),
        "timestep": torch.full([batch], 500),
        "encoder_hidden_states": torch.randn(batch, 77, 768),
    }


def _vae_decoder(batch: int) -> Made:
    """Stable Diffusion's, for images of 512 x 512."""
    module = importlib.import_module("diffusers.models.autoencoders.vae").Decoder(
        in_channels=4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[128, 256, 512, 512],
        layers_per_block=2,
    )
    return module, {"sample": torch.randn(batch, 4, 64, 64)}


def _r3d(batch: int) -> Made:
    module = importlib.import_module("torchvision.models.video").r3d_18()
    return module, {"x": torch.rand(batch, 3, 16, 112, 112)}


def _sizes(layers: int, width: int, inner: int, heads: int) -> dict[str, int]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "vocab_size": 32000,
    }


_DISENTANGLED: dict[str, Any] = {
    "relative_attention": True,
    "pos_att_type": ["p2c", "c2p"],
    "position_buckets": 256,
    "position_biased_input": False,
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
}
_MODELS: dict[str, Callable[[int], Made]] = {
    "bert-base": partial(_text, "Bert", 128),
    "resnet-50": partial(_timm, "resnet50"),
    "vit-b16": partial(_timm, "vit_base_patch16_224"),
    "convnext-t": partial(_timm, "convnext_tiny"),
    "swin-t": partial(_timm, "swin_tiny_patch4_window7_224"),
    "whisper-base-encoder": _whisper,
    "llama-12x576": partial(
        _text, "Llama", 128, **_sizes(12, 576, 1536, 9), num_key_value_heads=3, use_cache=False
    ),
    "gpt2": partial(_text, "GPT2", 128, use_cache=False),
    "sam-b-encoder": partial(_image, "SamVision", 1024, initializer_range=0.02),
    "bert-base-512": partial(_text, "Bert", 512),
    "eva02-s": partial(_timm, "eva02_small_patch14_224"),
    "dinov2-b": partial(_image, "Dinov2", 518),
    "unet": _unet,
    "qwen3-8x1024": partial(
        _text, "Qwen3", 512, **_sizes(8, 1024, 3072, 16), num_key_value_heads=8, use_cache=False
    ),
    "efficientnet-b0": partial(_timm, "efficientnet_b0"),
    "deberta-6x768": partial(_text, "DebertaV2", 256, **_sizes(6, 768, 3072, 12), **_DISENTANGLED),
    "r3d-18": _r3d,
    "vae-decoder": _vae_decoder,
}


def _settle_batch_norms(module: Any, inputs: dict[str, Any]) -> None:
    """Gives them the statistics of this input. With fresh ones, the input fades out of a deep model's result."""
    norms = [one for one in module.modules() if isinstance(one, torch.nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.train().momentum = 1.0
        norm.weight.clamp_(max=0.5)
    if norms:
        module(**inputs)
    for norm in norms:
        norm.eval().running_var += norm.running_var.mean() / 1000


def make_case(case: str) -> Made:
    """For "model:batch", in fp32, and the same in each process."""
    torch.manual_seed(0)
    name, _, batch = case.partition(":")
    if name not in _MODELS:
        raise SystemExit(f"there is no model {name!r}; the cases are {', '.join(CASES)}")
    module, inputs = _MODELS[name](int(batch or 1))
    # A fresh model's biases are zeros and its scales are ones or nothing, which a compiler would fold away.
    with torch.no_grad():
        for path, parameter in module.eval().named_parameters():
            if path.endswith(("gamma", "bn3.weight")):
                parameter.fill_(0.3)
            if parameter.squeeze().ndim == 1:
                parameter.add_(0.02 * torch.randn_like(parameter))
        if name in ("efficientnet-b0", "r3d-18"):
            _settle_batch_norms(module, inputs)
    return module, inputs


def converted(made: Made, dtype: Any) -> Made:
    """A copy in that type."""
    module, inputs = made
    own = {key: value.to(dtype) if value.is_floating_point() else value for key, value in inputs.items()}
    return copy.deepcopy(module).to(dtype), own
