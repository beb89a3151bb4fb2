"""Small models of real architectures, with seeded weights that are large enough for attention to matter."""

import torch_models
from torch_models import torch

transformers = torch_models.library("transformers")

VOCABULARY = 200
_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GROUPED = _DECODER | {"num_key_value_heads": 2}
_PAIR = {
    **{
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 96))
    },
    "vocab_size": VOCABULARY,
    "d_model": 64,
    "init_std": 0.15,
}
_WHISPER = {
    "num_mel_bins": 8,
    "max_source_positions": 50,
    "max_target_positions": 160,
    "decoder_start_token_id": 151,
}
CONFIGS = {
    "llama": _GROUPED | {"tie_word_embeddings": True},
    "qwen3": _GROUPED | {"head_dim": 32},
    "gemma3_text": _GROUPED
    | {"head_dim": 32, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "gemma2": _GROUPED
    | {"head_dim": 16, "sliding_window": 8, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    "mistral": _GROUPED | {"sliding_window": 8},
    "gpt2": {name: value for name, value in _DECODER.items() if name != "intermediate_size"},
    "bloom": {name: value for name, value in _DECODER.items() if name != "intermediate_size"},
    "t5": {
        "vocab_size": VOCABULARY,
        "d_model": 64,
        "d_ff": 96,
        "num_layers": 2,
        "num_heads": 2,
        "d_kv": 32,
        "decoder_start_token_id": 0,
    },
    "bart": _PAIR | {"max_position_embeddings": 256},
    "m2m_100": _PAIR | {"max_position_embeddings": 256},
    "whisper": _PAIR | _WHISPER | dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 150),
}
# The ids from 161 are timestamps.
WHISPER_GENERATION = {
    "lang_to_id": {"<|en|>": 152, "<|fr|>": 153, "<|de|>": 154},
    "task_to_id": {"transcribe": 155, "translate": 156},
    "forced_decoder_ids": [[1, None], [2, 155]],
    "is_multilingual": True,
    "prev_sot_token_id": 158,
    "no_timestamps_token_id": 160,
    "max_initial_timestamp_index": 5,
    "suppress_tokens": [3, 4, *range(151, 160)],
    "begin_suppress_tokens": [5, 150],
    "max_length": 24,
}


def make(kind, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS.get(kind, _GROUPED) | changes)
    family = (
        "SpeechSeq2Seq" if kind == "whisper" else "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    )
    # transformers' fused attention has no soft cap.
    attention = {"attn_implementation": "eager"} if kind == "gemma2" else {}
    model = getattr(transformers, f"AutoModelFor{family}").from_config(config, **attention).eval()
    if kind == "whisper":
        vars(model.generation_config).update(WHISPER_GENERATION, _from_model_config=False)
    return model


def batch_for(model, *lengths, seed=0):
    """The keywords of `generate` for rows of these lengths, padded as the model's tokenizer would."""
    random = torch.Generator().manual_seed(seed)
    if model.config.model_type == "whisper":
        shape = len(lengths), model.config.num_mel_bins, 2 * model.config.max_source_positions
        return {"input_features": torch.randn(shape, generator=random).to(model.device, model.dtype)}
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = (mask if model.config.is_encoder_decoder else mask.flip(1)).long()
    ids = torch.randint(5, 140, mask.shape, generator=random) * mask
    return {"input_ids": ids.to(model.device), "attention_mask": mask.to(model.device)}
