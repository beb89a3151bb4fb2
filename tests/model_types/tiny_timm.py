"""A small model of each of timm's families, with inputs that it takes."""

import copy
import re

import timm
import torch

# Words in the names of small models, from the smallest on.
_SMALL = (
    "^test_",
    "atto",
    "femto",
    "pico",
    "nano",
    "xxs|xxt",
    "tiny|_ti",
    "xs",
    "small|_s$|_s_",
    "b0|m0|t0|18|11",
)


def model_types():
    return [family for family in timm.list_modules() if timm.list_models(module=family)]


def _smallness(name):
    return next((rank for rank, word in enumerate(_SMALL) if re.search(word, name)), len(_SMALL))


def _without_repeats(model):
    """Of the blocks in a list that have one class and weights of the same shapes, two stay."""
    model = copy.deepcopy(model)
    for parent in list(model.modules()):
        if isinstance(parent, torch.nn.Sequential | torch.nn.ModuleList):
            kinds = [(type(block), [weight.shape for weight in block.parameters()]) for block in parent]
            for index in reversed(range(2, len(kinds))):
                if len(kinds[index][1]) > 2 and kinds[index] == kinds[index - 1]:
                    del parent[index]
    return model


def candidates(family):
    """Triples of a model, a maker of its inputs and their axes, the smallest first. Some of them will not run."""
    whole = timm.create_model(min(timm.list_models(module=family), key=_smallness)).eval()
    usual = whole.pretrained_cfg["input_size"]
    for model in (_without_repeats(whole), whole):
        for shape in ((usual[0], 96, 96), usual):
            yield model, (lambda batch, _, shape=shape: {"x": torch.randn(batch, *shape)}), {"x": ["batch"]}
