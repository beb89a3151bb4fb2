"""Calling an engine from Python, with NumPy arrays."""

PRELUDE = """
        import pytest, threading
        engine = open_engine(affine, **options)
        x = random_rows(3)
        def right(outputs, given=x):
            return np.array_equal(outputs["y"], 2 * given.astype(np.float32) + 1)
"""


def test_an_engine_is_called_with_keywords_or_a_mapping(run_affine):
    code = """
        y = np.empty_like(x)
        assert right(engine(x=x)) and right(engine({"x": x}))
        assert engine(x=x, out={"y": y})["y"] is y and right({"y": y})
        with pytest.raises(ArgumentError, match="not both: 'x'"):
            engine({"x": x}, x=x)
        with pytest.raises(ArgumentError, match="input 'x' is missing"):
            engine()
        with pytest.raises(ArgumentError, match="input 'x' is a list"):
            engine(x=x.tolist())
        with pytest.raises(ArgumentError, match=r"input 'x' has shape \\(\\)"):
            engine(x=1.5)
        engine.close()
        with pytest.raises(StateError, match="closed"):
            engine(x=x)
    """
    run_affine(PRELUDE + code)


def test_each_thread_has_an_execution_that_ends_with_it(run_affine):
    code = """
        meeting, counts = threading.Barrier(3), []
        def work():
            assert all(right(engine(x=x)) for _ in range(5))
            meeting.wait()
            counts.append((len(engine._kept), engine._threads.execution.statistics.replays))
            meeting.wait()
        threads = [threading.Thread(target=work) for _ in range(3)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        print(counts, len(engine._kept))
    """
    assert run_affine(PRELUDE + code)[0] == "[(3, 2), (3, 2), (3, 2)] 0"


def test_cast_rounds_and_refuses_any_other_change(run_affine):
    code = """
        with pytest.raises(ArgumentError, match="is float64; this engine takes float32. Convert it first, or pass cast=True"):
            engine(x=x.astype(np.float64))
        for given in (x.astype(np.float64), x.astype(">f4"), (100 * x).astype(np.int64).T.copy().T, x > 0):
            assert right(engine(x=given, cast=True), given)
        with pytest.raises(ArgumentError, match="input 'x' holds 1e\\\\+300, which float32 cannot represent"):
            engine(x=np.full(x.shape, 1e300), cast=True)
        with pytest.raises(ArgumentError, match="input 'x' holds complex64 values"):
            engine(x=x.astype(np.complex64), cast=True)
    """
    run_affine(PRELUDE + code)


def test_executions_share_activation_memory(run_affine):
    code = """
        other = open_engine(affine, **options)
        memory = ActivationMemory(engine, other)
        assert memory.size == engine.activation_bytes
        executions = [each.create_execution(activations=memory) for each in (engine, other)]
        del memory
        assert all(right(execution.run({"x": x})) for execution in executions * 5)
        executions[0].close()
        assert right(executions[1].run({"x": x}))
        with pytest.raises(ArgumentError, match="takes the engines"):
            ActivationMemory(1024)
        with pytest.raises(ArgumentError, match="pass an ActivationMemory"):
            engine.create_execution(activations=other)
    """
    run_affine(PRELUDE + code)


def test_the_raw_level_refuses_what_is_out_of_order(run_affine):
    code = """
        execution = engine.create_execution()
        for bad, message in [({"x": "34"}, "tuple of integers"), ({"z": (1, 64)}, "no tensor 'z'"), ({"x": (999, 64)}, "Widen")]:
            execution.set_input_shapes({"x": (5, 64)})
            assert execution.get_tensor_shape("y") == (5, 64) and execution.get_tensor_dtype("y") == np.float32
            with pytest.raises(ArgumentError, match=message):
                execution.set_input_shapes(bad)
            with pytest.raises(StateError, match="must succeed before enqueue"):
                execution.enqueue({"x": 256, "y": 512}, 0)
    """
    run_affine(PRELUDE + code)
