"""Nothing that a process does to its engines takes it down."""

import pytest
from small_graphs import mlp, mlp_options

from tensoracle.runtime import build_engine

AT_EXIT = "import atexit\nat_exit = []\natexit.register(lambda: [step() for step in at_exit])\n"


@pytest.mark.parametrize(
    "scenario",
    [
        "collected_while_threads_capture",
        "exit_with_daemon_threads",
        "close_in_a_signal_handler",
        "interrupt_anywhere",
        "fork_while_threads_work",
        "soak",
    ],
)
def test_the_process_survives(run_affine, scenario):
    code = f"import faulthandler, lifetime_scenarios\nfaulthandler.enable()\nlifetime_scenarios.{scenario}(options, 2)"
    _, err = run_affine(code, env={"ONE_ENGINE": "1" if scenario.startswith("collected") else None})
    assert "Traceback" not in err
    assert "ERROR" not in err


def test_exit_handlers_can_still_use_engines_and_threads(run_affine):
    code = "import lifetime_scenarios\nlifetime_scenarios.an_earlier_exit_handler_still_gets_a_workers_result(options, 0)"
    assert run_affine(code, first=AT_EXIT)[0] == "(4, 64)"


def test_a_build_in_a_daemon_thread_does_not_abort_the_exit(options, run_python):
    code = """
        import threading
        built = threading.Event()
        def work():
            while True:
                build_engine(affine, **options, force_rebuild=True)
                built.set()
        threading.Thread(target=work, daemon=True).start()
        built.wait()
        time.sleep(0.05)
    """
    assert "Traceback" not in run_python(code, options=options)[1]


def test_an_interrupt_inside_tensorrts_logger_is_raised_afterwards(run_python):
    code = """
        class Interrupting(logging.Handler):
            def emit(self, record):
                logger.removeHandler(self)
                raise KeyboardInterrupt
        logger = logging.getLogger("tensoracle.tensorrt")
        logger.addHandler(Interrupting())
        builder = trt.Builder(active_backend().logger)
        network = builder.create_network()
        try:
            for _ in range(2):
                network.add_input("x", trt.float32, (1,))
            time.sleep(0)
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert run_python(code)[0] == "interrupted"


def test_any_signals_exception_ends_a_build(options, run_python):
    code = """
        import signal
        class Stop(Exception):
            pass
        def stop(*_):
            raise Stop
        def graph(network, weights):
            affine(network, weights)
            signal.setitimer(signal.ITIMER_REAL, 0.002 * attempt)
        signal.signal(signal.SIGALRM, stop)
        for attempt in range(1, 11):
            try:
                build_engine(graph, **options, force_rebuild=True)
                time.sleep(1)
                print("swallowed")
            except Stop:
                pass
    """
    assert run_python(code, options=options)[0] == ""


@pytest.mark.parametrize("ending", ["execution.close()", "pass", "time.sleep(3); os._exit(0)"])
def test_new_kernels_are_saved_however_the_process_ends(run_affine, private_cache, tmp_path, ending):
    build_engine(mlp, **(versioned := mlp_options(tmp_path) | {"graph_version": "1"}))
    code = f"""
        import pathlib
        execution = open_engine(mlp, **versioned).create_execution(specialization="eager")
        print(next(pathlib.Path(cache).glob("engines/*.kernels")).stat().st_size)
        execution.run({{"x": random_rows(77)}})
        {ending}
    """
    first = int(run_affine(code, cache=str(private_cache), versioned=versioned)[0])
    assert next(private_cache.glob("engines/*.kernels")).stat().st_size > first
