"""These tests watch the whole device, so nothing else may use it meanwhile."""

import ctypes
import os
from pathlib import Path

import numpy as np
import pytest
from small_graphs import WIDTH, random_rows

pytestmark = pytest.mark.gpu


def test_changing_shapes_leak_neither_host_nor_gpu_memory(mlp_engine, torch):
    def used():
        ctypes.CDLL(None).malloc_trim(0)
        torch.cuda.synchronize()
        free, total = torch.cuda.mem_get_info()
        return np.array(
            [int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE"), total - free]
        )

    x = torch.rand(256, WIDTH, device="cuda")
    host = x.cpu().numpy()

    def peak_over(count):
        samples = []
        for call in range(count):
            # The busy shapes move on, so that contexts and graphs are evicted too.
            rows = 1 + (call * 37 % 256 if call % 4 == 0 else call // 1000 * 3 + call % 3)
            execution.run({"x": x[:rows] if call % 2 else host[:rows]})
            if call % 50 == 0:
                samples.append(used())
        return np.max(samples, axis=0)

    # Memory rises and falls as contexts are replaced, so peaks are compared.
    with mlp_engine.create_execution(specialization="never") as execution:
        before = peak_over(10_000)
        grown = peak_over(10_000) - before
        print(f"host and GPU growth over 10,000 calls: {grown} bytes; {execution.statistics}")
        assert execution.statistics.contexts <= 9
        assert execution.statistics.graphs <= 72
    assert (grown < 8 << 20).all()


def test_closed_executions_give_their_gpu_memory_back(mlp_engine, torch):
    def cycle():
        with mlp_engine.create_execution() as execution:
            for _ in range(5):
                execution.run({"x": random_rows(256)})
        return execution, torch.cuda.mem_get_info()[0]

    cycles = [cycle() for _ in range(6)]
    assert cycles[-1][1] >= cycles[1][1]
