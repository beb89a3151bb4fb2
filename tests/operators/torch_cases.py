"""The calls that an operator of PyTorch's op_db is tried with: some of its samples, each with other values too."""

import zlib
from dataclasses import dataclass

import torch
from torch.utils import _pytree as pytree

# Besides those of two operands, these have integer semantics of their own: exact above 2^24, or rounding.
_ALSO_WITH_INTEGERS = {
    *("abs", "neg", "sign", "square", "round", "trunc", "clamp", "bitwise_not", "sum", "prod", "cumsum"),
    *("cumprod", "amax", "amin", "argmax", "max", "sort", "topk", "matmul", "where", "nn.functional.relu"),
}
_NUMBERS = {torch.float32: (0.1, -4), torch.int64: (3,)}
# op_db makes over a thousand for some operators.
_MOST_SAMPLES_SEEN = 300


def is_elementwise(info):
    return type(info).__name__ in ("UnaryUfuncInfo", "BinaryUfuncInfo")


def resamples(info):
    return any(word in info.name for word in ("interpolate", "upsample", "grid_sample"))


def convolves(info):
    return ".conv" in info.name or info.name == "stft"


def operators(op_db):
    """(OpInfo, dtype) by name, as `div.floor_rounding` and `div.floor_rounding:int64`."""
    found = {}
    for info in op_db:
        supported = info.supported_dtypes("cpu")
        if torch.float32 in supported:
            found[info.full_name] = info, torch.float32
        wanted = type(info).__name__ == "BinaryUfuncInfo" or info.name in _ALSO_WITH_INTEGERS
        if wanted and torch.int64 in supported:
            found[f"{info.full_name}:int64"] = info, torch.int64
    return found


@dataclass(eq=False)
class Case:
    """One sample. Its tensors are inputs of the engine, and its other arguments are constants."""

    info: object
    dtype: torch.dtype
    number: int
    leaves: list
    structure: object

    @property
    def tensors(self):
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def _arguments(self, tensors):
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        return pytree.tree_unflatten(leaves, self.structure)

    def __call__(self, tensors):
        # Copies, since some operators write to an argument.
        args, kwargs = self._arguments([tensor.clone() for tensor in tensors])
        results = [one for one in pytree.tree_leaves(self.info.op(*args, **kwargs)) if torch.is_tensor(one)]
        return [torch.view_as_real(one.resolve_conj()) if one.is_complex() else one for one in results]

    def __str__(self):
        args, kwargs = self._arguments(
            f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}" for tensor in self.tensors
        )
        words = [*map(str, args), *(f"{name}={value}" for name, value in kwargs.items())]
        return f"{self.info.full_name}({', '.join(words)})"

    def traits(self):
        """What may lead the exporter another way."""
        paths = pytree.tree_flatten_with_path(pytree.tree_unflatten(self.leaves, self.structure))[0]
        return {
            (str(path), (leaf.dtype, leaf.ndim) if torch.is_tensor(leaf) else repr(leaf))
            for path, leaf in paths
        }

    def is_plain(self):
        return all(tensor.numel() > 1 for tensor in self.tensors)

    def is_empty(self):
        return any(tensor.numel() == 0 for tensor in self.tensors)


def _all_cases(info, dtype):
    samples = list(info.sample_inputs("cpu", dtype))
    if getattr(info, "supports_rhs_python_scalar", False):
        # op_db's samples have only tensors there, and a number is translated and built in other ways.
        plain = max(samples, key=lambda sample: sample.input.numel())
        samples += [
            type(plain)(plain.input, args=(number,), kwargs=plain.kwargs) for number in _NUMBERS[dtype]
        ]
    for number in range(0, len(samples), len(samples) // _MOST_SAMPLES_SEEN | 1):
        sample = samples[number]
        leaves, structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
        leaves = [leaf.detach().clone() if torch.is_tensor(leaf) else leaf for leaf in leaves]
        yield Case(info, dtype, number, leaves, structure)


def _answers(case):
    try:
        return bool(case(case.tensors))
    # Some samples are for another device, or read beyond a view.
    except Exception:
        return False


def choose_cases(info, dtype, count):
    """The samples that differ most from each other. The first is a plain one, and empty tensors come last.

    With a `count`, a sample that has no new trait is left out.
    """
    torch.manual_seed(0)
    waiting = {case: case.traits() for case in _all_cases(info, dtype)}
    chosen, seen = [], set()
    while waiting and len(chosen) != (count or None):
        case = max(
            waiting,
            key=lambda one: (not one.is_empty(), bool(chosen) or one.is_plain(), len(waiting[one] - seen)),
        )
        traits = waiting.pop(case)
        if count and chosen and (traits <= seen or case.is_empty()):
            continue
        if _answers(case):
            chosen.append(case)
            seen |= traits
    return chosen


def _sprinkled(tensor, values, generator):
    """With one of `values` in about a third of its places."""
    values = torch.tensor(values, dtype=tensor.dtype)
    picks = values[torch.randint(len(values), tensor.shape, generator=generator)]
    return torch.where(torch.rand(tensor.shape, generator=generator) < 1 / 3, picks, tensor)


def _float_changes(generator, extreme):
    def spread(tensor):
        return tensor * 10 ** torch.empty(tensor.shape).uniform_(-8, 3, generator=generator)

    return {
        "large": lambda tensor: tensor * 30,
        "very large": lambda tensor: tensor * 1e4,
        "huge": lambda tensor: tensor * extreme,
        "small": lambda tensor: tensor * 1e-2,
        "tiny": lambda tensor: tensor * 1e-8,
        "very tiny": lambda tensor: tensor / extreme,
        "zero": torch.zeros_like,
        "partly zero": lambda tensor: _sprinkled(tensor, [0.0], generator),
        "whole": torch.round,
        "negated": torch.neg,
        "spread": spread,
        "offset": lambda tensor: tensor + 1000,
        "partly infinite": lambda tensor: _sprinkled(tensor, [torch.inf, -torch.inf], generator),
        "partly NaN": lambda tensor: _sprinkled(tensor, [torch.nan], generator),
    }


def _integer_changes(generator):
    def scaled(tensor, factor):
        large = tensor * factor + torch.randint(100, tensor.shape, generator=generator)
        return torch.where(torch.rand(tensor.shape, generator=generator) < 2 / 3, large, tensor)

    return {
        "large": lambda tensor: scaled(tensor, 2**24 + 1),
        "huge": lambda tensor: scaled(tensor, 2**55 + 1),
        "zero": torch.zeros_like,
        "negated": torch.neg,
    }


def variants(case):
    """Its tensors by the name of a change to their values. Indices and masks are left as they are."""
    generator = torch.Generator().manual_seed(zlib.crc32(str(case).encode()))
    # A sum of squares must fit float32: PyTorch's CPU kernels sum some in float64, but its GPU kernels do not.
    extreme = 1e25 if is_elementwise(case.info) else 1e15
    # And a pixel's coordinate must fit int32.
    extreme = 1e6 if resamples(case.info) else extreme
    changes = (
        _float_changes(generator, extreme) if case.dtype.is_floating_point else _integer_changes(generator)
    )
    if resamples(case.info) or convolves(case.info) or case.info.name.startswith(("fft.", "stft", "istft")):
        # Whether padding and weights of zero are multiplied at all differs even among PyTorch's own kernels.
        # So does which bins of a Fourier transform an infinity or a NaN reaches.
        changes |= dict.fromkeys(["partly infinite", "partly NaN"], torch.clone)
    return {"sample": case.tensors} | {
        name: [change(tensor) if tensor.dtype == case.dtype else tensor for tensor in case.tensors]
        for name, change in changes.items()
    }
