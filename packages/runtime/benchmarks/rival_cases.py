"""The models that bench_rivals.py measures: real architectures with seeded weights, at fixed shapes."""

import importlib
from typing import Any

CASES = [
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
_TOKENS = 128
_TIMM = {
    "resnet-50": "resnet50",
    "vit-b16": "vit_base_patch16_224",
    "convnext-t": "convnext_tiny",
    "swin-t": "swin_tiny_patch4_window7_224",
}


def import_libraries() -> None:
    importlib.import_module("timm")
    for name in ("bert", "gpt2", "llama", "whisper"):
        importlib.import_module(f"transformers.models.{name}.modeling_{name}")


def _architecture(name: str, batch: int) -> tuple[Any, dict[str, Any]]:
    import torch

    if name in _TIMM:
        return importlib.import_module("timm").create_model(_TIMM[name]), {
            "x": torch.randn(batch, 3, 224, 224)
        }
    hf = importlib.import_module("transformers")
    if name == "whisper-base-encoder":
        config = hf.WhisperConfig(
            d_model=512, encoder_layers=6, encoder_attention_heads=8, encoder_ffn_dim=2048
        )
        whisper = importlib.import_module("transformers.models.whisper.modeling_whisper")
        return whisper.WhisperEncoder(config), {"input_features": torch.randn(batch, 80, 3000)}
    if name == "bert-base":
        module = hf.BertModel(hf.BertConfig())
    elif name == "gpt2":
        module = hf.GPT2Model(hf.GPT2Config(use_cache=False))
    elif name == "llama-12x576":
        sizes = {
            "hidden_size": 576,
            "intermediate_size": 1536,
            "num_attention_heads": 9,
            "num_key_value_heads": 3,
        }
        module = hf.LlamaModel(hf.LlamaConfig(num_hidden_layers=12, use_cache=False, **sizes))
    else:
        raise SystemExit(f"there is no model {name!r}; the cases are {', '.join(CASES)}")
    mask = torch.ones(batch, _TOKENS, dtype=torch.int64)
    mask[1::2, -_TOKENS // 4 :] = 0
    return module, {"input_ids": torch.randint(30000, mask.shape), "attention_mask": mask}


def make_case(case: str) -> tuple[Any, dict[str, Any]]:
    """For "model:batch", the module and its keyword arguments, in fp16, the same in each process."""
    import torch

    torch.manual_seed(0)
    name, _, batch = case.partition(":")
    module, inputs = _architecture(name, int(batch or 1))
    # A fresh model's biases are zeros and its scales are ones or nothing, which a compiler would fold away.
    with torch.no_grad():
        for path, parameter in module.named_parameters():
            if path.endswith(("gamma", "bn3.weight")):
                parameter.fill_(0.3)
            if parameter.squeeze().ndim == 1:
                parameter.add_(0.02 * torch.randn_like(parameter))
    halves = {key: value.half() if value.is_floating_point() else value for key, value in inputs.items()}
    return module.eval().half(), halves
