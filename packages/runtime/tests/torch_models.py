"""Real architectures with seeded weights: small ones for the CPU, and those of full size for the GPU."""

import contextlib
import importlib.util
from dataclasses import dataclass, field

import pytest

torch = pytest.importorskip("torch", reason="torch is not installed")

if importlib.util.find_spec("torchvision") and torch.version.cuda is None:
    # timm and transformers import torchvision. Its wheel's compiled operators do not load beside a CPU build of
    # torch, and then its import stops at the two that it annotates. No model here calls them.
    _operators = torch.library.Library("torchvision", "FRAGMENT")
    try:
        import torchvision
    except RuntimeError:
        for _name in ("nms", "qnms"):
            with contextlib.suppress(RuntimeError):
                _operators.define(f"{_name}(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
        import torchvision  # noqa: F401

TEXT_AXES = {"*": {0: "batch", 1: "length"}}


@dataclass
class Case:
    module: object
    make_inputs: object
    """From a batch size and a length to the keyword arguments."""
    options: dict = field(default_factory=dict)


def library(name):
    return pytest.importorskip(name, reason=f"{name} is not installed")


def tokens(vocabulary, *, left=False):
    def make(batch, length):
        mask = torch.ones(batch, length, dtype=torch.int64)
        mask[1:, : length // 4] = 0
        return {
            "input_ids": torch.randint(vocabulary, (batch, length)),
            "attention_mask": mask if left else mask.flip(1),
        }

    return make


def _text(model, config, *, left=False):
    options = {"axes": TEXT_AXES, "dims": {"batch": (1, 4, 8), "length": (1, 32, 64)}}
    return Case(model(config).eval(), tokens(config.vocab_size, left=left), options)


def _dense(module, name, *shape):
    return Case(
        module.eval(), lambda batch, _: {name: torch.randn(batch, *shape)}, {"dims": {"batch": (1, 4, 8)}}
    )


def _timm(name, size, **settings):
    module = library("timm").create_model(name, **settings)
    # A fresh model's residual branches are scaled to nothing, and would go unchecked.
    with torch.no_grad():
        for path, parameter in module.named_parameters():
            if path.endswith(("gamma", "bn3.weight", "bn2.weight")):
                parameter.fill_(0.3)
    return _dense(module, "x", 3, size, size)


def make_case(name, *, small):
    torch.manual_seed(0)
    if name == "resnet":
        return _timm("resnet10t", 32, channels=(8, 8, 16, 16)) if small else _timm("resnet50", 224)
    if name == "convnext":
        return (
            _timm("convnext_tiny", 32, depths=(1, 1, 1, 1), dims=(8, 8, 16, 16))
            if small
            else _timm("convnext_tiny", 224)
        )
    if name == "vit":
        tiny = {"img_size": 32, "embed_dim": 32, "depth": 1, "num_heads": 2}
        return _timm("vit_base_patch16_224", 32, **tiny) if small else _timm("vit_base_patch16_224", 224)
    if name == "swin":
        tiny = {"img_size": 32, "embed_dim": 16, "depths": (2,), "num_heads": (2,), "window_size": 4}
        return _timm("swin_tiny_patch4_window7_224", 32 if small else 224, **(tiny if small else {}))
    hf = library("transformers")
    tiny = {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    if name == "bert":
        return _text(hf.BertModel, hf.BertConfig(**tiny, intermediate_size=64) if small else hf.BertConfig())
    if name == "gpt2":
        return _text(hf.GPT2LMHeadModel, hf.GPT2Config(**tiny) if small else hf.GPT2Config())
    if name == "llama":
        full = {"vocab_size": 8192, "hidden_size": 576, "num_hidden_layers": 12, "num_attention_heads": 9}
        sizes = (
            {"intermediate_size": 64, "num_key_value_heads": 1}
            if small
            else {"intermediate_size": 1536, "num_key_value_heads": 3}
        )
        return _text(hf.LlamaForCausalLM, hf.LlamaConfig(**(tiny if small else full), **sizes), left=True)
    assert name == "whisper"
    width, layers, heads, positions = (32, 1, 2, 16) if small else (512, 6, 8, 1500)
    config = hf.WhisperConfig(
        d_model=width,
        encoder_layers=layers,
        encoder_attention_heads=heads,
        encoder_ffn_dim=4 * width,
        max_source_positions=positions,
    )
    return _dense(
        hf.models.whisper.modeling_whisper.WhisperEncoder(config), "input_features", 80, 2 * positions
    )


ARCHITECTURES = ["bert", "gpt2", "llama", "whisper", "vit", "swin", "convnext", "resnet"]
