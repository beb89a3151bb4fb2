"""The project's checks. Run them with `uv run nox`; they use the workspace's own environment."""

import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "types", "docs", "sanitize", "threads", "dist", "tests"]

ROOT = Path(__file__).parent
STUB = ROOT / "packages/core/src/tensoracle/core/_native.pyi"
UV = os.environ.get("UV", "uv")
# The oldest that conda-forge's compilers build for.
GLIBC = "2.17"
_FIND_GPU = "import tensoracle.core; tensoracle.core.describe_gpu()"


def _native_sources() -> list[str]:
    patterns = ["*.c", "*.h", "*.cpp", "*.hpp", "*.cu", "*.cuh"]
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", *patterns]
    names = subprocess.run(listing, capture_output=True, text=True, check=True).stdout.splitlines()
    return [
        name
        for name in names
        if Path(name).exists() and not re.search("/tests/(data|abi_1/tensoracle)/", name)
    ]


def _generate_stub(session: nox.Session, destination: Path) -> None:
    session.run("python", "-m", "nanobind.stubgen", "-q", "-m", "tensoracle.core._native", "-o", destination)


def _build_cpp(session: nox.Session, name: str, *options: str) -> Path:
    folder = ROOT / "build" / name
    python = f"-DPython_EXECUTABLE={sys.executable}"
    session.run("cmake", "-S", "cpp", "-B", folder, "-G", "Ninja", python, *options, silent=True)
    session.run("cmake", "--build", folder, silent=True)
    return folder


def _pins() -> list[str]:
    return list(tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["uv"]["constraint-dependencies"])


def _add_workspace(session: nox.Session) -> Path:
    """Lets a session's own environment import all that the workspace has. Returns a file of the pins."""
    (packages,) = Path(session.virtualenv.location).glob("lib/python*/site-packages")
    (packages / "workspace.pth").write_text(
        f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n"
    )
    constraints = Path(session.create_tmp()) / "pins.txt"
    constraints.write_text("\n".join(_pins()))
    return constraints


@nox.session
def lint(session: nox.Session) -> None:
    """Check the Python and C++ sources with ruff and clang-format, and the imports with import-linter."""
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    # With -S, the core's editable install does not hide that `tensoracle` is a namespace package.
    folders = ["packages/runtime/src", "packages/convert/src", sysconfig.get_path("purelib")]
    code = "from importlinter.cli import lint_imports_command; lint_imports_command()"
    session.run("python", "-S", "-c", code, "--no-cache", env={"PYTHONPATH": os.pathsep.join(folders)})
    session.run("clang-format", "--dry-run", "--Werror", *_native_sources(), log=False)


@nox.session(name="format")
def reformat(session: nox.Session) -> None:
    """Format the sources, and regenerate the native module's type stub."""
    _generate_stub(session, STUB)
    session.run("clang-format", "-i", *_native_sources(), log=False)
    session.run("ruff", "format", "-q", ".")
    session.run("ruff", "check", "-q", "--fix", ".")


@nox.session
def types(session: nox.Session) -> None:
    """Run mypy --strict on the source, against a stub that matches the native module."""
    current = Path(session.create_tmp()) / "_native.pyi"
    _generate_stub(session, current)
    if current.read_text() != STUB.read_text():
        session.error("_native.pyi is out of date; run `nox -s format`")
    session.run("mypy")


@nox.session
def tests(session: nox.Session) -> None:
    """Run the Python tests. Those that need a GPU skip without one."""
    session.run("pytest", "-q", "-n", "auto", "-m", "not dist", *session.posargs)


@nox.session(venv_backend="venv", reuse_venv=True)
def torch(session: nox.Session) -> None:
    """Run the tests that need torch. It stays out of the workspace's environment."""
    pinned = {pin.partition("==")[0]: pin for pin in _pins()}
    session.install(pinned["torch"])
    constraints = _add_workspace(session)
    session.install("-c", str(constraints), "onnxscript", "transformers", "peft")
    session.install("-c", str(constraints), "diffusers", "sentence-transformers")
    # timm requires torchvision, whose wheel would bring a CUDA build of torch.
    session.install("--no-deps", pinned["timm"], pinned["torchvision"])
    oracles = ["packages/convert/tests/test_with_torch.py", "packages/compare/tests/test_frameworks.py"]
    oracles += [
        *map(str, Path("packages").glob("*/tests/**/test_torch_*.py")),
        "examples/torch_model",
        "examples/speech",
    ]
    session.run("python", "-c", "import torch")
    session.run("python", "-m", "pytest", "-q", "-n", "2", *oracles, *session.posargs)


@nox.session(venv_backend="venv", reuse_venv=True)
def serving(session: nox.Session) -> None:
    """Test examples/serving, alone and on a local Ray. Ray stays out of the workspace's environment."""
    constraints = _add_workspace(session)
    session.run(UV, "pip", "install", "-q", "-c", constraints, "ray[serve]", external=True)
    # Each of Ray's many processes would otherwise compile its sources anew.
    bytecode = {"PYTHONDONTWRITEBYTECODE": None}
    session.run("python", "-m", "pytest", "-q", "examples/serving", *session.posargs, env=bytecode)


def _test_cpp(session: nox.Session, *options: str) -> None:
    folder = _build_cpp(session, session.name, "-DTENSORACLE_TESTS=ON", "-DTENSORACLE_WERROR=ON", *options)
    session.run("ctest", "--test-dir", folder, "--output-on-failure", "--parallel", "2")


@nox.session
def cpp(session: nox.Session) -> None:
    """Run the core's C and C++ tests on an optimised build."""
    _test_cpp(session, "-DCMAKE_BUILD_TYPE=Release")


@nox.session
def sanitize(session: nox.Session) -> None:
    """Run them under AddressSanitizer and UndefinedBehaviorSanitizer, with C structs grown as a later version's."""
    _test_cpp(session, "-DTENSORACLE_SANITIZE=ON", "-DTENSORACLE_GROW_STRUCTS=ON")


@nox.session
def threads(session: nox.Session) -> None:
    """Run them under ThreadSanitizer."""
    _test_cpp(session, "-DTENSORACLE_SANITIZE_THREADS=ON")


@nox.session
def dist(session: nox.Session) -> None:
    """Build the wheels, and use each from a clean environment."""
    session.run("pytest", "-q", "-m", "dist", *session.posargs)


@nox.session(
    venv_backend="micromamba", python=["3.11", "3.12"], venv_params=["-c", "conda-forge"], reuse_venv=True
)
def wheels(session: nox.Session) -> None:
    """Make a release in dist/, which installs with no compiler. The core's wheel for 3.12 serves later Pythons too."""
    machine, release = platform.machine(), ROOT / "dist"
    target = {"x86_64": "64"}.get(machine, machine)
    session.conda_install(
        f"gxx_linux-{target}=13", f"sysroot_linux-{target}={GLIBC}", "pip", channel="conda-forge"
    )
    session.install("auditwheel", "abi3audit", "patchelf", "wheel")
    compilers = {
        "CC": f"{session.bin}/{machine}-conda-linux-gnu-gcc",
        "CXX": f"{session.bin}/{machine}-conda-linux-gnu-g++",
        # Old systems have an old libstdc++. No C++ type or exception crosses the library's C ABI.
        "LDFLAGS": "-static-libstdc++ -Wl,--exclude-libs,ALL",
    }
    with tempfile.TemporaryDirectory() as folder:
        build = [UV, "build", "--all-packages", "--python", f"{session.bin}/python", "--out-dir", folder]
        session.run(*build, env=compilers, external=True, silent=True)
        (core,) = Path(folder).glob("tensoracle_core-*.whl")
        # The compiler adds its own folder to each run path, where anyone on a user's machine could plant a library.
        session.run("wheel", "unpack", core, "--dest", f"{folder}/core", silent=True)
        (unpacked,) = Path(folder, "core").iterdir()
        session.run("patchelf", "--remove-rpath", *unpacked.rglob("libtensoracle.so*"))
        session.run("patchelf", "--set-rpath", "$ORIGIN/lib", *unpacked.rglob("_native*.so"))
        session.run("wheel", "pack", unpacked, "--dest-dir", folder, silent=True)
        policy = f"manylinux_{GLIBC.replace('.', '_')}_{machine}"
        session.run("auditwheel", "repair", "--plat", policy, "--only-plat", "--wheel-dir", release, core)
        if "abi3" in core.name:
            session.run("abi3audit", "--strict", core)
        for wheel in Path(folder).glob("*-none-any.whl"):
            shutil.copy(wheel, release)
    variables = {"TEST_RELEASE_FOLDER": str(release), "TEST_RELEASE_PYTHON": f"{session.bin}/python"}
    session.run(sys.executable, "-m", "pytest", "-q", "tests/test_release.py", env=variables, external=True)


@nox.session
def gpu(session: nox.Session) -> None:
    """Run the tests that need a GPU, and fail if there is none."""
    session.run("python", "-c", _FIND_GPU)
    session.run("pytest", "-m", "gpu", *session.posargs)


@nox.session
def operators(session: nox.Session) -> None:
    """Run the onnx package's operator tests on the GPU, and list those that are not right with their causes."""
    session.run("python", "-c", _FIND_GPU)
    session.run("python", "tests/operators/run_operators.py", *session.posargs)


@nox.session
def torch_operators(session: nox.Session) -> None:
    """Run PyTorch's operator tests (op_db) on the GPU, and fail if an engine answers one wrongly."""
    session.run("python", "-c", _FIND_GPU)
    needs = ["--with", "torch", "--with", "onnxscript", "--with", "expecttest"]
    session.run(UV, "run", *needs, "tests/operators/run_torch_operators.py", *session.posargs)


@nox.session
def model_types(session: nox.Session) -> None:
    """Take a tiny model of each type of transformers and timm through from_torch, and list those that fail."""
    needs = [part for name in ("torch", "onnxscript", "transformers", "timm") for part in ("--with", name)]
    session.run(UV, "run", *needs, "tests/model_types/run_model_types.py", *session.posargs)


@nox.session
def soak(session: nox.Session) -> None:
    """Have threads open, run, close, drop and interrupt at random on the GPU, for 300 seconds or those given."""
    session.run("python", "-c", _FIND_GPU)
    script = "packages/runtime/tests/lifetime_scenarios.py"
    session.run(UV, "run", "--with", "torch", script, *(session.posargs or ["300"]))


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into site/, strictly. Its Python runs with the tests."""
    session.run("mkdocs", "build", "--strict", "--quiet")


@nox.session
def bench(session: nox.Session) -> None:
    """Measure the runtime. On a GPU it brings in torch and Polygraphy; without one it measures hashing."""
    on_gpu = session.run("python", "-c", _FIND_GPU, silent=True, success_codes=[0, 1]) == ""
    contenders = ["--with", "torch", "--with", "polygraphy"] if on_gpu else []
    session.run(UV, "run", *contenders, "packages/runtime/benchmarks/bench_runtime.py", *session.posargs)


@nox.session
def fuzz(session: nox.Session) -> None:
    """Run each libFuzzer target for a minute, or with the flags given. Needs clang."""
    folder = _build_cpp(
        session, "fuzz", "-DCMAKE_C_COMPILER=clang", "-DCMAKE_CXX_COMPILER=clang++", "-DTENSORACLE_FUZZ=ON"
    )
    seeds = ["packages/core/tests/data", "packages/bundle/tests/data"]
    for source in sorted(Path("cpp/fuzz").glob("*.cpp")):
        corpus = folder / "corpus" / source.stem
        corpus.mkdir(parents=True, exist_ok=True)
        flags = [f"-artifact_prefix={corpus}-", *(session.posargs or ["-max_total_time=60"])]
        session.run(folder / "fuzz" / f"fuzz_{source.stem}", corpus, *seeds, *flags)


@nox.session
def pins(session: nox.Session) -> None:
    """Move the pins in pyproject.toml to the newest versions that resolve, except those marked `held`."""
    path = ROOT / "pyproject.toml"
    block = re.compile(r"(?<=constraint-dependencies = \[\n).*?(?=^\])", re.S | re.M)
    original = path.read_text()
    held = [line for line in block.findall(original)[0].splitlines(keepends=True) if "# held" in line]
    try:
        path.write_text(block.sub(lambda _: "".join(held), original))
        session.run(UV, "lock", *(session.posargs or ["--upgrade"]))
    finally:
        path.write_text(original)
    packages = tomllib.loads((ROOT / "uv.lock").read_text())["package"]
    names = [package["name"] for package in packages]
    lines = list(held)
    for package in packages:
        name = package["name"]
        if "registry" not in package["source"] or any(f'"{name}==' in line for line in held):
            continue
        # A package that resolves differently for each Python gets one pin for each.
        markers = package.get("resolution-markers", []) if names.count(name) > 1 else []
        condition = "; " + " or ".join(f"({marker})" for marker in markers) if markers else ""
        lines.append(f'    "{name}=={package["version"]}{condition}",\n')
    path.write_text(block.sub(lambda _: "".join(lines), original))
