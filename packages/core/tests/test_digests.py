import hashlib

import numpy as np
import pytest

from tensoracle.core import _native, digest_file

MIB = 1 << 20


@pytest.mark.parametrize("size", [0, 1, 55, 56, 64, MIB - 1, MIB, MIB + 1, 2 * MIB, 5 * MIB + 70000])
def test_the_content_digest_is_the_documented_tree_on_any_number_of_threads(tmp_path, size):
    content = np.random.default_rng(size).bytes(size)
    leaves = b"".join(hashlib.sha256(content[start : start + MIB]).digest() for start in range(0, size, MIB))
    expected = hashlib.sha256(b"tensoracle-tree-1" + size.to_bytes(8, "little") + leaves).hexdigest()
    (tmp_path / "file").write_bytes(content)
    assert {digest_file(tmp_path / "file", threads) for threads in (0, 1, 3)} == {expected}
    assert _native.digest_bytes(content) == expected
