"""The Batcher on real engines."""

import asyncio
import concurrent.futures
import functools

import numpy as np
import pytest
from small_graphs import affine, affine_options, close_to_mlp, finish, random_rows

from tensoracle.runtime import Batcher, Range, constant, open_engine, trt

pytestmark = pytest.mark.gpu
WHOLE = Range((1, 1), (4, 16), (4, 32))
BUCKETS = [WHOLE, *(Range(*[(rows, length)] * 3) for rows in (1, 4) for length in (8, 32))]


def masked(network, weights, factor=2):
    """each = x * factor, and total = the sum over each row of (x + 1) * mask."""

    def apply(operation, left, right):
        return network.add_elementwise(left, right, getattr(trt.ElementWiseOperation, operation)).get_output(
            0
        )

    x, mask = (network.add_input(name, trt.float32, (-1, -1)) for name in ("x", "mask"))
    finish(network, apply("PROD", x, constant(network, [[factor]], "float32")), "each")
    kept = apply("PROD", apply("SUM", x, constant(network, [[1]], "float32")), mask)
    finish(network, network.add_reduce(kept, trt.ReduceOperation.SUM, 1 << 1, False).get_output(0), "total")


def open_masked(ranges, factor=2):
    inputs = [dict.fromkeys(("x", "mask"), bounds) for bounds in ranges]
    return open_engine(functools.partial(masked, factor=factor), name="masked", inputs=inputs)


def request_for(seed):
    x = np.random.default_rng(seed).integers(0, 99, (1 + seed % 3, 1 + seed * 5 % 32)).astype(np.float32)
    return {"x": x, "mask": np.ones_like(x)}


def is_right(results, request, factor=2):
    x = request["x"]
    return np.array_equal(results["each"], x * factor) and np.array_equal(
        results["total"], (x + 1).sum(axis=1)
    )


@pytest.mark.parametrize("ranges", [[WHOLE], BUCKETS], ids=["range", "buckets"])
def test_threads_and_tasks_get_their_own_rows_at_their_own_lengths(ranges):
    requests = list(map(request_for, range(600)))

    async def gather():
        return await asyncio.gather(*map(batcher.run, requests))

    with (
        Batcher(open_masked(ranges), pad={"*": 0}) as batcher,
        concurrent.futures.ThreadPoolExecutor(32) as pool,
    ):
        assert all(
            map(is_right, pool.map(lambda request: batcher.submit(request).result(), requests), requests)
        )
        assert all(map(is_right, asyncio.run(gather()), requests))
        assert all(is_right(asyncio.run(batcher.run(request)), request) for request in requests[:100])
    assert sum(batcher.statistics.batch_sizes.values()) < 1100


@pytest.mark.parametrize("library", ["torch", "cupy", "jax.numpy"])
def test_results_are_of_the_requests_kind(mlp_engine, library, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    module = pytest.importorskip(library, reason=f"{library} is not installed")
    rows = [random_rows(1 + seed % 2, seed) for seed in range(40)]
    arrays = [module.tensor(x, device="cuda") if library == "torch" else module.asarray(x) for x in rows]
    with Batcher(mlp_engine, max_batch=4) as batcher:
        results = [future.result()["y"] for future in [batcher.submit({"x": x}) for x in arrays]]
    for x, array, y in zip(rows, arrays, results, strict=True):
        assert (type(y), y.device) == (type(array), array.device)
        assert close_to_mlp(y.tolist(), x)


def test_a_swap_under_load_drops_nothing(tmp_path):
    engines = {scale: open_engine(affine, **affine_options(tmp_path, scale)) for scale in (2.0, 3.0)}

    def scale_seen(seed):
        x = random_rows(1, seed)
        y = batcher.submit({"x": x}).result()["y"]
        return next(scale for scale in engines if np.allclose(y, scale * x + 1, atol=1e-6))

    with Batcher(engines[2.0], max_batch=4) as batcher, concurrent.futures.ThreadPoolExecutor(16) as pool:
        assert scale_seen(0) == 2
        seen = pool.map(scale_seen, range(3000))
        for scale in (3.0, 2.0, 3.0):
            batcher.swap(engines[scale])
        assert (len(list(seen)), scale_seen(0)) == (3000, 3)
