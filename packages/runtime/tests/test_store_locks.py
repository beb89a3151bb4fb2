"""Many builders, one cache."""

import os
import pty
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from small_graphs import affine

from tensoracle.core import LockTimeoutError
from tensoracle.runtime import build_engine

HOLD = """
    def graph(network, weights):
        print("building"); input()
        affine(network, weights)
    entry = build_engine(graph, **options)
    print(entry.built, entry.timings.waiting > 0.01)
"""


@pytest.fixture
def holder(options, start_python):
    """A process that is inside its graph function until it is sent a line."""
    process = start_python(HOLD, options=options)
    assert process.stdout.readline() == "building\n"
    return process


def test_of_sixteen_processes_one_builds_and_the_rest_wait_and_say_so(
    options, holder, start_python, private_cache
):
    waiters = [start_python(HOLD, options=options) for _ in range(15)]
    for waiter in waiters:
        assert (
            f"WARNING waiting for process {holder.pid} on host {socket.gethostname()}"
            in waiter.stderr.readline()
        )
    assert holder.communicate("\n")[0] == "True False\n"
    assert [waiter.communicate()[0] for waiter in waiters] == ["False True\n"] * 15
    assert not list(private_cache.glob("locks/*"))


def test_of_sixteen_threads_one_builds(options):
    calls, together = [], threading.Barrier(16)

    def graph(network, weights):
        calls.append(1)
        time.sleep(0.2)
        affine(network, weights)

    def work(_):
        together.wait()
        return build_engine(graph, **options).built

    with ThreadPoolExecutor(16) as pool:
        assert sum(pool.map(work, range(16))) == len(calls) == 1


def test_other_keys_and_hits_are_not_held_up(options, start_python):
    build_engine(affine, **options)
    rebuilder = start_python(HOLD, options=options | {"force_rebuild": True})
    assert rebuilder.stdout.readline() == "building\n"
    assert not build_engine(affine, **options, lock_timeout=0).built
    assert build_engine(affine, **options, tf32=True, lock_timeout=0).built


def test_a_time_out_names_the_holder(options, holder, monkeypatch):
    with pytest.raises(
        LockTimeoutError,
        match=f"gave up after 0.1 s: process {holder.pid} on host .* is still building engine 'affine'",
    ):
        build_engine(affine, **options, lock_timeout=0.1)
    monkeypatch.setenv("TENSORACLE_LOCK_TIMEOUT", "0")
    with pytest.raises(TimeoutError):
        build_engine(affine, **options)


def test_a_waiter_takes_over_from_a_killed_builder(options, holder, start_python):
    waiter = start_python(HOLD, options=options)
    assert "waiting for" in waiter.stderr.readline()
    holder.kill()
    assert waiter.communicate("\n")[0].split()[:2] == ["building", "True"]


def test_the_lock_dies_with_its_owner_even_if_a_forked_child_lives(options, start_python):
    code = """
        def graph(network, weights):
            if os.fork() == 0:
                print("forked"); sys.stdin.read(); os._exit(0)
            time.sleep(600)
        build_engine(graph, **options)
    """
    owner = start_python(code, options=options)
    assert owner.stdout.readline() == "forked\n"
    owner.kill()
    owner.wait()
    assert build_engine(affine, **options, lock_timeout=0).built
    owner.stdin.close()


def test_ctrl_c_stops_a_waiter(options, holder, start_python):
    waiter = start_python(HOLD, options=options)
    assert "waiting for" in waiter.stderr.readline()
    waiter.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in waiter.communicate(timeout=30)[1]


def test_ctrl_c_stops_a_waiter_that_is_still_saying_so(options, holder, start_python):
    code = """
        import signal
        class Interrupted(logging.Handler):
            def emit(self, record):
                signal.raise_signal(signal.SIGINT)
        logging.getLogger("tensoracle").addHandler(Interrupted(logging.WARNING))
        build_engine(affine, **options)
    """
    assert "KeyboardInterrupt" in start_python(code, options=options).communicate(timeout=10)[1]


# TensorRT's log is the one place where a test can act while the builder runs.
DURING_THE_BUILDER = """
    class Pause(logging.Handler):
        def emit(self, record):
            if self.armed:
                self.armed = False
                print("in the builder"); input()
    pause = Pause(); pause.armed = False
    log = logging.getLogger("tensoracle.tensorrt")
    log.setLevel(1); log.propagate = False; log.addHandler(pause)
    from tensoracle.runtime.backend.progress import BuildProgress
    enter = BuildProgress.__enter__
    BuildProgress.__enter__ = lambda self: (setattr(pause, "armed", True), enter(self))[1]
    build_engine(affine, **options)
"""


@pytest.mark.parametrize("code", [HOLD, DURING_THE_BUILDER], ids=["in the graph function", "in the builder"])
def test_ctrl_c_leaves_no_entry_and_no_lock(options, start_python, private_cache, code):
    process = start_python(code, options=options)
    assert process.stdout.readline()
    process.send_signal(signal.SIGINT)
    time.sleep(0.2)
    assert process.communicate("\n")[1].rstrip().endswith("KeyboardInterrupt")
    assert not [*private_cache.glob("engines/*"), *private_cache.glob("locks/*")]


def test_a_long_build_has_a_heartbeat_in_the_log(options, start_python):
    process = start_python(DURING_THE_BUILDER, options=options, env={"TENSORACLE_HEARTBEAT": "0.05"})
    assert process.stdout.readline()
    lines = [process.stderr.readline() for _ in range(3)]
    assert lines[0].startswith("INFO building engine 'affine'")
    assert lines[2].startswith("INFO still building engine 'affine'")
    assert "\x1b" not in process.communicate("\n")[1]


def test_a_long_build_shows_progress_on_a_terminal(options, start_python):
    terminal, line = pty.openpty()
    process = start_python(DURING_THE_BUILDER, options=options, env={"TERM": "xterm"}, popen={"stderr": line})
    os.close(line)
    shown = b""
    while b"\rbuilding affine: " not in shown:
        shown += os.read(terminal, 1000)
    process.communicate("\n")
    assert process.returncode == 0
    os.close(terminal)
