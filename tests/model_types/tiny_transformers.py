"""A tiny model of each of transformers' model types, with inputs that it takes."""

import inspect
import re

import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

VOCABULARY, WIDTH, HEADS, PIXELS = 400, 256, 2, 64
MOST_WEIGHTS, MOST_TENSORS = 80_000_000, 400
# The most that a setting may be, by a pattern of its name. The first that matches decides.
_LIMITS = {
    r"vocab_size|vocabulary_size|vocab_size_per_layer_input|hash_vocab": VOCABULARY,
    r"experts_per_tok(en)?|top_?k_experts|moe_(top)?_?k|selected_experts": 2,
    r"(^|_)(n_group|topk_group|n_groups|num_groups|shared_experts)$": 1,
    r"(^|_)experts$": 4,
    r"first_k_dense_replace|num_dense_layers|num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"(^|_)heads?$|num_heads": HEADS,
    r"^(head_dim|d_kv|d_head|kv_channels)$": WIDTH // HEADS,
    r"(hidden|intermediate|embed|embedding|ffn|ff|mlp|projection|proj|inner|output)_(size|dim)": WIDTH,
    r"^(d_model|d_ff|d_inner|d_embed|n_embd|n_inner|dim|emb_dim|dff|hidden_dimension)$|lora_rank": WIDTH,
    r"^max_position_embeddings$": 4096,
    r"^(num_queries|num_detection_tokens)$": 12,
}
_LAYERS = re.compile(r"(^|_)(layers?|depth|blocks)$")
_STAGES = re.compile(r"^(depths|num_encoder_blocks|layers_per_stage|num_layers_per_stage)$")


def model_types():
    return list(configuration_auto.CONFIG_MAPPING_NAMES)


def _model_class(kind):
    """The base model; or, where a type has none, the first with a head."""
    tables = [table for name, table in vars(modeling_auto).items() if name.endswith("_MAPPING_NAMES")]
    for table in [modeling_auto.MODEL_MAPPING_NAMES, *tables]:
        name = table.get(kind, "")
        name = name if isinstance(name, str) else name[0]
        if name and not name.endswith("Config"):
            return getattr(transformers, name)
    raise LookupError("it is the configuration of a part, with no model of its own")


def _fewer_layers(settings):
    """One layer of each kind that a list of the layers has, and otherwise one."""
    counts = {name: own for name, own in settings.items() if type(own) is int and _LAYERS.search(str(name))}
    for name, count in counts.items():
        if count < 3 or name.endswith("per_layer"):
            continue
        lists = [key for key, own in settings.items() if isinstance(own, list) and len(own) == count]
        kinds = [str([settings[key][index] for key in lists if "type" in key]) for index in range(count)]
        kept = sorted({kinds.index(kind) for kind in kinds})[:3]
        settings.update({key: [settings[key][index] for index in kept] for key in lists}, **{name: len(kept)})


def _shrunk(settings, tokens, *, narrow, shallow):
    settings = dict(settings)
    if shallow:
        _fewer_layers(settings)
    for name, value in settings.items():
        limit = next((own for pattern, own in _LIMITS.items() if re.search(pattern, str(name))), None)
        if isinstance(value, dict):
            settings[name] = _shrunk(value, tokens, narrow=narrow, shallow=shallow)
        elif _STAGES.search(str(name)) and isinstance(value, list | tuple):
            settings[name] = [min(own, 1) if type(own) is int else own for own in value]
        elif re.search(r"_(token_id|token_index|idx)$", str(name)) and isinstance(value, int | list):
            first = value if isinstance(value, int) else [*value, 0][0]
            settings[name] = first if first < 100 else tokens.setdefault(first, VOCABULARY - 1 - len(tokens))
        elif type(value) is not int:
            continue
        elif name == "image_size" and narrow:
            patch = settings.get("patch_size")
            settings[name] = min(value, 4 * patch if type(patch) is int and patch > 7 else value)
        elif limit is not None and (narrow or limit == VOCABULARY):
            settings[name] = min(value, limit)
    return settings


def _setting(config, names, default):
    parts = [getattr(config, name, None) for name in ("vision_config", "audio_config", "encoder_config")]
    found = (getattr(part, name, None) for part in (*parts, config) for name in names.split())
    return next((one for one in found if one), default)


def _inputs(model):
    """Makers of keyword arguments from a batch size and a length, each with its axes. The fullest come first."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    size = _setting(config, "image_size", 2 * PIXELS)
    size = list(size)[-2:] if isinstance(size, list | tuple) else [size, size]
    channels, mels = _setting(config, "num_channels", 3), _setting(config, "num_mel_bins feature_size", 80)
    frames, steps = _setting(config, "num_frames", 2), 2 * _setting(config, "max_source_positions", 32)

    def ids(batch, length):
        return torch.randint(3, 30, (batch, length))

    def mask(batch, length):
        return (torch.arange(length) < length - torch.arange(batch)[:, None] % 2).long()

    def noise(*shape):
        return lambda batch, _: torch.randn(batch, *shape)

    text = {"input_ids": ids, "attention_mask": mask}
    picture = {"pixel_values": noise(channels, *size)}
    others = [
        picture,
        *({name: noise(frames, channels, *size)} for name in ("pixel_values", "pixel_values_videos")),
        {"pixel_values": noise(2, channels, *size)},
        *(
            {"input_values": noise(*shape)}
            for shape in ([4000], [1, 4000], [_setting(config, "max_length", 64), mels])
        ),
        *({"input_features": noise(*shape)} for shape in ([mels, steps], [64, mels], [64, 2 * mels])),
        {
            "past_values": noise(
                _setting(config, "context_length", 32), _setting(config, "num_input_channels", 1)
            )
        },
    ]
    for makers in [text | picture, text, *others]:
        makers = {name: own for name, own in makers.items() if name in takes or name != "attention_mask"}
        if makers.keys() <= takes.keys():
            if "decoder_input_ids" in takes:
                makers["decoder_input_ids"] = lambda batch, _: ids(batch, 5)
            axes = {name: ["batch", "length"] if name in text else ["batch"] for name in makers}
            yield (lambda *sizes, own=makers: {name: make(*sizes) for name, make in own.items()}), axes


def candidates(kind):
    """Triples of a model, a maker of its inputs and their axes, the smallest first. Some of them will not run."""
    model_class, config = _model_class(kind), configuration_auto.CONFIG_MAPPING[kind]()
    failures = []
    for narrow, shallow in ((True, True), (True, False), (False, True)):
        try:
            small = type(config).from_dict(_shrunk(config.to_dict(), {}, narrow=narrow, shallow=shallow))
            with torch.device("meta"):
                weights = list(model_class(small).parameters())
            if len(weights) > MOST_TENSORS or sum(weight.numel() for weight in weights) > MOST_WEIGHTS:
                raise MemoryError("its configuration could not be made small")
            model = model_class(small).float().eval()
        except Exception as error:
            failures.append(error)
            continue
        if not (inputs := list(_inputs(model))):
            raise LookupError("none of the usual inputs fits its forward")
        yield from ((model, *own) for own in inputs)
    if failures:
        raise failures[0]
