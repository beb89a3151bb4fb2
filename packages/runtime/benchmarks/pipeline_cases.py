"""The pipelines that bench_pipelines.py measures, each used as its library's manual shows.

The two text models have their real weights. The others have real architectures with seeded weights.
"""

import contextlib
import importlib
import json
import os
import random
import string
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

_WORDS = """
    the a of and to in is was for on with as by at from that it an be this which or are his her they have not had
    river market engine winter garden signal harbour library mountain teacher journey window kitchen station museum
    builds carries follows measures opens returns watches explains quiet bright narrow ancient careful distant
"""


@dataclass(frozen=True)
class Case:
    target: Any
    record: Callable[[Any], object]
    """A short use, for `compile_pipeline`."""
    job: Callable[[Any], Any]
    """What is timed, on other inputs."""
    heavy: Sequence[Any]
    """The modules for torch.compile."""
    error: Callable[[Any, Any], float]
    """Of a result against eager PyTorch's."""
    options: dict[str, Any] = field(default_factory=dict)
    rival_context: Callable[[], Any] = contextlib.nullcontext
    """How PyTorch computes in 16 bits, where the model's weights are fp32."""


def relative_error(found: Any, expected: Any) -> float:
    found, expected = torch.as_tensor(found).float(), torch.as_tensor(expected).float()
    return float((found - expected).norm() / expected.norm())


def texts(count: int, seed: int) -> list[str]:
    """From a few words to two hundred; most are a sentence or two."""
    draw = random.Random(seed)
    lengths = (min(200, 3 + int(draw.lognormvariate(3, 0.9))) for _ in range(count))
    return [" ".join(draw.choices(_WORDS.split(), k=length)) for length in lengths]


def _encode() -> Case:
    name = os.environ.get("TEST_MINILM_FOLDER", "sentence-transformers/all-MiniLM-L6-v2")
    model = importlib.import_module("sentence_transformers").SentenceTransformer(name, device="cuda").half()
    seen, later = texts(64, 0), texts(512, 1)
    heavy = [model[0].auto_model]
    return Case(
        model, lambda model: model.encode(seen), lambda model: model.encode(later), heavy, relative_error
    )


def _rerank() -> Case:
    name = os.environ.get("TEST_CROSS_ENCODER_FOLDER", "cross-encoder/ms-marco-MiniLM-L6-v2")
    model = importlib.import_module("sentence_transformers").CrossEncoder(name, device="cuda").half()
    seen, later = (
        [("which river runs by the old library", text) for text in texts(*own)] for own in ((64, 0), (512, 1))
    )
    return Case(
        model,
        lambda model: model.predict(seen),
        lambda model: model.predict(later),
        [model.model],
        relative_error,
    )


def make_diffusion(widths: Sequence[int], text_width: int, layers: int, size: int) -> Any:
    """Stable Diffusion's pipeline, narrower. Its tokenizer knows single letters."""
    diffusers, transformers = map(importlib.import_module, ("diffusers", "transformers"))
    tokens = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    tokens += ["<|startoftext|>", "<|endoftext|>"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "vocab.json").write_text(
            json.dumps({token: number for number, token in enumerate(tokens)})
        )
        Path(folder, "merges.txt").write_text("#version: 0.2\n")
        tokenizer = transformers.CLIPTokenizer.from_pretrained(folder, model_max_length=77)
    text = transformers.CLIPTextConfig(
        vocab_size=len(tokens),
        hidden_size=text_width,
        intermediate_size=4 * text_width,
        num_hidden_layers=2 * layers,
        num_attention_heads=max(text_width // 64, 1),
        bos_token_id=len(tokens) - 2,
        eos_token_id=len(tokens) - 1,
    )
    levels = len(widths)
    unet = diffusers.UNet2DConditionModel(
        sample_size=size,
        block_out_channels=widths,
        layers_per_block=layers,
        cross_attention_dim=text_width,
        attention_head_dim=max(widths[0] // 32, 1),
        down_block_types=["CrossAttnDownBlock2D"] * (levels - 1) + ["DownBlock2D"],
        up_block_types=["UpBlock2D"] + ["CrossAttnUpBlock2D"] * (levels - 1),
    )
    vae = diffusers.AutoencoderKL(
        block_out_channels=[max(width // 2, 32) for width in widths],
        down_block_types=["DownEncoderBlock2D"] * levels,
        up_block_types=["UpDecoderBlock2D"] * levels,
    )
    scheduler = diffusers.DDIMScheduler(beta_schedule="scaled_linear", clip_sample=False, steps_offset=1)
    parts = vae.eval(), transformers.CLIPTextModel(text).eval(), tokenizer, unet.eval(), scheduler
    pipe = diffusers.StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def draw(pipe: Any, prompt: str, steps: int, **options: Any) -> Any:
    seed = torch.Generator().manual_seed(0)
    return pipe(prompt, num_inference_steps=steps, generator=seed, output_type="pt", **options).images


def _diffusion() -> Case:
    pipe = make_diffusion((128, 256, 512), 512, 1, 64).to("cuda", torch.float16)
    heavy = [pipe.text_encoder, pipe.unet, pipe.vae.decoder]
    return Case(
        pipe,
        lambda pipe: draw(pipe, "a red kite", 2),
        lambda pipe: draw(pipe, "a lighthouse", 20),
        heavy,
        relative_error,
    )


def _unmatched_detections(found: Any, expected: Any) -> float:
    """The share of the best 20 of each image for which no box of that class is within 0.9 of overlap."""
    overlap, missing = importlib.import_module("torchvision.ops").box_iou, []
    for ours, theirs in zip(found, expected, strict=True):
        same = theirs["labels"][:20, None] == ours["labels"]
        missing.append(~((overlap(theirs["boxes"][:20].float(), ours["boxes"].float()) > 0.9) & same).any(1))
    return float(torch.cat(missing).float().mean())


def _give_unit_outputs(module: Any, run: Callable[[], object], kinds: tuple[type, ...]) -> None:
    """Scales each such layer to outputs of unit size, as training would. A fresh network's fade or grow with depth."""
    done: set[Any] = set()

    def scale(layer: Any, inputs: object, output: Any) -> Any:
        if layer in done:
            return output
        done.add(layer)
        # A normalised weight has its size in a parameter of its own.
        weight = (
            layer.parametrizations.weight.original0 if hasattr(layer, "parametrizations") else layer.weight
        )
        weight.div_(output.std())
        return output / output.std()

    with contextlib.ExitStack() as hooks:
        layers: list[Any] = [layer for layer in module.modules() if isinstance(layer, kinds)]
        for layer in layers:
            if layer.bias is not None:
                layer.bias.zero_()
            hooks.enter_context(layer.register_forward_hook(scale))
        run()


def _detection() -> Case:
    detection = importlib.import_module("torchvision.models.detection")
    model = detection.fasterrcnn_resnet50_fpn(weights=None, weights_backbone=None).eval().cuda()
    seen, *later = torch.nn.functional.interpolate(
        torch.rand(9, 3, 15, 20), (480, 640), mode="bicubic"
    ).cuda()
    for name, module in model.named_modules():
        if name.endswith("bn3"):
            module.weight.fill_(0.2)
    _give_unit_outputs(model, lambda: model([seen]), (torch.nn.Conv2d, torch.nn.Linear))
    # Boxes stay near their anchors, and a few scores stand out.
    model.rpn.head.bbox_pred.weight.mul_(0.1)
    model.roi_heads.box_predictor.cls_score.weight.mul_(1.5)
    model.roi_heads.box_predictor.cls_score.bias[0] = 5
    return Case(
        model,
        lambda model: model([seen]),
        lambda model: [model([image])[0] for image in later],
        [model.backbone, model.rpn.head, model.roi_heads.box_head],
        _unmatched_detections,
        {"dtype": "float16"},
        lambda: torch.autocast("cuda", torch.float16),
    )


def _codec() -> Case:
    transformers = importlib.import_module("transformers")
    model = transformers.EncodecModel(transformers.EncodecConfig()).eval().cuda()
    seen, *later = 0.3 * torch.randn(5, 1, 1, 48000).cuda()
    kinds = (torch.nn.Conv1d, torch.nn.ConvTranspose1d)
    _give_unit_outputs(model, lambda: model.decoder(model.encoder(seen)), kinds)
    # A fresh model's codebooks are zeros. Each gets vectors like those that it must encode.
    rest = model.encoder(seen)
    for layer in model.quantizer.layers:
        vectors = rest.transpose(1, 2).flatten(0, 1)
        layer.codebook.embed.copy_(
            vectors.mean(0) + 0.3 * vectors.std(0) * torch.randn_like(layer.codebook.embed)
        )
        rest = rest - layer.decode(layer.encode(rest))
    return Case(
        model,
        lambda model: model(seen),
        lambda model: torch.cat([model(sound).audio_values for sound in later]),
        [model.encoder, model.decoder],
        relative_error,
        {"dtype": "float16"},
        lambda: torch.autocast("cuda", torch.float16),
    )


CASES = {
    "encode": _encode,
    "rerank": _rerank,
    "diffusion": _diffusion,
    "faster-rcnn": _detection,
    "encodec": _codec,
}


def import_libraries() -> None:
    for name in (
        "sentence_transformers",
        "torchvision",
        "diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion",
    ):
        importlib.import_module(name)
    for name in ("bert", "clip", "encodec"):
        importlib.import_module(f"transformers.models.{name}.modeling_{name}")
