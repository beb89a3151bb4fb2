import hashlib
import os
import resource
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensoracle.bundle import BundleError, CubinArchitectureError, inspect_bundle, load_bundle
from tensoracle.core import ArgumentError, FileError, MissingFileError
from tensoracle.producer import (
    DEFAULT_TARGETS,
    CompileError,
    KernelSpec,
    RegisterSpillWarning,
    build,
    compile_bundle,
)


def test_the_manifest_records_what_was_built_from_what(shop):
    header = shop.write("include/factor.h", "#define FACTOR (BASE + ON)\n")
    fields = {"defines": {"ON": True, "BASE": 2, "BARE": None}, "options": ["--use_fast_math"]}
    spec = shop.spec(
        "#include <factor.h>\n", include_dirs=[header.parent], dynamic_shared_memory=64, **fields
    )
    result = compile_bundle([spec], shop.root)
    bundle = load_bundle(shop.root)
    assert result.digest == bundle.digest
    assert bundle.manifest["compiler"]["nvrtc"].startswith("13.")
    assert [cubin["architecture"] for cubin in shop.cubins()] == list(DEFAULT_TARGETS)
    assert shop.files().keys() == {"bundle.json", "bundle.cpp", *result.compiled}
    cubin = shop.cubins()[0]
    assert cubin["options"] == ["-DBARE", "-DBASE=2", "-DON=1", "--use_fast_math"]
    assert cubin["sources"] == {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in (spec.source, header)
    }
    assert cubin["sha256"] == hashlib.sha256(shop.files()[cubin["file"]]).hexdigest()
    assert cubin["dynamic_shared_memory"] == 64


def test_templates_and_namespaces_are_named_in_cpp(shop):
    source = shop.write(
        "k.cu", "namespace ops { template <class T, int N> __global__ void fill(T* y) { *y = N; } }"
    )
    shop.build(KernelSpec("fill", source, {"y": "*fp64"}, symbol="ops::fill<double, 3>"))
    assert shop.cubins()[0]["symbol"] == "_ZN3ops4fillIdLi3EEEvPT_"


@pytest.mark.parametrize("header", ["cuda_fp16.h", "mma.h", "cooperative_groups.h", "cuda/std/cstdint"])
def test_cudas_headers_are_there(shop, header):
    assert len(shop.build(shop.spec(f"#include <{header}>\n#define FACTOR 2\n")).compiled) == 1


def test_the_same_inputs_give_the_same_bytes_in_any_folder(shop, other_shop, monkeypatch):
    for place, jobs in ((shop, 1), (other_shop, 4)):
        place.write("shared/where.h", "namespace { __device__ float where(int i) { return __FILE__[i]; } }\n")
        prelude = (
            '#include "../shared/where.h"\nstatic __device__ int bias;\n#define FACTOR where(n + ++bias)\n'
        )
        spec = place.spec(prelude, options=["-lineinfo"])
        monkeypatch.chdir(place.folder)
        place.build(spec, ["sm80", "sm100"], ptx=True, jobs=jobs)
    assert shop.files() == other_shop.files()
    assert not any(os.fsencode(shop.folder) in content for content in shop.files().values())


def test_targets_compile_at_the_same_time(shop, monkeypatch):
    together, real = threading.Barrier(2, timeout=30), build.compile_kernel
    monkeypatch.setattr(build, "compile_kernel", lambda *arguments: (together.wait(), real(*arguments))[1])
    assert len(shop.build(shop.spec(), "sm80,sm90", jobs=2).compiled) == 2


def test_only_what_changed_is_compiled_again(shop):
    shop.write("src/outer.h", '#pragma once\n#include "detail/inner.h"\n')
    inner = shop.write(
        "src/detail/inner.h", '#pragma once\n#include "../outer.h"\nconstexpr int FACTOR = 2;\n'
    )
    prelude = '#include "outer.h"\n#include "detail/inner.h"\n'

    def counts(targets="sm80,sm90", force=False, **fields):
        result = shop.build(shop.spec(prelude, **fields), targets, force=force)
        assert len(shop.files()) == 2 + len(shop.cubins())
        return len(result.compiled), len(result.reused)

    assert counts() == (2, 0)
    before = shop.files(), {path: path.stat().st_mtime_ns for path in shop.root.iterdir()}
    assert counts() == (0, 2)
    assert counts(force=True) == (2, 0)
    assert before == (shop.files(), {path: path.stat().st_mtime_ns for path in shop.root.iterdir()})
    assert counts("sm80,sm86,sm90") == (1, 2)
    assert counts(divisible_by={"n": 4}) == (0, 2)
    (shop.root / shop.cubins()[0]["file"]).write_bytes(b"damaged")
    assert counts(divisible_by={"n": 4}) == (1, 1)
    (shop.root / "bundle.json").write_text("damaged")
    assert counts() == (2, 0)
    inner.write_text(inner.read_text().replace("2", "3"))
    assert counts() == (2, 0)
    assert counts(defines={"X": 1}) == (2, 0)
    assert counts(defines={"X": 1}, options=["--fmad=false"]) == (2, 0)


def test_headers_with_one_name_are_told_apart(shop):
    shop.write("src/value.h", "constexpr int near = 2;\n")
    shop.write("include/value.h", "constexpr int far = 3;\n")
    shop.write("include/library.h", '#include "value.h"\n')
    prelude = '#include "value.h"\n#include <library.h>\nstatic_assert(near * far == 6);\n#define FACTOR 2\n'
    shop.build(shop.spec(prelude, include_dirs=[shop.folder / "include"]))
    assert len(shop.cubins()[0]["sources"]) == 4


@pytest.mark.parametrize(
    "directive", ["#include HEADER", '#if __has_include("factor.h")\n#include "factor.h"\n#endif']
)
def test_a_header_named_indirectly_is_never_stale(shop, directive, monkeypatch):
    monkeypatch.chdir(shop.write("src/factor.h", "").parent)
    codes = set()
    for factor in (2, 3):
        shop.write("src/factor.h", f"#define FACTOR {factor}\n")
        shop.build(shop.spec(f"{directive}\n", defines={"HEADER": '"factor.h"'}))
        assert "factor.h" in shop.cubins()[0]["sources"]
        codes.add(shop.cubins()[0]["sha256"])
    assert len(codes) == 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
def test_sources_saved_on_windows_give_the_same_cubin(shop, encoding):
    shop.write("src/factor.h", "#define FACTOR 2\n")
    spec = shop.spec('#include "factor.h" // é\n')
    plain = shop.build(spec).compiled
    spec.source.write_bytes(spec.source.read_text().replace("\n", "\r\n").encode(encoding))
    assert shop.build(spec).compiled == plain


def test_a_compile_error_shows_file_and_line_and_leaves_the_bundle_whole(shop):
    header = shop.write("src/factor.h", "#define FACTOR 2\n")
    spec = shop.spec('#include "factor.h"\n')
    shop.build(spec, "sm80,sm90")
    before = shop.files()
    header.write_text(
        "#define FACTOR 3\n#if __CUDA_ARCH__ == 900\nconstexpr int x = undefined_name;\n#endif\n"
    )
    with pytest.raises(CompileError, match=f'(?s)for sm90:\n{header}:3: error.*"undefined_name"'):
        shop.build(spec, "sm80,sm90")
    assert shop.files() == before


def test_a_failed_write_leaves_the_bundle_whole(shop):
    digest = shop.build(shop.spec()).digest
    spec, limits = shop.spec("#define FACTOR 3\n"), resource.getrlimit(resource.RLIMIT_FSIZE)
    # The cubin fits, and bundle.cpp does not.
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 * shop.cubins()[0]["size"], limits[1]))
    try:
        with pytest.raises(FileError, match="cannot write the bundle"):
            shop.build(spec)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert inspect_bundle(shop.root) == digest


def test_builds_that_overlap_leave_one_whole_bundle(shop):
    specs = [shop.spec("", defines={"FACTOR": factor}) for factor in range(4)]
    with ThreadPoolExecutor(4) as pool:
        digests = [result.digest for result in pool.map(shop.build, specs)]
    assert inspect_bundle(shop.root) in digests
    assert len(shop.files()) == 3


def test_other_files_in_the_folder_are_never_lost(shop):
    theirs = shop.write("bundle/bundle.cpp", "int main() {}")
    with pytest.raises(ArgumentError, match="not written by the producer"):
        shop.build(shop.spec())
    theirs.rename(shop.root / "mine.cubin")
    shop.build(shop.spec())
    assert shop.files()["mine.cubin"] == b"int main() {}"


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"signature": {"y": "*fp32"}}, ArgumentError, "1 arguments are declared, and the code takes 2"),
        (
            {"signature": {"y": "*fp32", "n": "i64"}},
            ArgumentError,
            r"'n' is declared i64 \(8 bytes at offset 8\)",
        ),
        ({"signature": {"n": "i32", "y": "*fp32"}}, ArgumentError, "the code takes 8 bytes at offset 0"),
        ({"signature": {"y": "*fp32", "n": "fp32"}}, ArgumentError, "the code takes an integer"),
        ({"symbol": "scael"}, CompileError, "the kernel's name: .*scael"),
        ({"options": ["--no-such-option"]}, CompileError, "no-such-option"),
        ({"prelude": '#include "absent.h"\n'}, CompileError, r"scale\.cu:1: .*absent\.h"),
        ({"prelude": "\0"}, ArgumentError, "not CUDA C"),
        ({"source": "absent.cu"}, MissingFileError, r"no file 'absent\.cu'"),
        ({"include_dirs": ["absent"]}, MissingFileError, "no include folder"),
        ({"targets": ["sm35"]}, ArgumentError, "has no target sm35; it has sm75"),
        ({"targets": ["sm80a"]}, ArgumentError, "has no target sm80a"),
    ],
)
def test_a_spec_that_does_not_fit_its_source_writes_nothing(shop, fields, error, message):
    with pytest.raises(error, match=message) as raised:
        shop.build(shop.spec(**fields))
    assert isinstance(raised.value, ValueError)
    assert not shop.root.exists()


def test_variants_need_one_signature_and_different_rules(shop):
    with pytest.raises(BundleError, match="twice for sm80 with the same rules"):
        shop.build([shop.spec(), shop.spec(variant="again")])
    with pytest.raises(BundleError, match="two signatures"):
        shop.build([shop.spec(), shop.spec(signature={"y": "*i32", "n": "i32"}, divisible_by={"y": 16})])


def test_each_gpu_gets_the_best_code_that_it_can_run(shop):
    special = shop.spec(divisible_by={"y": 16}, targets=["sm90a"])
    shop.build([shop.spec(), special], ["8.6", "sm_80", 87, "sm90", "sm90a", "sm100f", "sm120a"], ptx="sm100")
    scale = load_bundle(shop.root)["scale"]
    expected = {
        80: "sm80",
        87: "sm87",
        89: "sm86",
        90: "sm90a",
        103: "sm100f",
        120: "sm120a",
        121: "compute100",
    }
    assert {gpu: scale.select(4, 1, compute_capability=gpu)["architecture"] for gpu in expected} == expected
    assert [scale.select(16, 1, compute_capability=gpu)["variant"] for gpu in (80, 90)] == ["generic", "y16"]
    with pytest.raises(CubinArchitectureError):
        scale.select(4, 1, compute_capability=75)


def test_ready_made_code_stands_in_for_a_source(shop, other_shop):
    made = shop.build(shop.spec(), "sm80,sm90a", ptx=True).compiled
    other_shop.build([shop.spec(source=shop.root / name) for name in made])
    fields = ("file", "architecture", "registers", "sha256")
    assert [[c[f] for f in fields] for c in other_shop.cubins()] == [
        [c[f] for f in fields] for c in shop.cubins()
    ]
    with pytest.raises(ValueError, match="declared i64"):
        other_shop.build(shop.spec(source=shop.root / made[0], signature={"y": "*fp32", "n": "i64"}))
    with pytest.raises(ValueError, match="has no kernel 'other'; it has 'scale'"):
        other_shop.build(shop.spec(source=shop.root / made[0], name="other"))


def test_spills_are_reported_on_every_build(shop):
    crowded = """extern "C" __global__ void crowded(volatile float* y) {
      float kept[60];
      #pragma unroll
      for (int i = 0; i < 60; ++i) kept[i] = y[i];
      #pragma unroll
      for (int i = 0; i < 60; ++i) y[59 - i] = kept[i];
    }\n#define FACTOR 2\n"""
    roomy = shop.spec(crowded, options=["--maxrregcount=24"])
    spec = KernelSpec("crowded", roomy.source, {"y": "*fp32"}, options=roomy.options)
    for compiled in (2, 0):
        with pytest.warns(RegisterSpillWarning, match=r"'crowded' \(generic, sm80\) spills [1-9]\d+ bytes"):
            result = shop.build([spec, roomy])
        assert (len(result.compiled), len(result.spills)) == (compiled, 1)
