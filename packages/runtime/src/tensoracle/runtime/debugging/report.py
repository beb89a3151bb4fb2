"""A diagnosis as text."""

import math
import textwrap

from tensoracle.core.text_table import table
from tensoracle.runtime.debugging.findings import Fault, Findings, Reading

ROWS = 12
_WIDTH = 110


def _error(error: float) -> str:
    return "not finite" if error == math.inf else f"{error:.1e}"


def fault_words(fault: Fault, diagnosis: Findings) -> str:
    place = fault.place or (fault.module and f"the module {fault.module!r}")
    node = f"{fault.operator} {fault.node!r}" + (f", in {place}" if place else "")
    step = f"its error goes from {_error(fault.input_error)} to {_error(fault.error)}"
    if fault.kind == "export":
        return (
            f"The export is at fault, not TensorRT: in onnxruntime too, {fault.tensor!r} differs from the module's by "
            f"{_error(fault.error)}. Debug its submodules to find the one that is exported wrongly."
        )
    if fault.kind == "overflow" and fault.largest > 65504 and diagnosis.precision != "bfloat16":
        words = f"Overflow at {node}: its values reach {fault.largest:.3g}, and float16 ends at 65504."
    elif fault.kind == "overflow":
        words = (
            f"Overflow at {node}: its result stops being finite, although its operands and its true result are within "
            f"{fault.largest:.3g}. A sum inside it is too large, or a divisor too small."
        )
    elif fault.kind == "operator":
        precision = "float32" if fault.in_fp32 else diagnosis.precision
        words = f"TensorRT's fault at {node}: {step}, and it is wrong on exact inputs too, in {precision}."
    elif fault.kind == "form":
        words = f"The graph's faster form goes wrong at {node}: {step}. As it is written, it is right."
    else:
        words = f"Drift at {node}: {step}, through rounding."
    if fault.hidden:
        words += " Marking tensors as outputs hides it, so it lies in a fused group of nodes; it was found by cutting."
    if fault.files:
        words += f" To see it alone: tensoracle debug {' '.join(map(str, fault.files))}"
    return words


def _nan_words(diagnosis: Findings) -> str:
    if (first := diagnosis.nan_in_reference) is None:
        return ""
    place = f", in the module {first.module!r}" if first.module else ""
    return (
        f"The model itself gives NaN for these inputs, in {diagnosis.reference} too. Its values stop being finite at "
        f"{first.operator} {first.node!r}{place}."
    )


def _chosen(diagnosis: Findings, rows: int | None) -> list[Reading]:
    """Evenly along the graph, with the readings around the first fault."""
    readings = diagnosis.readings
    if rows is None or len(readings) <= rows:
        return list(readings)
    at = [
        index
        for index, one in enumerate(readings)
        for fault in diagnosis.faults[:1]
        if one.tensor == fault.tensor
    ]
    near = {index + step for index in at for step in (-2, -1, 0, 1)}
    count = max(rows - len(near), 2)
    even = {step * (len(readings) - 1) // (count - 1) for step in range(count)}
    return [reading for index, reading in enumerate(readings) if index in near | even]


def _cure_words(diagnosis: Findings, searched: bool) -> str:
    cure = diagnosis.cure
    if cure is not None:
        listed = list(cure.keep_fp32)
        what = f"keep_fp32={listed}" if diagnosis.takes_keep_fp32 else f"compute the layers {listed} in fp32"
        what += f". It takes {cure.nodes} of {diagnosis.nodes} nodes out of 16 bits"
        return (
            f"Cure: {f'tune={cure.tune!r}' if cure.tune else what}. Built and checked: the "
            f"error is {_error(cure.error)}, and a call takes {cure.microseconds:,.1f} us instead of "
            f"{cure.microseconds_before:,.1f} ({cure.microseconds / cure.microseconds_before - 1:+.1%})."
        )
    last = diagnosis.faults[-1]
    if last.kind == "export" or last.in_fp32:
        return "keep_fp32 cannot cure it: write that part of the model with other operators."
    if searched and last.kind == "overflow" and last.largest > 65504 and last.tensor in diagnosis.outputs:
        return f"No keep_fp32 list cures it. If the output {last.tensor!r} is float16 itself, give it a wider type."
    if diagnosis.precision == "float32":
        return "The model is in fp32 already. Its convolutions may use TF32, which NVIDIA_TF32_OVERRIDE=0 turns off."
    return "No keep_fp32 list was found that cures it. Try dtype='bfloat16' or 'float32'." if searched else ""


def report_lines(diagnosis: Findings, rows: int | None = ROWS, *, searched: bool = True) -> list[str]:
    """`searched` says whether a cure was looked for."""
    marks = {fault.tensor: f"<- {fault.kind}" for fault in diagnosis.faults[:1]}
    listed = [
        (
            *(str(one.position), one.module or one.node, one.operator),
            *(_error(one.error), f"{one.largest:.3g}", marks.get(one.tensor, "")),
        )
        for one in _chosen(diagnosis, rows)
    ]
    name, worst = max(diagnosis.outputs.items(), key=lambda item: item[1].error / (item[1].limit or 1e-300))
    state = (
        "is not finite where it should be"
        if worst.error == math.inf
        else f"has an error of {_error(worst.error)}"
    )
    paragraphs = [
        f"The {diagnosis.precision} engine is {'sound' if diagnosis.sound else 'wrong'}: against "
        f"{diagnosis.reference}, {name!r} {state}, and the limit is {worst.limit:.3g}.",
        _nan_words(diagnosis),
        *(fault_words(fault, diagnosis) for fault in diagnosis.faults),
        _cure_words(diagnosis, searched) if diagnosis.faults else "",
        f"{diagnosis.trials} trial engine{'s' * (diagnosis.trials > 1)}, {diagnosis.seconds:.1f} s.",
    ]
    wrapped = (
        textwrap.wrap(text, _WIDTH, break_long_words=False, break_on_hyphens=False) for text in paragraphs
    )
    heading = ("#", "node", "operator", "error", "largest", "")
    return [*table("><<>><", [heading, *listed]), "", *(line for lines in wrapped for line in lines)]
