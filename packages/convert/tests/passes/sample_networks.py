"""Sample models that together exercise every pass, and a digest of the network that a model stands for."""

import hashlib

import numpy as np
import onnx_ir as ir
import test_attention_precision as masks
import test_forms as blocks
import test_image_forms as images
import test_stable_functions as functions
import test_token_forms as tokens
from exported_files import FILES
from formed_models import HEADER
from kernel_models import TAKEN
from onnx_models import weights, written
from repaired_models import BAD_INDICES, DOUBLES, GRUS, OPERATORS

from tensoracle.convert.onnx import load_model


def _lines(graph, numbers):
    """A value is known by its number and a constant by its content, so that inner names do not count."""

    def content(tensor):
        return f"{tensor.dtype.name}{list(tensor.shape)} {hashlib.sha256(tensor.tobytes()).hexdigest()}"

    def operand(value):
        return value and (content(value.const_value) if value.is_initializer() else numbers[value])

    for value in graph.inputs:
        numbers[value] = len(numbers)
        yield f"input {value.type} {value.shape}"
    for node in graph:
        yield f"{node.domain}:{node.op_type} {list(map(operand, node.inputs))} {len(node.outputs)}"
        for name, attribute in sorted(node.attributes.items()):
            if attribute.type == ir.AttributeType.GRAPH:
                yield from (name, *_lines(attribute.value, numbers))
            elif attribute.type == ir.AttributeType.TENSOR:
                yield f"{name} {content(attribute.value)}"
            else:
                yield f"{name} {np.asarray(attribute.value).tolist()}"
        for value in node.outputs:
            numbers[value] = len(numbers)
    yield f"outputs {list(map(operand, graph.outputs))}"


def digest(model):
    """Of its operators, attributes, wiring and constants, and the names of its inputs and outputs."""
    ends = [value.name for value in (*model.graph.inputs, *model.graph.outputs)]
    text = "\n".join([f"{ends} {sorted(model.opset_imports.items())}", *_lines(model.graph, {})])
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _with_exact_sums(model):
    """Rounds the weights to 64ths, whose sums of products are exact in fp32 in whatever order a CPU adds them."""
    for value in model.graph.initializers.values():
        if value.const_value.dtype == ir.DataType.FLOAT and value.const_value.size > 1:
            value.const_value = ir.tensor(np.round(value.const_value.numpy() * 64) / 64, name=value.name)
    return model


def _text(folder, signature, nodes, **constants):
    return written(folder / "m.onnx", f"{HEADER} g {signature} {{ {nodes} }}", **constants)


def _for_repairs(folder):
    for group, cases in {
        "operator": OPERATORS,
        "GRU": GRUS,
        "index": BAD_INDICES,
        "float64": DOUBLES,
    }.items():
        for name, case in cases.items():
            yield f"{group}: {name}", case.write(folder)
    for name, (body, _, x, _) in functions.CASES.items():
        yield f"function: {name}", functions.model_of(folder, body, x.shape, 19)
    for name in (
        *(
            "4-bit weights in fp16",
            "int8 weights with their own scales",
            "a group norm",
            "attention with a mask",
        ),
        *("a squeeze of all axes", "an antialiased resize", "a camera's bytes", "a real transform"),
        *("overlapping blocks", "bits", "sums with an ellipsis", "a small scatter that adds", "a long sort"),
    ):
        yield f"file: {name}", FILES[name].write(folder)
    parts = "r = Relu(x)  parts = SplitToSequence(r)  y = SequenceAt(parts, one)"
    yield "sequence", _text(folder, "(float[3,5] x) => (float[1,5] y)", parts, one=1)
    loss = "y = NegativeLogLikelihoodLoss(x, t)"
    yield "function body", _text(folder, "(float[3,5] x, int64[3] t) => (float y)", loss)
    idle = {"ratio": np.float32(0), "training": True}
    yield "dropout", _text(folder, "(float[4] x) => (float[4] y)", "y = Dropout(x, ratio, training)", **idle)


def _for_precision(folder):
    for group, cases in {"masked": masks.MASKED, "hidden": masks.HIDDEN, "biased": masks.BIASED}.items():
        for name, body in cases.items():
            yield f"{group}: {name}", masks.model_of(folder, body)[0]
    nodes = "a = MatMul(x, w)  s = Mul(a, a)  m = ReduceMean(s)  r = Sqrt(m)  n = Div(a, r)  y = MatMul(n, w)"
    yield "RMS norm", _text(folder, "(float[4,16] x) => (float[4,16] y)", nodes, w=weights(16, 16))


def _for_forms(folder):
    # A scale that is a power of two keeps the sums exact.
    attention = blocks.MASKED.replace("Attention", "Attention<scale=0.25>")
    yield "masked block", blocks.block(folder, attention=attention)
    causal = "a = Attention<scale=0.25, is_causal=1>(q, k, v)"
    yield "causal block", blocks.block(folder, projections=blocks.PACKED, attention=causal)
    biased = "turned = Transpose<perm=[0,1,3,2]>(k)  bias = MatMul(q, turned)  a = Attention<scale=0.25>(q, k, v, bias)"
    yield "biased block", blocks.block(folder, attention=biased)
    yield "long sums", blocks.long_layer(folder, "2,5", 3072)
    yield "rotary", tokens.rotary(folder, biased="qv", computed=(1, "x"))[0]
    yield "rotary in pairs", TAKEN["rotary: pairs"][0](folder)[0]
    yield "classifier", tokens.classifier(folder)[0]
    yield "padding mask", tokens.masked(folder, counted=tokens.IN_ORDER, columns=8)[0]
    yield "pooled stem", images.pooled(folder)[0]
    yield "stem", images.pooled(folder, between="Abs")[0]
    yield "patches", images.pooled(folder, stem="strides=[3,3]", kernel=(3, 3))[0]
    yield "shortcut", images.shortcut(folder)[0]
    yield "deep convolution", images.deep(folder, channels=2048, kernel=1, settings="group=1")[0]
    yield "video", images.video(folder)[0]
    yield "squeeze and excite", images.excited(folder)[0]
    yield "windows", images.windowed(folder)[0]
    nodes = """a = MatMul(x, w)  f = Reshape(a, flat)  g = Gemm(f, w, b)  r = Reshape(g, back)
        p = Pad(r, none)  y = Gelu(p)"""
    constants = {
        "w": weights(64, 64),
        "b": weights(64),
        "flat": [10, 64],
        "back": [2, 5, 64],
        "none": [0] * 6,
    }
    yield "feed-forward", _text(folder, "(float[2,5,64] x) => (float[2,5,64] y)", nodes, **constants)
    nodes = "p = MatMul(x, w)  y = Gelu(p)"
    yield "many tokens", _text(folder, "(float[8,1024,64] x) => (float[8,1024,64] y)", nodes, **constants)
    nodes = "p = MatMul(x, w)  n = LayerNormalization(p, b)  y = Transpose<perm=[0,3,1,2]>(n)"
    yield "pixels", _text(folder, "(float[2,5,6,64] x) => (float[2,64,5,6] y)", nodes, **constants)


def samples(folder):
    """By name."""
    paths = (pair for group in (_for_repairs, _for_precision, _for_forms) for pair in group(folder))
    return {name: _with_exact_sums(load_model(path)) for name, path in paths}
