from collections.abc import Callable, Mapping, Sequence
import os
from typing import Any, overload


def version() -> str: ...

class Kernel:
    """All variants of one kernel of a bundle. It keeps its code loaded."""

    @property
    def name(self) -> str: ...

    @property
    def signature(self) -> tuple[tuple[str, str], ...]: ...

    def __repr__(self) -> str: ...

    def launch(self, *arguments: object, grid: int | Sequence[int], block: int | Sequence[int], stream: object = None, shared_memory: int = 0, device: int | None = None) -> None:
        """
        Queues the most specialised variant that accepts the arguments, and does not wait. Raises ArgumentError before the launch for a wrong count, type or alignment.
        """

    def select(self, *arguments: object, compute_capability: int | None = None, device: int | None = None) -> dict[str, Any]:
        """
        The `variant`, `architecture` and `file` that a launch would use. Given a compute capability such as 86, it needs no GPU.
        """

    def load(self, device: int | None = None) -> None:
        """Loads every variant now instead of at its first launch."""

    def attributes(self, *, variant: str = '', device: int | None = None) -> dict[str, Any]:
        """
        The driver's facts about a variant; by default the most specialised one.
        """

    def active_blocks(self, threads: int, shared_memory: int = 0, *, variant: str = '', device: int | None = None) -> int:
        """How many blocks of `threads` threads one multiprocessor runs at once."""

    def available_shared_memory(self, threads: int, blocks: int = 1, *, variant: str = '', device: int | None = None) -> int:
        """
        The dynamic shared memory that each block may have if `blocks` of them share a multiprocessor.
        """

class VerifiedBundle:
    @property
    def digest(self) -> str: ...

    def manifest(self) -> dict[str, Any]: ...

    def kernel(self, name: str) -> Kernel: ...

    def check_plugin(self, path: str | os.PathLike) -> None: ...

    def check_plugin_bytes(self, library: bytes, label: str) -> None: ...

def open_bundle(root: str | os.PathLike) -> VerifiedBundle: ...

def read_bundle(read: Callable[[str, int], bytes | None], label: str) -> VerifiedBundle: ...

def describe_cubin(code: bytes, label: str) -> dict[str, Any]: ...

def check_cubin(declaration: str, code: bytes | None = None, label: str = '') -> None: ...

def cache_list(options: str) -> str: ...

def cache_diff(before: str, after: str) -> str: ...

def cache_plan_prune(options: str) -> str: ...

def cache_prune(plan: str) -> str: ...

def cache_inspect(path: str | os.PathLike, verify: bool) -> str: ...

class StagedFile:
    def __init__(self, cache_dir: str | os.PathLike, file: str) -> None: ...

    def write(self, data: object) -> None: ...

    def verify(self) -> str: ...

    def commit(self) -> None: ...

    def close(self) -> None:
        """Discards the file unless it was committed."""

class ComparedArray:
    @overload
    def __init__(self, words: object, dtype: int, byte_swapped: bool) -> None: ...

    @overload
    def __init__(self, array: object, label: str) -> None: ...

    @property
    def shape(self) -> list[int]: ...

    @property
    def dtype(self) -> int: ...

class ComparedElement:
    @property
    def index(self) -> int: ...

    @property
    def candidate(self) -> float: ...

    @property
    def reference(self) -> float: ...

    @property
    def candidate_integer(self) -> int: ...

    @property
    def reference_integer(self) -> int: ...

class Comparison:
    @property
    def element_count(self) -> int: ...

    @property
    def candidate_nonfinite_count(self) -> int: ...

    @property
    def reference_nonfinite_count(self) -> int: ...

    @property
    def matching_nonfinite_count(self) -> int: ...

    @property
    def mismatch_count(self) -> int: ...

    @property
    def max_absolute_error(self) -> float: ...

    @property
    def relative_l2_error(self) -> float: ...

    @property
    def cosine_similarity(self) -> float: ...

    @property
    def worst(self) -> ComparedElement: ...

    @property
    def first_mismatch(self) -> ComparedElement: ...

    @property
    def first_nonfinite(self) -> ComparedElement: ...

def compare_arrays(candidate: ComparedArray, reference: ComparedArray, tolerance: tuple[float, float] | None, allow_matching_nonfinite: bool, threads: int, portable: bool = False) -> Comparison: ...

def digest_file(path: str | os.PathLike, threads: int = 0) -> str:
    """
    The content digest of a file, as an engine's identity holds it. `threads=0` uses all cores.
    """

def digest_bytes(data: object) -> str:
    """The content digest of a contiguous buffer."""

def crc32c(data: object, crc: int = 0) -> int: ...

def dtype_name(code: int) -> str | None: ...

def dtype_safetensors_name(code: int) -> str | None: ...

def dtype_from_name(name: str) -> int: ...

def dtype_bits(code: int) -> int: ...

class Engine:
    def describe(self) -> str: ...

    def check_samples(self) -> None: ...

class Activations:
    pass

def load_engine(entry: Entry, device: int, io: str, backend: object, compiles_kernels: bool) -> Engine: ...

def make_activations(device: int, size: int) -> Activations: ...

class Entry:
    def sample_data(self, sample: int, name: str) -> bytes: ...

    def describe(self) -> str: ...

    def plan(self) -> object:
        """The plan, as a read-only NumPy array over the mapped file."""

    def check_compatible(self, backend: str, device: int) -> None: ...

def open_entry(query: str) -> Entry: ...

def locate_cache(cache_dir: str | None) -> str: ...

class Execution:
    def __init__(self, engine: Engine, activations: Activations | None, specialization: int, cuda_graphs: bool, move_graphs: int, hooks: object) -> None: ...

    def run(self, inputs: object | None, out: object | None, stream: object | None, cast: bool) -> dict: ...

    def clear_shapes(self) -> None: ...

    def set_shapes(self, shapes: Mapping[str, Sequence[int]]) -> None: ...

    def shape(self, name: str) -> tuple: ...

    def dtype(self, name: str) -> str: ...

    def enqueue(self, addresses: Mapping[str, int], stream: object | None) -> None: ...

    def statistics(self) -> str: ...

    def save_kernels(self) -> None: ...

    def check_open(self) -> None: ...

    def close(self) -> None: ...

def call_backend(work: object) -> object:
    """
    Calls `work`, which calls TensorRT. The process does not end meanwhile, and what this thread closes is torn down afterwards.
    """

def call_shielded(function: object, /, *arguments: object) -> object:
    """
    Calls `function` for a caller that would swallow its exception, and has that raised later. The result is then False.
    """

def after_signals(value: object, owner: object) -> object:
    """
    Runs the handlers of waiting signals, shielded likewise, and returns `value`.
    """

def is_exiting() -> bool: ...

def gpu_describe(device: int) -> str: ...

def gpu_push(device: int) -> None: ...

def backend_advice(backend: str, compute_capability: int) -> str:
    """What to do if this backend refuses such a GPU; otherwise empty."""

def gpu_current() -> int: ...

def gpu_pop() -> None: ...

def check_plugin(path: str | os.PathLike) -> None: ...

def register_plugins(paths: Sequence[str | os.PathLike], backend: str, holds_plugins: bool, list_creators: Callable[[], str], load: Callable[[str], str | None]) -> str: ...

def diagnose_plugins(messages: str) -> None: ...

class Request:
    def __init__(self, declaration: str) -> None: ...

    def add_sample(self, tensors: Sequence[tuple[str, int, Sequence[int], object]], atol: float, rtol: float) -> None: ...

    def add_reference(self, tensors: Sequence[tuple[str, int, Sequence[int], object]], rule: str) -> None: ...

    def resolve(self, build: object, fetch: object | None) -> Entry:
        """Calls `build(weights, define_only)` and `fetch()` as needed."""

    def describe(self) -> str: ...

    def set_network(self, network: str) -> None: ...

    def set_plan(self, plan: object) -> None: ...

    def build_with_timings(self, backend: object) -> None:
        """
        Calls `backend.attach(bytes) -> bool`, `.build() -> bool` and `.merge(bytes) -> bytes` as needed.
        """

def read_flag(name: str, text: str | os.PathLike) -> bool:
    """
    The meaning of an environment flag's value. Raises ArgumentError for a word that has none.
    """

def select_profile(description: str, shapes: Mapping[str, Sequence[int]]) -> int: ...

class Weights:
    def names(self) -> list[str]: ...

    def contains(self, name: str) -> bool: ...

    def describe(self) -> str: ...

    def get(self, name: str) -> tuple[str, list[int], object]:
        """The dtype's name, the shape, and the bytes as a read-only NumPy array."""

def open_weights(paths: Sequence[str | os.PathLike], variant: str = '') -> Weights: ...
