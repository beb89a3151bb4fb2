"""Shipping while things go wrong: damage, prunes, mistyped places, and servers that misbehave."""

import http.client
import http.server
import os
import resource
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from tensoracle.cache import Cache, Remote, RemoteError, remote_files
from tensoracle.cache.parcel import OutgoingFile
from tensoracle.core import ArgumentError, CacheMissError

VERSION_1 = Path(__file__).parent / "data" / "version_1.toa"
pytestmark = pytest.mark.usefixtures("refusing_endpoint")


@pytest.fixture
def entries(plugin_entry, tmp_path):
    """Saves entries that have the same plugin library."""
    library = tmp_path / "library.so"
    library.write_bytes(b"a library")
    return lambda *names, **options: [plugin_entry(name, library, **options) for name in names]


@pytest.fixture
def serve(monkeypatch):
    """Makes S3's endpoint a server on loopback whose `answer(request)` gives a status, headers and a body."""
    servers = []

    def start(answer):
        class Handler(http.server.BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def respond(self):
                self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, headers, body = answer(self)
                self.send_response_only(status)
                for name, value in ({"Content-Length": len(body)} | headers).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else body)

            do_GET = do_HEAD = do_PUT = do_POST = respond

        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        servers.append(server)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        return os.environ["AWS_ENDPOINT_URL"]

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def forward(s3, s3_server):
    """Passes a request on to moto's server."""

    def answer(request, query=""):
        connection = http.client.HTTPConnection(s3_server.removeprefix("http://"))
        headers = {name: value for name, value in request.headers.items() if name not in ("Expect", "Host")}
        connection.request(request.command, request.path + query, request.body, headers)
        with connection.getresponse() as response:
            return response.status, dict(response.headers), response.read()

    return answer


@pytest.mark.parametrize("damage", ["cut", "flipped", "longer"])
def test_a_push_mends_every_kind_of_damaged_file(store, cache, other, warnings, damage):
    cache.import_archive(VERSION_1)
    remote = Remote(store.url)
    remote.push(cache)
    sound = {path: store.fs.cat_file(path) for path in store.fs.find(store.root)}
    for path, data in sound.items():
        damaged = {"cut": data[:-1], "flipped": data[:-1] + bytes([data[-1] ^ 1]), "longer": data + b"\0"}
        store.fs.pipe_file(path, damaged[damage])
    assert remote.push(cache)[0].size == sum(map(len, sound.values()))
    assert {path: store.fs.cat_file(path) for path in store.fs.find(store.root)} == sound
    assert {Path(path).suffix for path in sound} == {".engine", ".kernels", ".so"}
    assert all("replacing it" in warning for warning in warnings())


def test_another_sound_build_of_the_same_key_is_left_alone(store, cache, other, build):
    ours, theirs = build("bert"), build("bert", cache_dir=other.path)
    assert ours.path.read_bytes() != theirs.path.read_bytes()
    Remote(store.url).push(other)
    assert Remote(store.url).push(cache)[0].size == 0


def test_a_copy_that_s3_vouches_for_is_not_downloaded(s3, cache, plugin_entry, tmp_path, monkeypatch):
    (tmp_path / "large.so").write_bytes(bytes(17 << 20))
    plugin_entry("large", tmp_path / "large.so")
    Remote(s3.url).push(cache)
    monkeypatch.delattr(remote_files.RemoteFiles, "download")
    assert Remote(s3.url).push(cache)[0].size == 0


def test_a_pull_from_a_place_that_is_not_there_fails(store, run, tmp_path):
    result = run("pull", "--all", "--remote", store.url)
    assert (result.code, "does not exist" in result.err) == (1, True)
    assert run("pull", "--all", "--remote", store.url.rpartition("/")[0]).code == 0


@pytest.mark.parametrize(
    "page", [b"<html><body>Sign in</body></html>", b"<!DOCTYPE html><p><a href='in'>Go</a>"]
)
@pytest.mark.parametrize("protocol", ["s3", "http"])
def test_a_web_page_is_no_remote(serve, cache, entries, page, protocol):
    pytest.importorskip("s3fs")
    address = serve(lambda request: (200, {"Content-Type": "text/html"}, page))
    remote = Remote("s3://bucket/team" if protocol == "s3" else address)
    entries("a")
    for action in (remote.pull, remote.push):
        with pytest.raises(RemoteError, match="web page"):
            action(cache)


@pytest.mark.parametrize("spell", ["file://{}", "file://localhost{}", "file:{}", "FILE://{}/"])
def test_a_file_url_is_decoded(cache, entries, tmp_path, spell):
    (entry,), folder = entries("a"), tmp_path / "my share #1 100% é"
    Remote(spell.format(folder.as_uri().removeprefix("file://"))).push(cache)
    assert [found.key for found in Cache(folder).entries()] == [entry.key]


def test_a_file_url_of_another_host_is_refused():
    with pytest.raises(ArgumentError, match="another host"):
        Remote("file://mnt/share")


@pytest.mark.parametrize("status", [500, 503])
def test_s3s_passing_failures_are_retried(s3, serve, forward, cache, other, entries, status):
    failures = {}

    def answer(request):
        count = failures[request.command] = failures.get(request.command, 0) + 1
        return (status, {}, b"") if count <= 3 else forward(request)

    serve(answer)
    (entry,) = entries("a")
    Remote(s3.url).push(cache)
    assert [pulled.key for pulled in Remote(s3.url).pull(other)] == [entry.key]
    assert min(failures[method] for method in ("HEAD", "PUT", "GET")) > 3


def test_a_failure_that_lasts_ends_with_the_time_limit(serve):
    pytest.importorskip("s3fs")
    serve(lambda request: (500, {}, b""))
    with pytest.raises(RemoteError, match=r"Internal Server Error|did not answer"):
        Remote("s3://bucket/team", timeout=0.5).entries()


def test_each_page_of_a_listing_has_the_time_limit_to_itself(s3, serve, forward, cache, entries, monkeypatch):
    entries(*"abcde")
    Remote(s3.url).push(cache)
    seen = SimpleNamespace(waits=0, pages=[])
    call = remote_files.RemoteFiles._call

    def counted(self, request):
        seen.waits += 1
        return call(self, request)

    def answer(request):
        if "list-type" not in request.path:
            return forward(request)
        seen.pages.append(seen.waits)
        return forward(request, "&max-keys=2")

    monkeypatch.setattr(remote_files.RemoteFiles, "_call", counted)
    serve(answer)
    assert [entry.name for entry in Remote(s3.url).entries()] == list("abcde")
    assert len(set(seen.pages)) == len(seen.pages) == 3


@pytest.mark.parametrize("moment", ["listed", "verified", "under way"])
@pytest.mark.parametrize("action", ["export", "push"])
def test_an_entry_that_is_pruned_meanwhile_is_skipped(
    cache, other, folder, entries, side_file, warnings, tmp_path, monkeypatch, moment, action
):
    kept, pruned = entries("a", "b")
    kernels = side_file(pruned)
    owner, name = {
        "listed": (Cache, "entries"),
        "verified": (Cache, "_parcels"),
        "under way": (remote_files.RemoteFiles, "upload") if action == "push" else (os, "fchmod"),
    }[moment]
    original = getattr(owner, name)

    def then_prune(*arguments):
        result = original(*arguments)
        for path in (pruned.path, kernels):
            path.unlink(missing_ok=True)
        return result

    archive = tmp_path / "out.toa"
    archive.touch()
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, then_prune)
        if action == "export":
            assert cache.export_archive(archive) == other.import_archive(archive) == [kept.key]
        else:
            assert [one.key for one in Remote(folder.url).push(cache)] == [kept.key]
    assert warnings() == [f"engine 'b' ({pruned.key[:12]}) was removed from the cache meanwhile; skipped"]


def test_an_export_with_nothing_left_writes_nothing(cache, entries, tmp_path, monkeypatch):
    (entry,) = entries("a")
    original = OutgoingFile.open
    monkeypatch.setattr(OutgoingFile, "open", lambda self: entry.path.unlink(True) or original(self))
    with pytest.raises(CacheMissError, match="no entries to export"):
        cache.export_archive(tmp_path / "out.toa")
    assert not (tmp_path / "out.toa").exists()


def test_more_entries_than_descriptors(cache, other, folder, entries, tmp_path):
    count = len(entries(*(f"n{number}" for number in range(210))))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 50, limits[1]))
    try:
        assert len(cache.export_archive(tmp_path / "all.toa")) == count
        assert len(other.import_archive(tmp_path / "all.toa")) == count
        assert len(Remote(folder.url).push(other)) == count
        assert not other.prune(max_size=0).failed
        assert len(Remote(folder.url).pull(other)) == count
        assert [result.problem for result in other.verify()] == [None] * (count + 1)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_tilde_expands_in_every_path(cache, plugin_entry, run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "built.so").write_bytes(b"a library")
    entry = plugin_entry("a", "~/built.so")
    (tmp_path / "built.so").rename(tmp_path / "moved.so")
    (tmp_path / "copy.engine").write_bytes(entry.path.read_bytes())
    for line in (
        "export --all --output=~/a.toa --plugin=~/moved.so",
        "import ~/a.toa --cache-dir=~/second",
        "push --all --cache-dir=~/second --remote=~/shared",
        "show ~/copy.engine",
        "verify ~/copy.engine",
    ):
        assert run(*line.split()).code == 0, line
    assert [found.key for found in Remote(Path("~/shared")).entries()] == [entry.key]
