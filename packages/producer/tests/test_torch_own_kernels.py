"""The attention and convolution kernels against float64. Run this file under compute-sanitizer too."""

import pytest

torch = pytest.importorskip("torch", reason="torch is not installed")

from own_kernels import HOPPER, Attention, call, error  # noqa: E402

pytestmark = pytest.mark.gpu
LIMITS = {torch.float16: 1.5e-3, torch.bfloat16: 1.2e-2}


@pytest.fixture(params=["hopper", "portable"])
def variant(request):
    if request.param == "hopper" and not HOPPER:
        pytest.skip("needs a GPU of compute capability 9.0")
    torch.manual_seed(0)
    return request.param


def assert_right(problem, variant, rows=128, tile=128):
    assert error(problem.run(rows, tile, variant), problem.expected()) < LIMITS[problem.dtype]


def chance(share, *shape):
    return torch.rand(shape, device="cuda") < share


def random(*shape, dtype=torch.float16):
    return torch.randn(shape, device="cuda").to(dtype)


@pytest.mark.parametrize(("rows", "tile"), [(128, 128), (192, 128), (192, 80), (256, 96), (256, 64)])
def test_any_lengths(variant, rows, tile):
    for queries, keys in [(1, 1), (3, 7), (65, 127), (129, 128), (193, 257), (17, 1031), (777, 95)]:
        assert_right(Attention(2, 3, queries, keys, 64), variant, rows, tile)
    # More jobs than blocks, and each of one tile.
    assert_right(Attention(67, 11, 50, 50, 64), variant, rows, tile)


@pytest.mark.parametrize("width", [8, 24, 40, 72, 96, 104, 128, 160, 256])
def test_each_width(variant, width):
    assert_right(
        Attention(2, 3, 150, 300, width), variant, 128, 128 if width <= 128 else 64 if width < 256 else 32
    )


@pytest.mark.parametrize(
    ("layout", "key_heads"),
    [("joined", 6), ("joined", 2), ("interleaved", 6), ("heads_first", 3), ("separate", 1)],
)
def test_each_layout_and_grouped_queries(variant, layout, key_heads):
    assert_right(Attention(3, 6, 141, 141, 40, key_heads, layout), variant)


def test_no_keys_give_zeros(variant):
    assert not Attention(2, 3, 5, 0, 64).run(variant=variant).any()


def masks_of(queries, keys):
    places = torch.arange(keys, device="cuda")
    distance = torch.arange(queries, device="cuda")[:, None] - places
    lengths = torch.tensor([0, 1, keys // 2, keys], device="cuda").view(4, 1, 1, 1)
    return {
        "right padding": places < lengths,
        "left padding": places >= lengths,
        "holes": chance(0.7, 4, 1, 1, keys) & (places // 128 % 3 != 1),
        "a window": (distance.abs() < 40)[None, None],
        "each head's own": chance(0.01, 4, 2, queries, keys),
        "whole queries": chance(0.5, 4, 1, queries, 1),
    }


@pytest.mark.parametrize("rows", [128, 192])
@pytest.mark.parametrize("hiding", ["minus infinity", "lowest", "causal"])
def test_masks_and_queries_that_see_no_key(variant, hiding, rows):
    for queries, keys in [(5, 9), (301, 555), (200, 4200)]:
        for visible in masks_of(queries, keys).values():
            settings = {"causal": hiding == "causal", "hiding": int(hiding == "lowest")}
            assert_right(Attention(4, 2, queries, keys, 64, visible=visible, **settings), variant, rows)


def test_causal_jobs_of_several_parts_of_the_heads(variant):
    assert_right(Attention(7, 31, 400, 400, 128, 1, causal=True), variant)


def test_a_tile_that_is_wholly_masked_is_not_read(variant):
    problem = Attention(
        2, 2, 300, 512, 64, visible=(torch.arange(512, device="cuda") // 128 != 1).view(1, 1, 1, -1)
    )
    expected = problem.expected()
    problem.v[:, :, 128:256] = torch.nan
    assert error(problem.run(variant=variant), expected) < LIMITS[torch.float16]


@pytest.mark.parametrize("dtype", LIMITS)
def test_biases_of_each_shape(variant, dtype):
    for shape in [(4, 3, 131, 267), (1, 3, 131, 267), (4, 1, 1, 267), (1, 1, 131, 267)]:
        bias = 3 * random(*shape, dtype=dtype)
        bias[0, 0, 0], bias[..., :130:2] = -torch.inf, -torch.inf
        assert_right(Attention(4, 3, 131, 267, 64, bias=bias, dtype=dtype), variant)


@pytest.mark.parametrize("hiding", range(3))
def test_a_bias_beside_a_mask(variant, hiding):
    for visible in masks_of(140, 390).values():
        bias = random(4, 1, 140, 390) - 30000 * ~visible * (hiding == 2)
        assert_right(Attention(4, 2, 140, 390, 64, visible=visible, bias=bias, hiding=hiding), variant)


@pytest.mark.parametrize(("extra", "rows"), [(24, 128), (128, 192)])
def test_extra_columns(variant, extra, rows):
    assert_right(Attention(30, 3, 196, 203, 64, extra=extra), variant, rows)


def test_scores_beyond_the_range_of_float16(variant):
    problem = Attention(1, 2, 70, 300, 64)
    problem.q, problem.k = problem.q.round() * 64, problem.k.round() * 64
    assert error(problem.run(variant=variant), problem.expected()) < LIMITS[torch.float16]


@pytest.mark.parametrize(("blind", "expected"), [(0, [0, 1, 0]), (1, [1, 1, 0]), (2, [0, 0, 0])])
def test_which_rows_give_nan(variant, blind, expected):
    visible = torch.tensor([False, True, True], device="cuda").view(1, 1, 3, 1)
    problem = Attention(1, 1, 3, 200, 64, visible=visible, blind=blind)
    problem.q[0, 0, 1, 0] = torch.nan
    found = problem.run(variant=variant)[0, 0]
    assert found.isnan().all(1).tolist() == expected
    assert not found[:2].nan_to_num().any()


def test_a_nan_stays_in_its_own_head(variant):
    problem = Attention(300, 1, 20, 200, 64)
    problem.v[7, 0, 3], problem.q[9, 0, 2, 5] = torch.nan, torch.nan
    found = problem.run(variant=variant).isnan().any(3)[:, 0]
    assert found[7].all()
    assert found[9, 2]
    assert found.sum() == 21


@pytest.mark.parametrize(("rows", "columns", "width"), [(14, 14, 64), (3, 37, 80), (64, 64, 64)])
def test_the_parts_of_a_grids_bias(rows, columns, width):
    joined = random(2, rows, columns, 4 * width)
    tables = [random(own, own + -own % 8, width) for own in (rows, columns)]
    (found,) = call(
        f"grid_bias_{width + -width % 32}", joined, *tables, heads=3, q_start=width, q_step=width, q_parts=1
    )
    q = joined.double().view(2, rows, columns, 4, width)[:, :, :, 1:]
    parts = [
        torch.einsum(f"bhwnc,{own}kc->bnhwk", q, table.double())
        for own, table in zip("hw", tables, strict=True)
    ]
    assert error(found, torch.cat(parts, 4).flatten(2, 3)) < 1e-3


@pytest.mark.parametrize(
    ("width", "norm", "skipped"), [(8, False, 0), (80, True, 0), (64, False, 3), (256, True, 0)]
)
def test_rotations(width, norm, skipped):
    joined = random(3, 37, 9 * width)
    tables, factors = random(2, 3, 37 - skipped, width).float(), random(2, 2, width).float()
    columns = torch.stack([torch.randperm(width, device="cuda") for _ in range(2)])
    places = {
        "q_start": 0,
        "k_start": 7 * width,
        "q_step": width,
        "k_step": width,
        "q_parts": 1,
        "k_parts": 1,
    }
    name, given = f"rotate_heads_{width}{'_norm' * norm}", [joined, joined, *tables, factors, columns.int()]
    (found,) = call(name, *given, heads=5, key_heads=2, skipped=skipped, epsilon=0.1, **places)
    expected = joined.double().view(3, 37, 9, width)[:, :, [0, 1, 2, 3, 4, 7, 8]]
    x = expected[:, skipped:]
    normal = x * (x.square().mean(3, True) + 0.1).rsqrt() if norm else x
    own = factors[[0] * 5 + [1] * 2]
    x[:] = sum(normal[..., columns[i]] * own[:, i] * tables[i][:, :, None] for i in (0, 1))
    assert error(found.view_as(expected), expected) < 1e-3


@pytest.mark.parametrize("width", [40, 64])
def test_a_relative_bias_with_any_places(width):
    for queries, keys, scattered in [(1, 1, False), (130, 77, False), (256, 256, False), (70, 131, True)]:
        q, k, tables = random(5, 3, queries, width), random(5, 3, keys, width), random(2, 3, 300, width)
        distance = torch.arange(queries, device="cuda")[:, None] - torch.arange(keys, device="cuda")
        places = [(150 + distance).clamp(0, 299), (140 - distance.T).clamp(0, 299)]
        if scattered:
            places = [torch.randint_like(own, -300, 300) for own in places]
        layout = {
            f"{x}_{own}": 3 if own == "parts" else 0 for x in "qk" for own in ("start", "step", "parts")
        }
        given = [q, k, *tables, places[0].int(), places[1].T.int().contiguous()]
        (found,) = call(f"relative_bias_{width + -width % 32}", *given, q_factor=0.5, k_factor=0.25, **layout)
        by_query, by_key = (
            (x.double() @ table.double().mT).gather(3, (own % 300).expand(5, 3, -1, -1))
            for x, table, own in zip((q, k), tables, places, strict=True)
        )
        assert error(found[..., :keys].flatten(1), (by_query / 2 + by_key.mT / 4).flatten(1)) < 2e-3


@pytest.mark.parametrize(
    ("size", "channels", "rows", "norm", "dtype"),
    [
        (7, 96, 7, True, torch.float16),
        (7, 776, 2, True, torch.float16),
        (7, 200, 4, False, torch.float16),
        (5, 8, 1, True, torch.bfloat16),
        (9, 40, 4, False, torch.float16),
    ],
)
def test_depthwise_convolutions(variant, size, channels, rows, norm, dtype):
    functional = torch.nn.functional
    weights, vectors = random(size, size, channels, dtype=dtype), random(3, channels, dtype=dtype)
    for height, width in [(1, 1), (2, 15), (7, 7), (23, 13)]:
        x = random(3, height, width, channels, dtype=dtype)
        expected = functional.conv2d(
            x.double().permute(0, 3, 1, 2),
            weights.double().permute(2, 0, 1)[:, None],
            vectors[0].double(),
            padding="same",
            groups=channels,
        ).permute(0, 2, 3, 1)
        name = f"depthwise_{size}x{channels}_rows{rows}"
        if norm:
            (found,) = call(f"{name}_norm", x, weights, *vectors, epsilon=0.01, variant=variant)
            expected = functional.layer_norm(expected, [channels], *vectors[1:].double(), eps=0.01)
        else:
            (found,) = call(name, x, weights, vectors[0], variant=variant)
        assert error(found, expected) < LIMITS[dtype]
