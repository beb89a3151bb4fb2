"""Run an engine once on saved inputs, and save its outputs for `tensoracle compare`."""

import argparse
from contextlib import ExitStack
from pathlib import Path

from tensoracle.core.frame import Outcome, UsageError
from tensoracle.core.paths import user_path
from tensoracle.runtime.commands.destination import check_destination
from tensoracle.runtime.commands.engine_argument import add_engine_arguments, load_named_engine
from tensoracle.runtime.commands.input_files import INPUTS_HELP, list_inputs, read_inputs
from tensoracle.runtime.commands.outcome import array_lines, arrays_document, entry_document
from tensoracle.runtime.commands.output_files import WRITERS, write_outputs


def configure(parser: argparse.ArgumentParser) -> None:
    add_engine_arguments(parser)
    add = parser.add_argument
    add("inputs", nargs="*", metavar="INPUTS", help=INPUTS_HELP)
    add(
        "-o",
        "--output",
        type=user_path,
        required=True,
        metavar="FILE",
        help="a .safetensors or .npz file to write",
    )
    add("--cast", action="store_true", help="convert inputs to the engine's types")


def execute(options: argparse.Namespace) -> Outcome:
    output: Path = options.output
    if output.suffix.lower() not in WRITERS:
        raise UsageError(f"the output is {str(output)!r}; name a {' or '.join(WRITERS)} file")
    with ExitStack() as stack:
        listed = list_inputs(options.inputs, stack)
        check_destination(output, {user_path(options.engine), *(tensor.path for tensor in listed.values())})
        engine = stack.enter_context(load_named_engine(options))
        inputs = read_inputs(listed, engine.inputs, cast=options.cast)
        outputs = stack.enter_context(engine.create_execution(cuda_graphs=False)).run(inputs)
        write_outputs(output, outputs)
    document = {"inputs": arrays_document(inputs), "outputs": arrays_document(outputs), "output": str(output)}
    return Outcome(entry_document(engine.entry) | document, [f"wrote {output}", *array_lines(outputs)])
