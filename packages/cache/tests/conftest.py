import importlib.util
import json
import logging
import os
import socket
import struct
import subprocess
import sys
import time
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest

from tensoracle.cache import Cache
from tensoracle.cache.command import main
from tensoracle.core import _native

WORKER = Path(__file__).with_name("worker.py")


@pytest.fixture(scope="session")
def worker():
    pytest.importorskip("tensorrt_rtx", reason="building with no GPU needs TensorRT-RTX")
    spec = importlib.util.spec_from_file_location("cache_test_worker", WORKER)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def cache(private_cache):
    return Cache(private_cache)


@pytest.fixture
def age():
    def set_age(*paths, days):
        for path in paths:
            os.utime(path, (time.time() - days * 86400,) * 2, follow_symlinks=False)

    return set_age


@pytest.fixture
def build(worker, age):
    """Builds a real engine that was last used `days` ago."""

    def build_aged(name, days=0, **options):
        entry = worker.build(name, **options)
        age(entry.path, days=days)
        return entry

    return build_aged


@pytest.fixture
def plugin_entry(private_cache):
    """An entry that lists a plugin library. TensorRT-RTX holds no plugins, so the core is given the plan."""

    def save(name, library, cache_dir=private_cache):
        backend = {"name": "tensorrt_rtx", "version": "1.6.1.120"}
        declared = {"name": name, "graph_version": "1", "backend": backend, "plugins": [str(library)]}
        request = _native.Request(json.dumps(declared | {"cache_dir": str(cache_dir)}))
        tensors = [{"name": n, "input": n == "x", "dtype": "float32", "shape": [1]} for n in "xy"]

        def deliver(weights, define_only):
            request.set_network(json.dumps({"tensors": tensors}))
            request.set_plan(b"never loaded")

        facts = json.loads(request.resolve(deliver, None).describe())
        return SimpleNamespace(key=facts["key"], path=Path(facts["path"]))

    return save


@pytest.fixture
def side_file():
    """Writes a side file, which otherwise takes a GPU, from the format's description."""

    def write(entry, kind="kernels", data=b"kernels", *, tag="0123456789abcdef", folder=None, **facts):
        header = json.dumps(
            {"kind": kind, "key": entry.key, "sections": {"data": [0, len(data)]}} | facts
        ).encode()
        prefix = struct.pack("<8sIIIIQ", b"\x89TORCL\r\n", 1, 0, len(header), 1, len(data))
        head = bytearray((prefix + header + struct.pack("<I", _native.crc32c(data))).ljust(4096, b"\0"))
        head[12:16] = struct.pack("<I", _native.crc32c(head))
        path = (folder or entry.path.parent) / f"{entry.path.stem}.{tag}.{kind}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(head + data)
        return path

    return write


@pytest.fixture
def verdict(side_file):
    def write(entry, passed, *, offset=0, **options):
        checksum = struct.unpack_from("<I", entry.path.read_bytes(), 12)[0] + offset
        return side_file(
            entry, "check", b"why", passed=passed, engine_checksum=checksum, gpu="Test GPU", **options
        )

    return write


@pytest.fixture
def flip():
    def flip_bit(path, offset):
        content = bytearray(path.read_bytes())
        content[offset] ^= 1
        path.write_bytes(content)

    return flip_bit


@pytest.fixture
def snapshot():
    """Every name, content and modification time under a folder."""

    def take(folder):
        return {
            path: (path.lstat().st_mtime_ns, path.is_file() and path.read_bytes())
            for path in (folder, *folder.rglob("*"))
        }

    return take


@pytest.fixture
def run(capsys):
    """Runs the command in this process."""

    def run_command(*arguments):
        capsys.readouterr()
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err, json=lambda: json.loads(out))

    return run_command


@pytest.fixture
def start():
    """Starts a role of worker.py, and waits for the line that `until` gives."""
    started = []

    def start_worker(*arguments, until=None, **environment):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, WORKER, *arguments]
        process = subprocess.Popen(command, text=True, env=os.environ | environment, **pipes)
        started.append(process)
        if until:
            assert process.stdout.readline() == until + "\n", process.communicate()[1]
        return process

    yield start_worker
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def refusing_endpoint(monkeypatch):
    """S3 is a port of this test's own, which refuses connections until it listens. No real account is in reach."""
    fsspec = pytest.importorskip("fsspec")
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(fsspec.config, "conf", {})
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        settings = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{reserved.getsockname()[1]}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        yield reserved


@pytest.fixture(scope="module")
def s3_server():
    pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def s3(s3_server, refusing_endpoint, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server)
    fs = pytest.importorskip("fsspec").filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
    bucket = uuid.uuid4().hex
    fs.mkdir(bucket)
    return SimpleNamespace(fs=fs, bucket=bucket, root=f"{bucket}/team", url=f"s3://{bucket}/team")


@pytest.fixture
def folder(tmp_path):
    return SimpleNamespace(
        fs=pytest.importorskip("fsspec").filesystem("file"),
        root=str(tmp_path / "shared"),
        url=str(tmp_path / "shared"),
    )


@pytest.fixture(params=["s3", "folder"])
def store(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def other(tmp_path):
    return Cache(tmp_path / "other")


@pytest.fixture
def warnings(caplog):
    return lambda: [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
