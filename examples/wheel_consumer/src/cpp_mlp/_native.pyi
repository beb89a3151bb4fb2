from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

class Entry:
    path: Path
    key: str
    built: bool
    reason: str

class Model:
    def __init__(self, weights: str | PathLike[str], width: int) -> None: ...
    @property
    def entry(self) -> Entry: ...
    def infer(self, x: NDArray[np.float32]) -> NDArray[np.float32]: ...
    def enqueue(self, x: int, y: int, rows: int, stream: int) -> None: ...

def build(weights: str | PathLike[str], width: int) -> Entry: ...
