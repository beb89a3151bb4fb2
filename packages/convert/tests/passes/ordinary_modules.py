"""Everyday PyTorch code that torch.onnx or TensorRT alone refuses or gets wrong. One module holds many of a kind."""

from dataclasses import dataclass

from torch_models import library, torch

nn, F = torch.nn, torch.nn.functional
DIMS = {"b": (1, 2, 4), "t": (2, 8, 24), "h": (5, 12, 40), "w": (5, 16, 40)}
EXAMPLE, OTHER_SIZES = (
    {"b": 2, "t": 8, "h": 12, "w": 16},
    [{"b": 1, "t": 3, "h": 5, "w": 39}, {"b": 3, "t": 23, "h": 31, "w": 7}],
)
CASES = {}


class Holder(nn.Module):
    def __init__(self, function, children):
        super().__init__()
        self.function, self.parts = function, nn.ModuleDict(children)

    def forward(self, *inputs):
        return self.function(self.parts, *inputs)


@dataclass
class Case:
    function: object
    shapes: tuple
    """For each input its axes; or those, and a function of the shape that makes it."""
    children: object
    in_ci: bool

    def module(self):
        torch.manual_seed(0)
        return Holder(self.function, self.children()).eval()

    def _inputs(self):
        return [own if callable(own[-1]) else (*own, torch.randn) for own in self.shapes]

    def inputs(self, sizes):
        return tuple(make([sizes.get(axis, axis) for axis in axes]) for *axes, make in self._inputs())

    def options(self):
        axes = {
            f"inputs.{index}": {place: axis for place, axis in enumerate(own) if isinstance(axis, str)}
            for index, own in enumerate(self._inputs())
        }
        dims = {name: DIMS[name] for own in axes.values() for name in own.values()}
        return {"axes": axes, "dims": dims} if dims else {}


def case(*shapes, children=dict, in_ci=True):
    """One that is not `in_ci` takes too long for it, and is run on a GPU only."""

    def register(function):
        CASES[function.__name__] = Case(function, shapes, children, in_ci)

    return register


def below(limit, dtype=torch.int64):
    return lambda shape: torch.randint(limit, shape, dtype=dtype)


def right_padding(shape):
    return torch.arange(shape[1]) >= shape[1] - torch.arange(shape[0])[:, None] % 2 * (shape[1] // 2)


def encoder(kind=nn.TransformerEncoder, **settings):
    return kind(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), 1, **settings)


@case(("b", 2, "h", "w"))
def poolings(_, x):
    return (
        F.adaptive_avg_pool2d(x, (3, 6)),
        F.interpolate(x, (4, 4), mode="area"),
        *F.adaptive_max_pool2d(x, (3, 1), return_indices=True),
        F.avg_pool2d(x, x.shape[2:]),
    )


@case(("b", 2, "h", "w"), in_ci=False)
def more_poolings(_, x):
    return (
        F.adaptive_avg_pool2d(x, 1),
        F.adaptive_avg_pool2d(x, (None, 7)),
        F.adaptive_avg_pool1d(x[:, 0], 3),
        F.adaptive_avg_pool3d(x[:, None], 2),
        F.adaptive_max_pool1d(x[:, 0], 1),
        F.adaptive_max_pool2d(x, 1),
        F.interpolate(x, scale_factor=0.5, mode="area"),
        F.max_pool1d(x[:, 0], x.shape[3]),
    )


@case(("b", 2, "h", "w"), in_ci=False)
def poolings_with_places(_, x):
    pooled, places = F.max_pool2d(x, 2, return_indices=True)
    return (
        F.max_unpool2d(pooled, places, 2, output_size=x.shape),
        *F.max_pool1d(x[:, 0], 3, 2, 1, 2, return_indices=True),
        *F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
    )


@case(("b", "t", 4), ("b", "t", below(4)))
def picks_and_shifts(_, x, ids):
    torch._check_tensor_all(ids >= 0)
    return (
        x[:, :, None].squeeze((2, 3)),
        x.squeeze(-1),
        ids.argsort(dim=1, stable=True),
        x.take_along_dim(ids[..., None], 2),
        torch.fft.fftshift(x, 1),
        torch.searchsorted(torch.linspace(-1, 1, 9, device=x.device), x, right=True),
    )


@case(("b", "t", 5), in_ci=False)
def ranks(_, x):
    ties = (2 * x).floor()
    return (
        *x.median(1),
        *x.kthvalue(2),
        x.quantile(0.3, 1),
        ties.argsort(dim=1, stable=True),
        x.logcumsumexp(1),
    )


@case(("b", 6000), ("b", 4000, 2), in_ci=False)
def long_sorts(_, scores, columns):
    return *scores.sort(descending=True), columns.topk(3900, 1, largest=False).values


@case(("b", 3, "h", "w"), ("b", "t", 3), ("t", below(4)), in_ci=False)
def geometry(_, x, points, cells):
    theta = 0.1 * x[:, :2, 0, :3] + torch.eye(2, 3, device=x.device)
    return (
        *(F.affine_grid(theta, x.shape, align_corners=own) for own in (False, True)),
        *(torch.cdist(points, 2 * points.flip(1), power) for power in (1, 2)),
        points.new_zeros(4, 3).index_reduce(0, cells, points[0], "amax", include_self=False),
    )


@case(("b", 2, "h", "w"))
def resampling(_, x):
    lines = [torch.linspace(-1, 1, size, device=x.device) for size in x.shape[2:]]
    grid = torch.stack(torch.meshgrid(*lines, indexing="ij")[::-1], -1) + 0.1 * x.permute(0, 2, 3, 1)
    return F.grid_sample(x, grid, align_corners=True), F.interpolate(
        x, (8, 6), mode="bilinear", antialias=True
    )


@case(("b", 2, "h", "w"), in_ci=False)
def more_resampling(_, x):
    blocks = F.unfold(x, 3, padding=1, stride=2)
    return (
        F.interpolate(x, scale_factor=0.7, mode="bicubic", antialias=True),
        F.interpolate(x, (9, 6), mode="bilinear", antialias=True, align_corners=True),
        F.fold(blocks, x.shape[2:], 3, padding=1, stride=2),
        x * torch.hann_window(x.shape[3], device=x.device)
        + torch.logspace(0, 1, x.shape[3], device=x.device),
    )


@case(("b", "t", 4), ("b", "t", below(10)), children=lambda: {"layer": nn.Linear(4, 4)})
def masks(parts, x, ids):
    first, second, third, fourth = (x * scale for scale in (1, 2, 3, 4))
    first[first < 0.5] = 0
    second[second < 0] = second[second < 0] + 6
    third[ids > 4] += parts.layer(x[ids > 4]).softmax(-1)
    fourth[ids == 1] = parts.layer.bias
    return (
        first,
        second,
        third,
        fourth,
        x.masked_scatter((ids > 6)[..., None].expand_as(x), x.flatten(0, 1) * 5),
    )


@case(("b", "t", 4), ("b", "t", below(10)), children=lambda: {"table": nn.Embedding(5, 4)}, in_ci=False)
def more_masks(parts, x, ids):
    first, second, third, known = x.clone(), x.clone(), ids.clone(), ids < 5
    first[known] = parts.table(ids[known])
    second[:, x[0, :, 0] > 0] = -1
    second[..., 0][~known] *= 2
    third[known] = third[known] // 2 + 1
    return first, second, third, x.clone().masked_scatter_(x > 0, x.flip(1))


@case((6, 4), (14, below(6)), (14, below(6)))
def small_scatters(_, nodes, source, target):
    messages, index = nodes[source], target[:, None].expand(-1, 4)
    return (
        torch.zeros_like(nodes).index_add_(0, target, messages),
        nodes[:, 0].index_put((target,), messages[:, 0], accumulate=True),
        *(nodes.scatter_reduce(0, index, messages, how, include_self=False) for how in ("amax", "mean")),
    )


@case(("h", 4), ("w", below(5)), ("w", below(5)), in_ci=False)
def scatters(parts, nodes, source, target):
    return *CASES["small_scatters"].function(parts, nodes, source, target), target.index_add(
        0, target, source
    )


@case(
    ("t", 8),
    children=lambda: {"router": nn.Linear(8, 3), "experts": nn.ModuleList(nn.Linear(8, 8) for _ in range(3))},
    in_ci=False,
)
def a_loop_over_experts(parts, x):
    weights, chosen = parts.router(x).softmax(-1).topk(2)
    total = torch.zeros_like(x)
    for number, expert in enumerate(parts.experts):
        rows, slots = torch.where(chosen == number)
        total.index_add_(0, rows, expert(x[rows]) * weights[rows, slots, None])
    return total


@case(
    ("t", below(9)),
    ("b", 4, below(9)),
    children=lambda: {
        mode: nn.EmbeddingBag(9, 4, mode=mode, padding_idx=2) for mode in ("sum", "mean", "max")
    },
    in_ci=False,
)
def bags(parts, ids, rows):
    offsets = (torch.arange(4, device=ids.device) * ids.shape[0]) // 6
    return [(bag(ids, offsets), bag(rows)) for bag in parts.values()]


@case(("b", 5, below(1 << 61)), ("b", 5, below(256, torch.uint8)), in_ci=False)
def bits(_, x, small):
    signed = x - (1 << 60)
    return (
        signed & x.flip(1),
        signed | 77,
        signed ^ -signed.flip(1),
        ~x,
        signed >> 3,
        x << 2,
        small >> 4,
        small & 15,
    )


@case(("b", 7, 3), in_ci=False)
def running_extremes(_, x):
    return x.cumprod(1), x.round().cummax(1), x.long().cummin(-1), x.logcumsumexp(1)


@case(("b", 2, "t", 4))
def padded_chunks(_, x):
    chunks = F.pad(x, (0, 0, 0, (64 - x.shape[2] % 64) % 64)).reshape(x.shape[0], 2, -1, 64, 4)
    results = torch.zeros_like(chunks)
    results[:, :, 0] = chunks[:, :, 0] * 2
    kept = results.reshape(x.shape[0], 2, -1, 4)[:, :, : x.shape[2]]
    return kept.transpose(1, 2).to(torch.float32, memory_format=torch.contiguous_format)


@case(("b", 6, 5, 3, below(256, torch.uint8)))
def pictures_of_bytes(_, frame):
    image = frame.permute(0, 3, 1, 2).flip(1)
    return (image.float() / 2).byte().permute(0, 2, 3, 1), 255 - image[:, 0], image > 100


@case(("b", "t", 6), children=lambda: {"layer": nn.RNN(6, 8, batch_first=True)})
def a_plain_rnn(parts, x):
    return parts.layer(x)


@case(
    ("b", "t", 6),
    (2, "b", 4),
    (2, "b", 8),
    children=lambda: {"layer": nn.LSTM(6, 8, batch_first=True, proj_size=4, bidirectional=True)},
)
def a_projected_lstm(parts, x, state, cell):
    return parts.layer(x, (state, cell))


@case(
    ("t", "b", 6),
    children=lambda: {
        "plain": nn.RNN(6, 8, 2, "relu", bias=False, bidirectional=True),
        "projected": nn.LSTM(6, 8, 2, proj_size=4, bias=False),
        "cell": nn.LSTMCell(6, 8),
        "gate": nn.GRUCell(6, 8),
    },
    in_ci=False,
)
def more_recurrent_layers(parts, x):
    return parts.plain(x), parts.projected(x), parts.cell(x[0]), parts.gate(x[0])


@case(
    ("b", "t", 16),
    ("b", "t", right_padding),
    children=lambda: {"encoder": encoder(norm=nn.LayerNorm(16))},
)
def transformer_masks(parts, x, padding):
    causal = nn.Transformer.generate_square_subsequent_mask(x.shape[1], device=x.device)
    return parts.encoder(x, src_key_padding_mask=padding), parts.encoder(x, causal)


@case(
    ("b", "t", 16),
    ("b", "t", right_padding),
    children=lambda: {
        "whole": nn.Transformer(16, 2, 1, 1, 16, batch_first=True),
        "own": encoder(type("Own", (nn.TransformerEncoder,), {})),
    },
    in_ci=False,
)
def more_transformers(parts, x, padding):
    causal = nn.Transformer.generate_square_subsequent_mask(x.shape[1], device=x.device)
    return parts.whole(x, x * 2, tgt_mask=causal, src_key_padding_mask=padding), parts.own(
        x, None, padding.flip(1)
    )


@case(("b", 2, 8, 6), ("b", 8, below(20)), children=lambda: {"table": nn.Embedding(20, 4)})
def spectra(parts, x, places):
    turns = torch.polar(torch.ones_like(parts.table.weight), parts.table.weight)
    bins = torch.fft.rfft2(x, norm="ortho") * turns[places][:, None]
    return torch.fft.irfft2(bins, s=x.shape[-2:], norm="ortho"), bins.abs()


@case(("b", 18, "t"), in_ci=False)
def a_vocoder(_, x):
    size, phase, window = *x.chunk(2, 1), torch.hann_window(16, device=x.device)
    sound = torch.istft(size.exp() * torch.exp(1j * phase), 16, 4, window=window)
    return sound, torch.stft(F.pad(sound, (8, 8)), 16, 4, window=window, return_complex=True).abs()


@case(("b", 3, 8, 10), children=lambda: {"weights": nn.Embedding(3, 48)}, in_ci=False)
def a_neural_operator(parts, x):
    weights, bins = torch.view_as_complex(parts.weights.weight.view(3, 3, 2, 4, 2)), torch.fft.rfft2(x)
    kept = torch.zeros(x.shape[0], 3, 8, 6, dtype=torch.cfloat, device=x.device)
    kept[:, :, :2, :4] = torch.einsum("bixy,ioxy->boxy", bins[:, :, :2, :4], weights)
    whole = torch.fft.fftshift(torch.fft.fft2(x), (-2, -1))
    return torch.fft.irfft2(kept), torch.fft.ifft2(whole / (whole.conj() + 30)).real, (whole**2).imag


@case(("b", "t", 4), in_ci=False)
def a_transform_of_the_tokens(_, x):
    return torch.fft.fftn(x, dim=(1, 2)).real, torch.fft.irfft(
        torch.fft.rfft(x, dim=1) * 2, x.shape[1], dim=1
    )


def _mixtral():
    hf = library("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_local_experts": 4, "num_attention_heads": 2}
    block = hf.models.mixtral.modeling_mixtral.MixtralSparseMoeBlock(
        hf.MixtralConfig(**sizes, experts_implementation="grouped_mm")
    )
    for weight in block.parameters():
        nn.init.normal_(weight, 0, 0.3)
    return {"block": block}


@case(("b", "t", 16), children=_mixtral)
def experts(parts, x):
    # Rows that are alike all go to the same experts.
    return parts.block(torch.cat([x, x[:, :1].expand_as(x)]))


def flat(result):
    return (
        [result] if isinstance(result, torch.Tensor) else [tensor for own in result for tensor in flat(own)]
    )
