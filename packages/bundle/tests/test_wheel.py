import stat
import warnings
import zipfile
from pathlib import Path

import pytest

from tensoracle.bundle import (
    BundleError,
    CorruptCubinError,
    MissingCubinError,
    PluginBundleMismatchError,
    inspect_bundle,
    inspect_wheel,
    load_wheel,
)
from tensoracle.bundle.command import main
from tensoracle.core import MissingFileError

STORED = Path(__file__).parent / "data/bundle_v1"
MEMBERS = {f"model/bundle/{path.name}": path.read_bytes() for path in sorted(STORED.iterdir())}
CUBIN = next(name for name in MEMBERS if name.endswith(".cubin"))


@pytest.fixture
def wheel(tmp_path):
    def write(members=MEMBERS, *more, compression=zipfile.ZIP_DEFLATED):
        path = tmp_path / "model-1.0-py3-none-any.whl"
        with zipfile.ZipFile(path, "w", compression) as archive, warnings.catch_warnings(action="ignore"):
            for name, content in [*members.items(), *more]:
                archive.writestr(name, content)
        return path

    return write


def test_a_wheel_has_its_folders_digest_and_is_not_unpacked(wheel, plugin, tmp_path):
    path = wheel(MEMBERS, ("model/", b""), ("model/libplugin.so", plugin.read_bytes()))
    for name in (None, "libplugin.so", "model/libplugin.so", Path("model/libplugin.so")):
        assert inspect_wheel(path, plugin=name) == inspect_bundle(STORED)
    assert list(tmp_path.iterdir()) == [path]
    assert list(load_wheel(path)) == ["scale"]
    assert main(["inspect", str(path), "--plugin", "libplugin.so"]) == 0


def test_the_plugin_member_is_checked(wheel, plugin):
    patched = plugin.read_bytes().replace(MEMBERS[CUBIN], MEMBERS[CUBIN][::-1])
    path = wheel(MEMBERS, ("model/libplugin.so", patched))
    with pytest.raises(PluginBundleMismatchError, match="changed copy"):
        inspect_wheel(path, "libplugin.so")
    with pytest.raises(PluginBundleMismatchError, match=r"no member 'libother\.so'.*'model/libplugin\.so'"):
        inspect_wheel(path, "libother.so")


def test_missing_changed_and_oversized_cubins_are_found(wheel):
    with pytest.raises(MissingCubinError):
        inspect_wheel(wheel({name: content for name, content in MEMBERS.items() if name != CUBIN}))
    with pytest.raises(CorruptCubinError, match="SHA-256"):
        inspect_wheel(wheel(MEMBERS | {CUBIN: MEMBERS[CUBIN][::-1]}))
    with pytest.raises(CorruptCubinError, match="at most"):
        inspect_wheel(wheel(MEMBERS | {CUBIN: bytes(1 << 20)}))
    with pytest.raises(BundleError, match="at most"):
        inspect_wheel(wheel(MEMBERS | {"model/bundle/bundle.json": bytes(17 << 20)}))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("../outside", "leaves it"),
        ("/absolute", "leaves it"),
        ("model\\..\\x", "leaves it"),
        (CUBIN, "twice"),
        (CUBIN.replace("/", "/./", 1), "twice"),
    ],
)
def test_members_that_would_unpack_elsewhere_or_twice_are_refused(wheel, name, message):
    with pytest.raises(BundleError, match=message):
        inspect_wheel(wheel(MEMBERS, (name, b"x")))


def test_a_link_is_refused(wheel):
    link = zipfile.ZipInfo(CUBIN)
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    with pytest.raises(BundleError, match="is a link"):
        inspect_wheel(wheel({link if name == CUBIN else name: content for name, content in MEMBERS.items()}))


def test_one_of_several_bundles_is_chosen_by_its_root(wheel):
    path = wheel(MEMBERS, ("other/bundle.json", b"{}"))
    with pytest.raises(BundleError, match="bundles at 'model/bundle', 'other'"):
        inspect_wheel(path)
    assert inspect_wheel(path, root="model/bundle/") == inspect_bundle(STORED)


def test_a_damaged_archive_is_explained(wheel, tmp_path):
    path = wheel(compression=zipfile.ZIP_STORED)
    path.write_bytes(path.read_bytes().replace(MEMBERS[CUBIN], MEMBERS[CUBIN][::-1]))
    with pytest.raises(CorruptCubinError, match="cannot be unpacked"):
        inspect_wheel(path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(BundleError, match="not a wheel"):
        inspect_wheel(path)
    with pytest.raises(BundleError, match="other than deflate"):
        inspect_wheel(wheel(compression=zipfile.ZIP_BZIP2))
    with pytest.raises(BundleError, match="holds no bundle"):
        inspect_wheel(wheel({"model/__init__.py": b""}))
    with pytest.raises(MissingFileError):
        inspect_wheel(tmp_path / "absent.whl")
