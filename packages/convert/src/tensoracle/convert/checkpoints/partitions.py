"""Checkpoints of distributed training, whose files are valid but do not hold the weights."""

from collections.abc import Mapping
from pathlib import Path

from tensoracle.convert.checkpoints.containers import by_text_key, sequence_items
from tensoracle.convert.checkpoints.errors import CheckpointError, quote
from tensoracle.convert.checkpoints.tree import Tensor

_ZERO_TO_FP32 = "run the zero_to_fp32.py that DeepSpeed saves beside the checkpoint, and convert its output"
_MOST_GROUPS = 64


def refuse_distributed(path: Path) -> None:
    """Raises CheckpointError for a folder of torch.distributed.checkpoint's or DeepSpeed's, or the former's files."""
    folder = path if path.is_dir() else path.parent
    part = path.is_dir() or path.name == ".metadata"
    if path.suffix == ".distcp" or (part and any(folder.glob("*.distcp"))):
        raise CheckpointError(
            f"{quote(path)} is {'' if path.is_dir() else 'part of '}a torch.distributed.checkpoint folder. If you "
            "trust it, gather it with `torch.distributed.checkpoint.format_utils."
            f"dcp_to_torch_save({quote(folder)}, 'whole.pt')`, and convert that file.",
            kind="distributed",
        )
    if path.is_dir() and any(any(path.glob(f"{up}*zero_pp_rank_*.pt")) for up in ("", "global_step*/")):
        whole = (file for file in path.iterdir() if file.name.endswith((".bin", ".index.json")))
        if not any(file.name != "training_args.bin" for file in whole):
            raise CheckpointError(
                f"{quote(path)} is a DeepSpeed ZeRO checkpoint; {_ZERO_TO_FP32}", kind="distributed"
            )


def _contradicted(top: Mapping[str, object]) -> set[Tensor]:
    """The parameters with at most one element, for which DeepSpeed recorded a shape with more."""
    module, recorded = by_text_key(top.get("module")), top.get("param_shapes")
    groups = [*(sequence_items(recorded) or [recorded])[:_MOST_GROUPS], top.get("frozen_param_shapes")]
    found = set()
    for group in {id(group): group for group in groups}.values():
        for name, shape in by_text_key(group).items():
            tensor, sizes = module.get(name), (sequence_items(shape) or ())[:_MOST_GROUPS]
            if isinstance(tensor, Tensor) and tensor.count <= 1 and sizes:
                counts = [size for size in sizes if isinstance(size, int)]
                if all(counts) and max(counts, default=0) > tensor.count:
                    found.add(tensor)
    return found


def find_placeholders(root: object, tensors: Mapping[str, Tensor], label: str) -> CheckpointError | None:
    """ZeRO-3 leaves an empty tensor in each parameter's place, also in a state dict that is saved by hand."""
    contradicted = _contradicted(by_text_key(root))
    names = [name for name, tensor in tensors.items() if tensor in contradicted]
    if not names:
        # A buffer may rightly be empty, and so may the odd weight. Small parameters stay whole under ZeRO-3.
        weights = [name for name in tensors if name.endswith("weight")]
        empty = [name for name in weights if tensors[name].shape == (0,)]
        biases = [name for name in tensors if name.endswith("bias") and tensors[name].shape == (0,)]
        names = empty if 3 * len(empty) >= len(weights) and len(empty) + len(biases) > 1 else []
    if not names:
        return None
    return CheckpointError(
        f"{label} has empty placeholders in place of its weights ({len(names):,}, such as {quote(names[0])}), as "
        f"DeepSpeed's ZeRO-3 leaves them; {_ZERO_TO_FP32}",
        kind="distributed",
    )


def find_optimizer_partition(root: object, label: str) -> CheckpointError | None:
    """ZeRO's other files hold one rank's slice of all the weights, flattened."""
    optimizer = by_text_key(by_text_key(root).get("optimizer_state_dict"))
    if not optimizer.keys() & {"fp32_flat_groups", "single_partition_of_fp32_groups"}:
        return None
    return CheckpointError(
        f"{label} is one rank's partition of a DeepSpeed ZeRO checkpoint; {_ZERO_TO_FP32}", kind="distributed"
    )
