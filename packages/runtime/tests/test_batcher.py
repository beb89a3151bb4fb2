"""The Batcher's policy, over a stand-in execution."""

import asyncio
import concurrent.futures
import gc
import os
import textwrap
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
from small_graphs import affine
from stand_in_engine import POISON, Engine, is_right, tokens

from tensoracle.core import ArgumentError, ExecutionError, SignatureError, StateError
from tensoracle.runtime import Batcher, QueueFullError, Range, RequestTimeoutError, TensorSpec, build_engine
from tensoracle.runtime.serving import scheduler

PAD = {"ids": 0, "mask": 0}
pytestmark = pytest.mark.timeout(60)


@pytest.fixture
def engine():
    made = Engine((1, 4, 8), (16, 64))
    yield made
    made.gate.set()


def occupy(batcher, engine):
    """Holds both executions in a full batch each, until the engine's gate opens."""
    engine.gate.clear()
    futures = []
    for _ in range(2):
        futures.append(batcher.submit(tokens(8, 16)))
        assert engine.entered.acquire(timeout=10)
    engine.batches.clear()
    return futures


def queued(engine, requests, **options):
    """The futures of requests that all waited together."""
    with Batcher(engine, **{"pad": PAD} | options) as batcher:
        occupy(batcher, engine)
        futures = [batcher.submit(request) for request in requests]
        engine.gate.set()
    return futures


def all_right(futures, requests, factor=2):
    return all(
        is_right(future.result(10), request, factor)
        for future, request in zip(futures, requests, strict=True)
    )


@pytest.mark.parametrize(
    ("buckets", "options", "asked", "run"),
    [
        (((1, 4, 8), (16, 64)), {"pad": PAD}, (2, 17), (4, 64)),
        (((1, 4, 8), (16, 64)), {"pad": 0}, (1, 16), (1, 16)),
        (((1, 4, 8), (16, 64)), {}, (3, 16), (4, 16)),
        (((1, 4, 8), (16, 64)), {}, (2, 17), (2, 17)),
        (((1, 6), ()), {"pad": PAD}, (2, 17), (6, 32)),
        (((1, 6), ()), {"pad": PAD}, (7, 3), (8, 16)),
        (((), (10, 40)), {"pad": PAD}, (3, 3), (4, 10)),
        (((), (10, 40)), {"pad": PAD}, (3, 41), (4, 64)),
        (((), ()), {"pad": PAD}, (5, 33), (8, 64)),
        (((), ()), {"pad": PAD, "max_batch": 6}, (5, 1), (6, 16)),
    ],
)
def test_a_lone_request_runs_at_once_in_the_smallest_bucket(buckets, options, asked, run):
    engine = Engine(*buckets)
    with Batcher(engine, **options) as batcher:
        assert is_right(batcher.submit(tokens(*asked)).result(), tokens(*asked))
        assert is_right(batcher.submit(tokens(*asked)).result(10), tokens(*asked))
    assert engine.shapes == [run, run]
    assert batcher.statistics.padding == pytest.approx(1 - np.prod(asked) / np.prod(run))


def test_waiting_requests_fill_batches_by_bucket(engine):
    requests = [tokens(1, length, seed) for seed, length in enumerate([5, 40, 16, 64] * 4 + [9])]
    assert all_right(queued(engine, requests), requests)
    assert sorted(engine.shapes) == [(1, 16), (8, 16), (8, 64)]


def test_a_later_request_fills_the_room_that_a_larger_cannot(engine):
    requests = [tokens(rows, 16, rows) for rows in (5, 4, 3)]
    assert all_right(queued(engine, requests), requests)
    assert sorted(engine.shapes) == [(4, 16), (8, 16)]


def test_a_rare_length_is_not_overtaken_by_a_busy_one(engine):
    queued(engine, [tokens(1, 16)] * 8 + [tokens(1, 64)] + [tokens(1, 16)] * 80)
    # Two executions may note their batches in either order.
    assert (1, 64) in engine.shapes[:3]


def test_a_second_batch_starts_beside_the_first_only_when_it_is_full(engine):
    with Batcher(engine, pad=PAD) as batcher:
        engine.gate.clear()
        batcher.submit(tokens(1, 16))
        assert engine.entered.acquire(timeout=10)
        batcher.submit(tokens(7, 16))
        assert not engine.entered.acquire(timeout=0.05)
        batcher.submit(tokens(1, 16))
        assert engine.entered.acquire(timeout=10)
        engine.gate.set()
    assert batcher.statistics.batch_sizes == {1: 1, 8: 1}


def test_a_request_and_its_results_are_its_own(engine):
    request = tokens(2, 16)
    with Batcher(engine, pad=PAD) as batcher:
        occupy(batcher, engine)
        future = batcher.submit(request)
        request["ids"][:] = 0
        engine.gate.set()
    assert is_right(future.result(), tokens(2, 16))
    assert all(array.base is None for array in future.result().values())


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ([1], "maps input names"),
        ({"ids": tokens(1, 4)["ids"]}, "'mask' is missing"),
        (tokens(1, 4) | {"extra": 1}, "'extra' is not an input"),
        (tokens(1, 4) | {"ids": np.ones((1, 4))}, "float64; this engine has int32"),
        (tokens(1, 4) | {"ids": np.ones((1, 4), ">i4")}, ">i4"),
        (tokens(1, 4) | {"ids": "text"}, "is a str"),
        (tokens(1, 4) | {"ids": np.ones(4, np.int32)}, r"shape \(4,\)"),
        (tokens(1, 4) | {"mask": tokens(2, 4)["mask"]}, "same number of rows"),
        (tokens(0, 4), "1 or more"),
        (tokens(1, 0), r"accepts \(1, 1\) to \(8, 64\)"),
        (tokens(1, 65), r"accepts \(1, 1\) to \(8, 64\)"),
        (tokens(9, 4), r"accepts \(1, 1\) to \(8, 64\)"),
    ],
)
def test_a_malformed_request_is_refused_at_once(engine, bad, words):
    with Batcher(engine, pad=PAD) as batcher, pytest.raises(ArgumentError, match=words):
        batcher.submit(bad)


def test_a_request_that_fails_in_the_engine_fails_alone(engine):
    good, poisoned = tokens(1, 9), tokens(1, 9)
    poisoned["ids"][0, 0] = POISON
    # Padding would hide that these two lengths differ.
    uneven = tokens(1, 9) | {"mask": tokens(1, 10)["mask"]}
    futures = queued(engine, [good, poisoned, uneven, good])
    assert all_right(futures[::3], [good, good])
    assert [type(future.exception()) for future in futures[1:3]] == [ExecutionError, ArgumentError]


def test_only_requests_that_agree_in_an_input_with_no_rows_are_joined(engine):
    engine.inputs = engine.inputs | {"gain": TensorSpec(np.dtype("int32"), ())}
    requests = [tokens(2, 16, seed) | {"gain": gain} for seed, gain in enumerate([2, 3, 2, 3])]
    with Batcher(engine) as batcher:
        engine.gate.clear()
        batcher.submit(tokens(1, 64) | {"gain": 1})
        assert engine.entered.acquire(timeout=10)
        futures = [batcher.submit(request) for request in requests]
        engine.gate.set()
    assert all_right(futures, requests)
    assert engine.shapes[1:] == [(4, 16), (4, 16)]


def test_an_engine_of_one_batch_size_is_filled_up(engine):
    fixed = TensorSpec(np.dtype("int32"), (8, 16))
    engine.inputs = dict.fromkeys(engine.inputs, fixed)
    engine.outputs = {"each": fixed, "total": TensorSpec(fixed.dtype, (8,))}
    engine.profiles = [dict.fromkeys(engine.inputs, Range((8, 16), (8, 16), (8, 16)))]
    with Batcher(engine, cast=True) as batcher:
        wide = {name: array.astype(np.int64) for name, array in tokens(3, 16).items()}
        assert is_right(batcher.submit(wide).result(), tokens(3, 16))


def test_what_cannot_be_served_is_refused_when_the_batcher_is_made(engine):
    for options, words in [
        ({"pad": {"idz": 0}}, "pad names 'idz'"),
        ({"pad": {"ids": 0}}, "no value for 'mask'"),
        ({"pad": {"*": 0.5}}, "cannot represent"),
        ({"pad": {0: 0}}, "maps input names"),
        ({"pad": [0, 1]}, "give one number"),
        ({"max_queue": 0}, "max_queue is 0"),
        ({"max_batch": 1.5}, "max_batch is 1.5"),
    ]:
        with pytest.raises(ArgumentError, match=words):
            Batcher(engine, **options)
    engine.outputs = {"loss": TensorSpec(np.dtype("float32"), (1,))}
    with pytest.raises(SignatureError, match="'loss'"):
        Batcher(engine)
    assert not engine.executions


def test_a_full_queue_refuses_until_a_request_is_cancelled_or_out_of_time(engine):
    with Batcher(engine, pad=PAD, max_queue=2) as batcher:
        running = occupy(batcher, engine)
        cancelled, kept = batcher.submit(tokens(1, 4)), batcher.submit(tokens(1, 5), timeout=float("inf"))
        with pytest.raises(QueueFullError):
            batcher.submit(tokens(1, 4))
        assert (batcher.statistics.queue_depth, cancelled.cancel(), running[0].cancel()) == (2, True, False)
        assert concurrent.futures.wait([cancelled], timeout=0).done
        assert isinstance(batcher.submit(tokens(1, 4), timeout=0.01).exception(10), RequestTimeoutError)
        last = batcher.submit(tokens(1, 6))
        engine.gate.set()
    assert all_right([kept, last], [tokens(1, 5), tokens(1, 6)])
    counts = batcher.statistics
    assert (counts.completed, counts.refused, counts.cancelled, counts.timed_out) == (4, 1, 1, 1)
    assert (counts.queue_depth, counts.batch_sizes) == (0, {2: 1, 8: 2})


def test_a_large_result_is_a_writable_copy_too():
    engine, request = Engine(most=(8, 1000)), tokens(3, 700)
    with Batcher(engine, pad=PAD) as batcher:
        results = batcher.submit(request).result()
    assert is_right(results, request)
    assert (results["each"].flags.writeable, len(results["each"].base)) == (True, request["ids"].nbytes)


def test_tasks_are_answered_and_their_cancellation_frees_a_place(engine):
    async def main(batcher):
        requests = [tokens(1 + seed % 3, 1 + seed % 64, seed) for seed in range(40)]
        assert all(map(is_right, await asyncio.gather(*map(batcher.run, requests)), requests))
        while engine.entered.acquire(blocking=False):
            pass
        occupy(batcher, engine)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(batcher.run(tokens(1, 4)), 0.01)
        assert batcher.statistics.queue_depth == 0
        with pytest.raises(RequestTimeoutError):
            await batcher.run(tokens(1, 4), timeout=0.01)
        engine.gate.set()

    with Batcher(engine, pad=PAD) as batcher:
        asyncio.run(main(batcher))


@pytest.mark.parametrize("starts", [True, False])
def test_a_lone_caller_launches_its_own_request_unless_that_would_wait(engine, starts, monkeypatch):
    monkeypatch.setattr(scheduler, "_WATCH_SECONDS", 30)
    engine.starts, request, this = starts, tokens(3, 9), threading.current_thread()
    with Batcher(engine, pad=PAD) as batcher:
        # A thread of the batcher's may be the quicker now and then.
        for _ in range(20):
            assert is_right(asyncio.run(batcher.run(request)), request)
            assert is_right(batcher.submit(request).result(10), request)
    assert (set(engine.starters), len(engine.starters) > 20) == ({this}, True)
    assert engine.collectors == (engine.starters if starts else [])


def test_a_slow_lone_request_holds_up_neither_its_loop_nor_its_timeout(engine):
    async def main():
        task = asyncio.create_task(batcher.run(tokens(1, 4)))
        while not engine.entered.acquire(blocking=False):
            await asyncio.sleep(0.001)
        assert not task.done()
        engine.gate.set()
        assert is_right(await task, tokens(1, 4))

    with Batcher(engine, pad=PAD) as batcher:
        engine.gate.clear()
        asyncio.run(main())
        engine.gate.clear()
        future = batcher.submit(tokens(1, 4))
        with pytest.raises(TimeoutError):
            future.result(0.001)
        engine.gate.set()
        assert is_right(future.result(10), tokens(1, 4))
    assert threading.current_thread() not in engine.collectors


@pytest.mark.parametrize("end", ["close", "swap", "cancel"])
def test_a_started_request_is_finished_while_its_loop_is_kept_from_it(engine, end):
    async def main():
        task = asyncio.create_task(batcher.run(tokens(1, 4)))
        await asyncio.sleep(0)
        {"close": batcher.close, "swap": lambda: batcher.swap(Engine()), "cancel": task.cancel}[end]()
        (outcome,) = await asyncio.gather(task, return_exceptions=True)
        assert task.cancelled() if end == "cancel" else is_right(outcome, tokens(1, 4))

    with Batcher(engine, pad=PAD) as batcher:
        asyncio.run(main())
    assert (batcher.statistics.completed, all(one.closed for one in engine.executions)) == (1, True)


def test_tasks_that_call_a_quick_engine_take_turns_and_are_batched(engine):
    async def main():
        await asyncio.gather(*[batcher.run(tokens(1, 4)) for _ in range(64)])

    with Batcher(engine, pad=PAD) as batcher:
        asyncio.run(main())
    assert len(engine.batches) < 32


def test_close_finishes_what_was_accepted_and_refuses_more(engine):
    batcher = Batcher(engine, pad=PAD)
    occupy(batcher, engine)
    futures = [batcher.submit(tokens(1, 7)) for _ in range(20)]
    threading.Timer(0.02, engine.gate.set).start()
    batcher.close()
    assert all(future.done() and is_right(future.result(), tokens(1, 7)) for future in futures)
    assert [execution.warm and execution.closed for execution in engine.executions] == [True, True]
    with pytest.raises(StateError, match="closed"):
        batcher.submit(tokens(1, 7))
    batcher.close()


def test_a_dropped_batcher_ends_its_threads_and_an_answer_keeps_no_request(engine):
    before = set(threading.enumerate())
    batcher = Batcher(engine, pad=PAD)
    threads, gone = set(threading.enumerate()) - before, weakref.ref(batcher)
    future = batcher.submit(tokens(1, 7))
    del batcher
    gc.collect()
    assert is_right(future.result(10), tokens(1, 7))
    for thread in threads:
        thread.join(10)
    assert (gone(), future.request(), any(thread.is_alive() for thread in threads)) == (None, None, False)


def test_memory_does_not_grow_with_requests_whose_deadlines_are_far_off(engine):
    with Batcher(engine, pad=PAD) as batcher:
        occupy(batcher, engine)
        batcher.submit(tokens(1, 64), timeout=500)
        request = tokens(1, 64)
        tracemalloc.start()
        for _ in range(3000):
            batcher.submit(request, timeout=1000).cancel()
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        engine.gate.set()
    assert held < 100_000


def test_a_swap_leaves_the_accepted_to_the_earlier_engine(engine):
    smaller, unfit = Engine(factor=3, most=(2, 16)), Engine()
    unfit.shape_inputs = ["ids"]
    with Batcher(engine, pad=PAD) as batcher:
        with pytest.raises(SignatureError, match="shape tensor"):
            batcher.swap(unfit)
        occupy(batcher, engine)
        early = batcher.submit(tokens(4, 60))
        threading.Timer(0.02, engine.gate.set).start()
        batcher.swap(smaller)
        assert [execution.closed for execution in engine.executions] == [True, True]
        assert is_right(early.result(10), tokens(4, 60))
        assert is_right(batcher.submit(tokens(1, 9)).result(), tokens(1, 9), factor=3)


def test_threads_that_submit_and_cancel_through_swaps_lose_nothing(engine):
    def call(seed):
        request = tokens(1 + seed % 3, 1 + seed * 7 % 64, seed)
        future = batcher.submit(request, timeout=[None, 30][seed % 2])
        if seed % 5 == 0 and future.cancel():
            return None
        return is_right(future.result(), request, 2) or is_right(future.result(), request, 3)

    with Batcher(engine, pad=PAD) as batcher, concurrent.futures.ThreadPoolExecutor(32) as pool:
        outcomes = pool.map(call, range(2000))
        for factor in (3, 2) * 5:
            batcher.swap(Engine(factor=factor))
        outcomes = list(outcomes)
    counts = batcher.statistics
    assert (counts.completed, counts.cancelled) == (outcomes.count(True), outcomes.count(None))
    assert counts.completed + counts.cancelled == 2000


def test_lone_callers_that_give_up_at_any_moment_spoil_no_other_answer(stand_in, options, run_python):
    build_engine(affine, **options)
    code = """
        import asyncio, concurrent.futures, contextlib, random
        engine = open_engine(affine, **options)
        batcher = Batcher(engine, max_batch=4)

        async def call(x):
            task = asyncio.create_task(batcher.run({"x": x}))
            for _ in range(random.randrange(8)):
                await asyncio.sleep(0)
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                return await task

        def one(seed):
            x = random_rows(1 + seed % 2, seed)
            if seed % 97 == 0:
                batcher.swap(engine)
            if seed % 3:
                found = asyncio.run(call(x))
            else:
                future = batcher.submit({"x": x})
                with contextlib.suppress(TimeoutError):
                    future.result(1e-6)
                found = None if seed % 5 == 0 and future.cancel() else future.result(20)
            assert found is None or np.allclose(found["y"], 2 * x + 1, atol=1e-6)
            return found is not None

        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            answered = sum(map(one, range(600))) + sum(pool.map(one, range(600)))
        batcher.close()
        print(answered > 300, batcher.statistics.failed, batcher.statistics.queue_depth)
    """
    assert run_python(stand_in + textwrap.dedent(code), options=options)[0] == "True 0 0"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_instead_of_waiting(engine):
    with Batcher(engine) as batcher:
        if not (child := os.fork()):
            try:
                batcher.submit(tokens(1, 4))
            except StateError:
                batcher.close()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0


def test_it_drives_real_executions(run_affine):
    run_affine(
        """
        with open_engine(affine, **options) as engine:
            batcher = Batcher(engine, max_batch=8)
        requests = [random_rows(1 + seed % 3, seed) for seed in range(200)]
        futures = [batcher.submit({"x": x}) for x in requests]
        assert all(np.allclose(future.result()["y"], 2 * x + 1, atol=1e-6) for future, x in zip(futures, requests))
        import asyncio
        for x in requests[:40]:
            assert np.allclose(asyncio.run(batcher.run({"x": x}))["y"], 2 * x + 1, atol=1e-6)
            assert np.allclose(batcher.submit({"x": x}).result(20)["y"], 2 * x + 1, atol=1e-6)
        # The process ends with it open, and at work.
        batcher.submit({"x": requests[0]})
        """
    )


def test_requests_run_alone_and_with_no_added_row_if_the_engine_mixes_rows(engine, caplog):
    engine.mixing = "output 'total' differs"
    requests = [tokens(rows, 16, seed) for seed, rows in enumerate((3, 3, 1, 2))]
    assert all_right(queued(engine, requests), requests)
    assert sorted(engine.shapes) == [(1, 16), (2, 16), (3, 16), (3, 16)]
    assert "output 'total' differs" in caplog.text
