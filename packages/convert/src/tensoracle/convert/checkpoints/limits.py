"""What a checkpoint may ask of this machine. docs/convert.md states each of these."""

from tensoracle.convert.checkpoints.errors import CheckpointError

PICKLE_BYTES = 128 << 20
PICKLE_INSTRUCTIONS = 5_000_000
INDEX_BYTES = 64 << 20
NESTING = 64
RANK = 64
# A mapping counts each time that it is reached, since a few shared ones can stand for billions of names.
ENTRIES = 500_000
# All names together; also the largest header that safetensors reads.
HEADER_BYTES = 100_000_000
# Bytes read or written, as a multiple of the source's size. Up to ALWAYS_ALLOWED_BYTES, any multiple is allowed.
EXPANSION = 100.0
ALWAYS_ALLOWED_BYTES = 1 << 30


def exceeded(what: str, way_out: str = "save only the state dict") -> CheckpointError:
    return CheckpointError(f"{what}, which is past the limit; if it is genuine, {way_out}", kind="limit")
