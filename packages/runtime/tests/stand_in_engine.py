"""A stand-in for an Engine and its executions, in NumPy, for testing the Batcher's policy."""

import itertools
import threading

import numpy as np

from tensoracle.core import ArgumentError, ExecutionError
from tensoracle.runtime import Range, TensorSpec

POISON = 666


def tokens(rows, length, seed=0):
    ids = np.random.default_rng(seed).integers(1, 500, (rows, length), np.int32)
    return {"ids": ids, "mask": np.ones_like(ids)}


def answer(inputs, factor=2):
    """`total` is wrong unless the mask's padding is 0."""
    ids, mask = inputs["ids"], inputs["mask"]
    return {
        "each": ids * factor,
        "total": ((ids + 1) * mask).sum(axis=1, dtype=np.int32) * inputs.get("gain", 1),
    }


def is_right(results, inputs, factor=2):
    wanted = answer(inputs, factor)
    return results.keys() == wanted.keys() and all(
        np.array_equal(results[name], wanted[name]) for name in wanted
    )


def profiles(batches=(), lengths=(), most=(8, 64)):
    """A range, and a profile for each combination of buckets. An axis with no buckets keeps its range."""
    spans = [
        [(size, size) for size in sizes] or [(1, top)]
        for sizes, top in zip((batches, lengths), most, strict=True)
    ]
    bounds = [((1, 1), most)]
    bounds += [tuple(zip(*pair, strict=True)) for pair in itertools.product(*spans) if batches or lengths]
    return [dict.fromkeys(("ids", "mask"), Range(low, high, high)) for low, high in bounds]


class Execution:
    def __init__(self, engine):
        self.engine, self.closed, self.busy = engine, False, threading.Lock()
        self._native = self

    def start(self, inputs):
        self.engine.starters.append(threading.current_thread())
        return inputs if self.engine.starts else None

    def wait(self, seconds):
        return self.engine.gate.wait(seconds)

    def collect(self, started):
        self.engine.collectors.append(threading.current_thread())
        return self.run(started)

    def _check(self, shapes):
        def holds(bounds):
            return all(np.less_equal(bounds.min, shapes["ids"]) & np.less_equal(shapes["ids"], bounds.max))

        if shapes["ids"] != shapes["mask"] or not any(
            holds(profile["ids"]) for profile in self.engine.profiles
        ):
            raise ArgumentError(f"the network does not accept {shapes}")

    def run(self, inputs):
        assert not self.closed
        assert self.busy.acquire(blocking=False), "two batches share an execution"
        try:
            self._check({name: array.shape for name, array in inputs.items()})
            self.engine.batches.append(inputs["ids"].copy())
            self.engine.entered.release()
            assert self.engine.gate.wait(20)
            if (inputs["ids"] == POISON).any():
                raise ExecutionError("poisoned")
            return answer(inputs, self.engine.factor)
        finally:
            self.busy.release()

    def warm_up(self):
        self.warm = True

    def set_input_shapes(self, shapes):
        self._check(shapes)
        self.shapes = {"each": shapes["ids"], "total": shapes["ids"][:1]}

    def get_tensor_shape(self, name):
        return self.shapes[name]

    def __enter__(self):
        return self

    def close(self, *exception):
        self.closed = True

    __exit__ = close


class Engine:
    """Its runs wait for `gate`, and are noted in `batches`."""

    def __init__(self, *buckets, factor=2, **sizes):
        self.profiles, self.factor, self.shape_inputs = profiles(*buckets, **sizes), factor, []
        self.inputs = dict.fromkeys(("ids", "mask"), TensorSpec(np.dtype("int32"), (-1, -1)))
        self.outputs = {"each": self.inputs["ids"], "total": TensorSpec(np.dtype("int32"), (-1,))}
        self.lengths = {}
        self.batches, self.executions, self.buckets = [], [], self.profiles[1:]
        self.gate, self.entered = threading.Event(), threading.Semaphore(0)
        self.gate.set()
        self.starts, self.starters, self.collectors = True, [], []

    @property
    def shapes(self):
        return [batch.shape for batch in self.batches]

    mixing = ""

    def _how_rows_mix(self, inputs):
        return self.mixing

    def _check_padding(self, pad):
        pass

    def create_execution(self):
        self.executions.append(Execution(self))
        return self.executions[-1]
