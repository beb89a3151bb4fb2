"""Our own NonMaxSuppression, NonZero and RoiAlign, against onnxruntime; and how outputs of true length reach a caller."""

import itertools

import numpy as np
import onnxruntime
import pytest
from onnx_models import tensoracle
from program_graphs import model_of

from tensoracle.core import StateError
from tensoracle.runtime import Batcher, Buckets, from_onnx, open_engine

pytestmark = pytest.mark.gpu


def answer(model, inputs):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)[0]


@pytest.mark.parametrize("centred", [0, 1])
def test_nms_selects_onnxruntimes_boxes_in_its_order(centred):
    model = model_of(
        f"""g (float[b, n, 4] boxes, float[b, c, n] scores, int64[1] most, float[1] overlap, float[1] least)
        => (int64[k, 3] y) {{ y = NonMaxSuppression<center_point_box = {centred}>(boxes, scores, most, overlap, least) }}"""
    )
    dims = {"b": (1, 2, 3), "c": (1, 2, 5), "n": (1, 50, 6000)}
    engine, random = open_engine(from_onnx(model), name="nms", dims=dims), np.random.default_rng(0)
    for images, classes, count, most, overlap, least in [
        (1, 1, 1, 5, 0.5, 0.0),
        (3, 5, 127, 1000, 0.3, 0.2),
        (2, 2, 129, 7, 0.5, -1.0),
        (1, 3, 2049, 10000, 0.1, -1.0),
        (1, 1, 6000, 10000, 0.7, 0.1),
        (2, 1, 6000, 1500, 0.9, 0.5),
        (2, 3, 300, 0, 0.5, 0.0),
        (2, 3, 300, 10, 0.5, 2.0),
        (1, 2, 500, 500, 0.0, 0.0),
    ]:
        first, sizes = random.random((images, count, 2)) * 300, random.random((images, count, 2)) * 60
        # Some corners are swapped, and many scores are equal.
        boxes = np.concatenate([first, sizes if centred else first + sizes - 10], -1).astype(np.float32)
        scores = random.integers(0, 200, (images, classes, count)).astype(np.float32) / 200
        limits = {"most": np.array([most]), "overlap": np.float32([overlap]), "least": np.float32([least])}
        inputs = {"boxes": boxes, "scores": scores} | limits
        np.testing.assert_array_equal(engine(inputs)["y"], answer(model, inputs), strict=True)


def test_non_zero_lists_numpys_coordinates():
    model = model_of("g (bool[a, b, 3] x) => (int64[3, n] y) { y = NonZero(x) }")
    engine = open_engine(from_onnx(model), name="non_zero", dims={"a": (1, 4, 700), "b": (1, 4, 700)})
    for shape, share in itertools.product(
        ((1, 1, 3), (2, 341, 3), (683, 1, 3), (700, 700, 3)), (0, 0.01, 0.5, 1)
    ):
        x = np.random.default_rng(0).random(shape) < share
        np.testing.assert_array_equal(engine(x=x)["y"], np.nonzero(x))


@pytest.mark.parametrize(
    "attributes",
    [
        "sampling_ratio = 2",
        'coordinate_transformation_mode = "output_half_pixel", spatial_scale = 0.5',
        'mode = "max", sampling_ratio = 3',
        "spatial_scale = 0.25",
    ],
)
def test_roi_align_gives_onnxruntimes_values(attributes):
    model = model_of(
        f"""g (float[2, 3, 9, 11] x, float[n, 4] rois, int64[n] images) => (float[n, 3, 2, 3] y)
        {{ y = RoiAlign<output_height = 2, output_width = 3, {attributes}>(x, rois, images) }}"""
    )
    random = np.random.default_rng(0)
    x, corner = random.standard_normal((2, 3, 9, 11), np.float32), random.random((40, 2), np.float32) * 20 - 6
    rois = np.concatenate([corner, corner + random.random((40, 2), np.float32) * 15], 1)
    rois[:2] = [[3, 3, 3, 3], [-200, -150, 300, 250]]
    inputs = {"x": x, "rois": rois, "images": random.integers(0, 2, 40)}
    verify = {"x": x, "rois": rois[:4], "images": inputs["images"][:4]}
    engine = open_engine(from_onnx(model), name="roi", dims={"n": (1, 4, 40)}, verify=verify)
    np.testing.assert_allclose(engine(inputs)["y"], answer(model, inputs), 1e-5, 1e-6)


POSITIVE = "g (float[n] x) => (float[k] y) <float zero = {0}> { m = Greater(x, zero) y = Compress(x, m) }"


def test_a_new_count_compiles_and_captures_nothing(torch):
    engine = open_engine(from_onnx(model_of(POSITIVE)), name="m", dims={"n": 100})
    assert (list(engine.outputs), engine.outputs["y"].shape, engine.lengths) == (
        ["y"],
        (-1,),
        {"y": {0: "y.length"}},
    )
    with engine.create_execution() as execution:
        execution.warm_up()
        x, out = torch.empty(100, device="cuda"), torch.empty(100, device="cuda")
        for count in range(101):
            x.copy_(count - torch.arange(100))
            if count == 10:
                before = execution.statistics
            assert execution.run({"x": x}, out={"y": out})["y"].tolist() == list(range(count, 0, -1))
        after = execution.statistics
    assert (after.captures, after.enqueues, after.contexts) == (
        before.captures,
        before.enqueues,
        before.contexts,
    )


def test_the_raw_level_gives_the_bound_and_the_length(torch):
    engine = open_engine(from_onnx(model_of(POSITIVE)), name="m", dims={"n": 4})
    tensors = {
        "x": torch.tensor([1.0, -2, 3, -4]),
        "y": torch.empty(4),
        "y.length": torch.empty(1, dtype=torch.int64),
    }
    tensors, stream = {name: tensor.cuda() for name, tensor in tensors.items()}, torch.cuda.Stream()
    with engine.create_execution() as execution:
        execution.set_input_shapes({"x": (4,)})
        execution.enqueue({name: tensor.data_ptr() for name, tensor in tensors.items()}, stream)
        stream.synchronize()
    assert tensors["y"][: tensors["y.length"]].tolist() == [1, 3]


@pytest.mark.parametrize("flags", [[], ["--no-transfers"], ["--layers"]])
def test_bench_times_an_output_of_true_length(flags):
    open_engine(from_onnx(model_of(POSITIVE)), name="m", dims={"n": 64})
    done = tensoracle("bench", "m", "--iterations", 5, "--warmup", 0, *flags)
    assert done.status == 0, done


def test_run_refuses_a_capture_since_it_must_wait_for_the_length(torch):
    engine, x = (
        open_engine(from_onnx(model_of(POSITIVE)), name="m", dims={"n": 4}),
        torch.ones(4, device="cuda"),
    )
    engine(x=x)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(StateError, match="depends on the data"):
        engine(x=x + 1)


def test_padding_and_the_batcher_give_true_lengths():
    engine = open_engine(from_onnx(model_of(POSITIVE)), name="m", dims={"n": Buckets(4, 16)})
    requests = [
        np.random.default_rng(size).standard_normal(size, np.float32) for size in (1, 3, 4, 9, 16) * 3
    ]
    with engine.create_execution(pad=0) as execution, Batcher(engine) as batcher:
        futures = [batcher.submit({"x": x}) for x in requests]
        for x, future in zip(requests, futures, strict=True):
            np.testing.assert_array_equal(execution.run({"x": x})["y"], x[x > 0])
            np.testing.assert_array_equal(future.result()["y"], x[x > 0])


@pytest.mark.parametrize("largest", [0, 1])
def test_more_selected_elements_are_sorted_than_tensorrt_can(largest):
    model = model_of(
        f"""g (float[9000] x) => (int64[k] y) <float zero = {{0}}>
        {{ m = Greater(x, zero) kept = Compress(x, m) k = Shape(kept) values, y = TopK<largest = {largest}>(kept, k) }}"""
    )
    engine = open_engine(from_onnx(model), name="sort")
    for shift in (-1000, -90, -50, 1):
        x = (np.random.default_rng(0).integers(0, 100, 9000) + shift).astype(np.float32)
        np.testing.assert_array_equal(
            engine(x=x)["y"], np.argsort(x[x > 0] * (1 - 2 * largest), kind="stable")
        )
