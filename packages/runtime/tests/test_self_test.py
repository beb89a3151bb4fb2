import dataclasses
import json
import os

import numpy as np
import onnx
import onnx.reference
import pytest
from onnx_models import tensoracle

from tensoracle.core import NoGpuError, describe_gpu
from tensoracle.runtime.commands.machine import Driver, InstalledBackend, Machine
from tensoracle.runtime.commands.self_test import suite
from tensoracle.runtime.commands.self_test.cases import all_cases

RTX = InstalledBackend("tensorrt_rtx", True, "1.6.1.120")
LEAN = InstalledBackend("tensorrt_lean", True, "11.4.0.106")


def machine_with(*backends, capability=89):
    return Machine(Driver(13000, [{"compute_capability": capability}]), list(backends), [], {}, [])


@pytest.fixture
def in_every_process(tmp_path, monkeypatch):
    def install(code):
        (tmp_path / "sitecustomize.py").write_text(code)
        path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
        monkeypatch.setenv("PYTHONPATH", path)

    return install


@pytest.mark.parametrize("name", ["onnx", "plugin"])
def test_the_expected_answers_are_those_of_the_onnx_files(name):
    case, random = all_cases()[name], np.random.default_rng(0)
    onnx.checker.check_model(case.graph, full_check=True)
    reference = onnx.reference.ReferenceEvaluator(onnx.load(case.graph))
    for _ in range(10):
        inputs = case.draw(random, *case.sizes)
        np.testing.assert_allclose(reference.run(None, inputs)[0], case.answer(inputs), atol=1e-6)


def test_only_right_answers_pass(run_affine):
    out, _ = run_affine("""
        from tensoracle.runtime.commands.self_test.cases import Case
        from tensoracle.runtime.commands.self_test.steps import check_answers
        engine, calls = open_engine(affine, **options), []
        draw = lambda random, rows: {"x": random.random((rows, WIDTH), np.float32)}

        def wrong_when_replayed(inputs):
            calls.append(inputs["x"])
            return 2 * calls[min(len(calls), 4) - 1] + 1

        right = lambda inputs: 2 * inputs["x"] + 1
        answers = [right, wrong_when_replayed, lambda inputs: right(inputs) * np.nan, lambda inputs: right(inputs)[0]]
        print(json.dumps([check_answers(Case(affine, draw, answer, (1, 5)), engine) for answer in answers]))
    """)
    right, stale, nan, shape = json.loads(out)
    assert right["status"] == "passed"
    assert {stale["status"], nan["status"], shape["status"]} == {"failed"}
    assert "call 5 at size 1" in stale["detail"]
    assert "(1, 64) for (64,)" in shape["detail"]


def test_with_no_gpu_it_builds_and_reopens_and_then_fails(private_cache, monkeypatch):
    try:
        pytest.skip(f"needs a machine with no GPU, and this has {describe_gpu()['kind']['name']}")
    except NoGpuError:
        monkeypatch.setenv("TENSORACLE_NO_BUILD", "1")
    result = tensoracle("doctor", "--self-test", "--json")
    *ran, plugin = json.loads(result.out)["self_test"]
    assert (result.status, plugin["status"]) == (1, "skipped")
    assert [(case["step"], "needs a GPU" in case["detail"]) for case in ran] == [("run", True)] * 4
    assert not private_cache.exists()


def test_a_crash_is_reported(in_every_process):
    in_every_process("import os, signal; os.kill(os.getpid(), signal.SIGKILL)")
    results = suite.run_self_test(machine_with(RTX))
    assert not suite.passed(results)
    assert "FAILED to build" in suite.report(results)[0]
    assert "Killed" in results[0].detail


def test_each_backend_gets_engines_that_it_can_run(monkeypatch):
    def steps_for(machine):
        taken = set()

        def record(step, backend, folder, settings):
            taken.add((step, backend, *sorted(settings.keys() - {"name"})))
            return {"status": "passed", "detail": ""}

        monkeypatch.setattr(suite, "_step", record)
        return suite.run_self_test(machine), sorted(taken)

    full = dataclasses.replace(LEAN, name="tensorrt", active=False)
    assert steps_for(machine_with(full, LEAN))[1] == [
        ("build", "tensorrt", "version_compatible"),
        ("run", "tensorrt_lean", "version_compatible"),
    ]
    assert steps_for(machine_with(RTX, capability=75))[1][0] == ("build", RTX.name, "compute_capabilities")
    for machine, words in ((machine_with(LEAN), "cannot build"), (machine_with(), "no backend")):
        results, taken = steps_for(machine)
        assert (suite.passed(results), taken, words in results[0].detail) == (False, [], True)


@pytest.mark.gpu
def test_it_passes():
    result = tensoracle("doctor", "--self-test")
    assert result.out.endswith("The self-test passed.\n"), result.out
    assert result.status == 0


@pytest.mark.gpu
def test_it_fails_when_an_answer_is_wrong(in_every_process):
    in_every_process(
        "from tensoracle.runtime import Execution\n"
        "run = Execution.run\n"
        "Execution.run = lambda self, inputs: {'y': run(self, inputs)['y'] * 1.05}\n"
    )
    result = tensoracle("doctor", "--self-test")
    assert (result.status, result.out.count("gave a wrong answer") >= 3) == (1, True), result.out
