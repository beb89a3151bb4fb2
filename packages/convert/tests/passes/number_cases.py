"""Modules that are right on an ordinary example and were easily wrong elsewhere, and their checks against PyTorch.

Each check takes `compile`, which has the signature of compile_module.
"""

import copy

import numpy as np
from onnx_models import relative_error
from torch_models import library, torch

nn, functional, special = torch.nn, torch.nn.functional, torch.special
_SIZES = [0, 1e-20, 1e-8, 3e-4, 0.05, 0.1, 0.4, 1, 3, 6, 9, 40, 120, 121, 1e4, 1e25, np.inf]
_VALUES = torch.tensor([*_SIZES, *np.negative(_SIZES), np.nan], dtype=torch.float32)

FUNCTIONS = {
    **{
        function.__name__: lambda a, b, function=function: function(a)
        for function in (
            *(
                torch.log1p,
                torch.expm1,
                torch.erfc,
                torch.sinh,
                torch.asinh,
                torch.acosh,
                torch.atanh,
                torch.tanh,
            ),
            *(torch.logit, torch.sign, torch.signbit, torch.relu, special.erfcx, special.log_ndtr),
            *(functional.logsigmoid, functional.softplus, functional.elu, functional.selu, functional.mish),
        )
    },
    **{
        function.__name__: function
        for function in (
            *(torch.atan2, torch.logaddexp, torch.hypot, torch.xlogy, special.xlog1py),
            *(torch.fmod, torch.copysign, torch.heaviside, torch.maximum, torch.isclose),
        )
    },
    "logaddexp2": lambda a, b: torch.logaddexp2(a, 2 * b),
    "sinc": lambda a, b: torch.sinc(a.clamp(-5, 5) / 2),
    "remainder of a number": lambda a, b: a % 0.5,
    "power of a number": lambda a, b: a**-2.0 + (-2) ** b.clamp(-3, 3),
    "xlogy of a number": lambda a, b: torch.xlogy(2, b),
    "pow": lambda a, b: a ** b.clamp(-3, 3).round(),
    "logsumexp": lambda a, b: torch.stack([a, b]).logsumexp(0),
    "logcumsumexp": lambda a, b: torch.stack([a, b, a]).logcumsumexp(0)[1],
    "amax": lambda a, b: torch.stack([a, b]).amax(0),
    "argmin": lambda a, b: torch.stack([a, b.clamp(-5, 5)]).argmin(0),
    "an epsilon": lambda a, b: a + 1e-9,
    "a factor near one": lambda a, b: a.clamp(-1, 1).sign() * 1.000001 > 1,
    "two clamps": lambda a, b: a.clamp(0, 1).clamp(2, 3),
    "diagonal": lambda a, b: torch.stack([a, b, b, a], -1).unflatten(-1, (2, 2)).diagonal(0, -1, -2),
    "no first operand": lambda a, b: torch.addmv(a, b.sign()[:, None], b.new_ones(1), beta=0),
}
OF_INTEGERS = {
    "floor_divide": torch.floor_divide,
    "floor": lambda a, b: torch.div(a, b, rounding_mode="floor"),
    "trunc": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "remainder": torch.remainder,
    "fmod": torch.fmod,
}


class Functions(nn.Module):
    def __init__(self, functions):
        super().__init__()
        self.functions = list(functions.values())

    def forward(self, a, b):
        return tuple(function(a, b) for function in self.functions)


def _assert_all_close(functions, found, expected, relative, absolute):
    faults = []
    for name, own, exact in zip(functions, found, expected, strict=True):
        exact = exact.to(own.dtype)
        right = (
            own.isclose(exact, relative, absolute, equal_nan=True)
            if own.is_floating_point()
            else own == exact
        )
        places = (~right).nonzero()[:3]
        faults += [f"{name} at {place}: {own[*place]}, not {exact[*place]}" for place in places.tolist()]
    assert not faults, "\n".join(faults)


def _pairs(values):
    return tuple(torch.cartesian_prod(values, values).T.contiguous())


def check_functions(compile):
    """Built for an ordinary example, and run on every pair of unusual values."""
    module, (a, b) = Functions(FUNCTIONS).eval(), _pairs(_VALUES)
    fast = compile(module, (torch.rand_like(a), torch.rand_like(b)))
    _assert_all_close(FUNCTIONS, fast(a, b), module(a.double(), b.double()), 1e-3, 1e-36)


def check_division(compile):
    module = Functions(OF_INTEGERS).eval()
    for values in ([1, 3, 7, 2**24 + 1, 2**40 + 3, 2**62 + 1], [0.1, 0.3, 1.0, 3.0, 6.0, 7.5, 1000.1]):
        a, b = _pairs(torch.tensor([*values, *(-value for value in values)]))
        fast = compile(module, (a, b))
        _assert_all_close(OF_INTEGERS, fast(a, b), module(a, b), 0, 0)


class AfterProduct(nn.Module):
    """Its functions get 16-bit operands."""

    functions = (
        *(torch.expm1, torch.erfc, torch.sinc, functional.logsigmoid, functional.softplus, functional.mish),
        *(lambda x: x.abs().log1p(), lambda x: torch.atan2(x, -x.flip(-1)), lambda x: x.log_softmax(-1)),
        *(lambda x: torch.logaddexp(x, 0.5 * x), lambda x: torch.hypot(40 * x, x), lambda x: x.logsumexp(-1)),
    )

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(8))

    def forward(self, x):
        return tuple(function(x @ self.weight) for function in self.functions)


def check_functions_in_16_bits(compile, dtype, *, halved):
    """`halved` converts the module, and otherwise the engine is asked for that type."""
    module = AfterProduct().eval().requires_grad_(False)
    x = torch.tensor([[-120, -20, -2.5, -(2**-12), 2**-12, 0.25, 3.5, 10]])
    given, options = (dtype, {}) if halved else (torch.float32, {"dtype": dtype})
    fast = compile(copy.deepcopy(module).to(given), (torch.rand_like(x).to(given),), **options)
    _assert_all_close(
        range(len(module.functions)), fast(x.to(given)), module.double()(x.double()), 2e-2, 1e-7
    )


class Arguments(nn.Module):
    def forward(self, image, shares):
        return (
            functional.avg_pool2d(image, 3, 2, 1, ceil_mode=True, divisor_override=2),
            functional.cross_entropy(image[0, 0], shares, label_smoothing=0.2),
        )


def check_arguments(compile):
    module, shares = Arguments().eval(), torch.eye(6)
    fast, image = compile(module, (torch.randn(1, 2, 6, 6), shares)), 100 * torch.randn(1, 2, 6, 6)
    _assert_all_close(range(2), fast(image, shares), module(image.double(), shares.double()), 1e-4, 1e-4)


class Hidden(nn.Module):
    def __init__(self, kind, **settings):
        super().__init__()
        transformers = library("transformers")
        config = getattr(transformers, kind)(vocab_size=100, initializer_range=0.1, **settings)
        self.model = transformers.AutoModel.from_config(config, attn_implementation="eager")

    def forward(self, ids, mask):
        return (self.model(ids, attention_mask=mask, use_cache=False).last_hidden_state,)


class Attend(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.MultiheadAttention(64, 4, batch_first=True) for _ in range(2))

    def forward(self, x, padding):
        x = self.first(x, x, x, key_padding_mask=padding, need_weights=False)[0] + x
        return (self.second(x, x, x, key_padding_mask=padding, need_weights=True)[0],)


def _padding():
    return torch.arange(16) >= torch.tensor([[16], [11]])


def check_masked_placeholder(compile):
    module, x, padding = Attend().eval(), torch.randn(2, 16, 64), _padding()
    fast, x = compile(module, (x, padding), dtype="float16"), x.masked_fill(padding[..., None], -99999)
    assert relative_error(fast(x, padding)[0][~padding], module(x, padding)[0][~padding]) < 5e-3


def check_left_padding(compile, *, halved):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    module, ids, mask = (
        Hidden("LlamaConfig", **sizes).eval(),
        torch.randint(100, (2, 16)),
        (~_padding()).long(),
    )
    fast = compile(copy.deepcopy(module).half() if halved else module, (ids, mask), dtype="float16")
    assert relative_error(fast(ids, mask.flip(1))[0], module(ids, mask.flip(1))[0]) < 1e-2


def check_alibi(compile, length):
    module = Hidden("BloomConfig", hidden_size=128, n_layer=1, n_head=8).eval()
    ids, varying = (
        torch.randint(100, (1, length)),
        {"axes": {"*": {1: "length"}}, "dims": {"length": (2, 64, length)}},
    )
    mask = torch.ones_like(ids)
    fast = compile(module, (ids[:, :16], mask[:, :16]), dtype="float16", **varying)
    assert relative_error(fast(ids, mask)[0][:, -128:], module(ids, mask)[0][:, -128:]) < 4e-3
