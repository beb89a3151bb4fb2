"""What a process may do to its engines at the worst moment. Each function is a whole process's life.

`options` declares small_graphs.affine. To soak a GPU for five minutes: python lifetime_scenarios.py 300
"""

import atexit
import collections
import contextlib
import faulthandler
import gc
import os
import random
import signal
import sys
import tempfile
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from small_graphs import affine, affine_options, random_rows

from tensoracle.core import StateError
from tensoracle.runtime import ActivationMemory, open_engine

INPUTS = [random_rows(rows, seed) for seed, rows in enumerate((4, 4, 4, 1, 9, 32))]
X = INPUTS[0]


def check(run, x=X):
    assert np.array_equal(np.asarray(run({"x": x})["y"]), 2 * x + 1), "a wrong result"


def interrupt(*_):
    raise KeyboardInterrupt


def collected_while_threads_capture(options, seconds):
    engine = open_engine(affine, **options)
    gc.set_threshold(20, 2, 2)
    end = time.monotonic() + seconds

    def work(_):
        while time.monotonic() < end:
            execution = engine.create_execution()
            for _ in range(6):
                check(execution.run)
            assert execution.statistics.replays == 3
            cycle = [execution]
            cycle.append(cycle)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def exit_with_daemon_threads(options, seconds):
    engine = open_engine(affine, **options)
    started = threading.Barrier(5)

    def run(**keywords):
        execution = engine.create_execution(**keywords)
        started.wait()
        while True:
            check(execution.run)

    def reopen():
        started.wait()
        while True:
            check(open_engine(affine, **options))

    for work in (run, lambda: run(cuda_graphs=False), reopen, reopen):
        threading.Thread(target=work, daemon=True).start()
    started.wait()
    time.sleep(0.2)


def an_earlier_exit_handler_still_gets_a_workers_result(options, seconds):
    # The process registered `finish` before it imported tensoracle, so that handler runs after any of tensoracle's.
    engine, asked = open_engine(affine, **options), threading.Event()
    worker = threading.Thread(target=lambda: asked.wait() and print(engine(x=X)["y"].shape), daemon=True)
    worker.start()
    sys.modules["__main__"].at_exit.extend([asked.set, worker.join])


def close_in_a_signal_handler(options, seconds):
    engine, end = open_engine(affine, **options), time.monotonic() + seconds
    while time.monotonic() < end:
        execution = engine.create_execution(cuda_graphs=False)
        signal.signal(signal.SIGALRM, lambda *_, closing=execution: closing.close())
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-3))
        with contextlib.suppress(StateError):
            while True:
                check(execution.run)


def interrupt_anywhere(options, seconds):
    engine, end = open_engine(affine, **options), time.monotonic() + seconds
    signal.signal(signal.SIGALRM, interrupt)
    while time.monotonic() < end:
        with engine.create_execution() as execution:
            for _ in range(6):
                with contextlib.suppress(KeyboardInterrupt):
                    limit = time.monotonic() + 10
                    signal.setitimer(signal.ITIMER_REAL, random.uniform(2e-5, 6e-4))
                    while time.monotonic() < limit:
                        execution.run({"x": X})
                    raise AssertionError("the interrupt was swallowed")
            for _ in range(6):
                check(execution.run)
            assert execution.statistics.replays, "the execution no longer replays"


def fork_while_threads_work(options, seconds):
    engine, end = open_engine(affine, **options), time.monotonic() + seconds
    execution = engine.create_execution()
    warnings.simplefilter("ignore", DeprecationWarning)

    def work():
        while time.monotonic() < end:
            with engine.create_execution() as own:
                for x in INPUTS * 3:
                    check(own.run, x)
                    check(execution.run, x)

    worker = threading.Thread(target=work)
    worker.start()
    while worker.is_alive():
        time.sleep(random.uniform(0, 0.05))
        if (child := os.fork()) == 0:
            signal.alarm(20)
            try:
                execution.run({"x": X})
            except StateError:
                sys.exit(0)  # an ordinary exit, with its finalisers
            os._exit(1)
        assert (status := os.waitpid(child, 0)[1]) == 0, f"the child's status is {status}"
    check(execution.run)


def _act_at_random(options, shared, counts, arrays, choose):
    """One step of the soak, on engines and executions that all threads share."""
    engines, executions = shared
    action = choose.choices(
        ["open", "create", "run", "call", "close", "drop", "close engine"], [1, 6, 40, 4, 2, 3, 0.5]
    )[0]
    engine, place = choose.choice(engines), choose.randrange(len(executions))
    execution, x = executions[place], choose.choice(INPUTS)
    if action == "open":
        engines[choose.randrange(len(engines))] = open_engine(affine, **options)
    elif action == "create":
        memory = ActivationMemory(engine) if choose.random() < 0.3 else None
        for spot in (place, place - 1) if memory else (place,):
            executions[spot] = engine.create_execution(cuda_graphs=choose.random() < 0.8, activations=memory)
    elif action == "call":
        check(engine, x)
    elif action == "close engine":
        engine.close()
    elif execution is None:
        return
    elif action == "run":
        to_array, to_host = choose.choice(arrays)
        for _ in range(choose.randint(1, 6)):
            check(lambda inputs: {"y": to_host(execution.run({"x": to_array(inputs["x"])})["y"])}, x)
            counts["right results"] += 1
    elif action == "close":
        execution.close()
    else:
        executions[place] = None
        cycle = [execution]
        cycle.append(cycle)
    counts[action] += 1


def soak(options, seconds, arrays=((np.asarray, np.asarray),)):
    """Threads open, run, close and drop at random, and the main one is interrupted at random as it does so too."""
    shared = [open_engine(affine, **options) for _ in range(2)], [None] * 6
    end = time.monotonic() + seconds
    gc.set_threshold(50, 3, 3)
    signal.signal(signal.SIGALRM, interrupt)
    # Python itself drops an interrupt that lands in a weak reference's callback.
    sys.unraisablehook = lambda raised: raised.exc_type is KeyboardInterrupt or sys.__unraisablehook__(raised)

    def work(seed, interrupted=False):
        choose, counts = random.Random(seed), collections.Counter()
        while time.monotonic() < end:
            try:
                try:
                    if interrupted:
                        signal.setitimer(signal.ITIMER_REAL, choose.expovariate(300) + 1e-6)
                    _act_at_random(options, shared, counts, arrays, choose)
                finally:
                    if interrupted:
                        signal.setitimer(signal.ITIMER_REAL, 0)
                        time.sleep(0)  # a signal that has just come is handled here
            except KeyboardInterrupt:
                counts["interrupted"] += 1
            except StateError as error:
                if error.kind != "closed":
                    raise
                counts["found closed"] += 1
        return counts

    with ThreadPoolExecutor(4) as pool:
        others = [pool.submit(work, seed) for seed in range(4)]
        own = work(4, interrupted=True)
        counts = sum((other.result() for other in others), own)
    print(dict(counts))
    assert all(counts[what] for what in ("right results", "interrupted", "close", "drop"))


if __name__ == "__main__":
    import torch

    duration = float(sys.argv[1])
    faulthandler.enable()
    faulthandler.dump_traceback_later(duration + 45, exit=True)
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    kinds = [(np.asarray, np.asarray), (lambda x: torch.from_numpy(x).cuda(), torch.Tensor.cpu)]
    soak(affine_options(folder.name) | {"cache_dir": folder.name}, duration, kinds)
