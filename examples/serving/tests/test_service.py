"""The service over real HTTP, alone and on Ray. With no GPU it gets as far as holding the entry."""

import concurrent.futures
import contextlib
import http.client
import json
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer

from tensoracle.cache import Cache
from tensoracle.core import CacheMissError, NoGpuError, describe_gpu
from tensoracle.runtime import load_engine

TEXTS = ["a cat", "a kitten", "the bank", "a cat sat on the mat " * 7, "", "mat " * 500]


def has_gpu():
    with contextlib.suppress(NoGpuError):
        return bool(describe_gpu())
    return False


# So that `pytest -m gpu` takes them where they can answer.
pytestmark = [pytest.mark.gpu] if has_gpu() else []


def ask(port, path, body=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET" if body is None else "POST", path, body)
        response = connection.getresponse()
        return response.status, json.load(response)


def check_answers(port, published):
    assert {ask(port, "/embed", body)[0] for body in ("{", "[]", '{"texts": "cat"}', '{"texts": [1]}')} == {
        400
    }
    assert ask(port, "/other")[0] == 404
    bodies = [json.dumps({"texts": TEXTS[number % 6 :]}) for number in range(96)]
    with concurrent.futures.ThreadPoolExecutor(32) as pool:
        answers = list(pool.map(lambda body: ask(port, "/embed", body), bodies))
    if not has_gpu():
        assert {(status, "needs a GPU" in answer["error"]) for status, answer in answers} == {(503, True)}
        return
    # Each text alone and unpadded, with no Batcher.
    engine = load_engine(key=published.key, cache_dir=published.environment["TENSORACLE_CACHE_DIR"])
    tokenizer = Tokenizer.from_file(str(Path(published.model, "tokenizer.json")))
    tokenizer.no_padding()
    tokenizer.enable_truncation(engine.profiles[0]["ids"].max[1])
    tokens = [np.array([tokenizer.encode(text).ids], np.int32) for text in TEXTS]
    wanted = np.concatenate([engine(ids=ids, mask=np.ones_like(ids))["embeddings"] for ids in tokens])
    for number, (status, answer) in enumerate(answers):
        assert status == 200, answer
        assert np.linalg.norm(answer["embeddings"] - wanted[number % 6 :], axis=1).max() < 0.02


def test_the_service_runs_alone(published, port):
    with subprocess.Popen([*published.command, "--port", str(port)], env=published.environment) as server:
        try:
            status = None
            while status is None:
                assert server.poll() is None
                time.sleep(0.1)
                with contextlib.suppress(ConnectionRefusedError):
                    status = ask(port, "/status")[1]
            assert (status["key"], status["reason"]) == (published.key, "hit")
            check_answers(port, published)
        finally:
            server.terminate()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_replicas_pull_one_engine_and_never_build(published, local_ray, port, private_cache, tmp_path):
    # Ray brings its own copy.
    import psutil
    from replicas import Replica, application

    with pytest.raises(CacheMissError, match="building is forbidden"):
        Replica(published.model, remote=str(tmp_path))

    arguments = {"model": published.model, "gpus": "0.5" if has_gpu() else "0"}
    local_ray.run(application(arguments | {"remote": published.remote}))
    replicas, deadline = {}, time.monotonic() + 30
    while len(replicas) < 2 and time.monotonic() < deadline:
        status = ask(port, "/status")[1]
        replicas[status["process"]] = status
    assert [(one["key"], one["built"]) for one in replicas.values()] == [(published.key, False)] * 2
    assert "fetched" in {one["reason"] for one in replicas.values()}
    assert [entry.key for entry in Cache(private_cache).entries()] == [published.key]
    check_answers(port, published)

    sockets = [
        one for child in psutil.Process().children(recursive=True) for one in child.net_connections("tcp")
    ]
    addresses = {end.ip.removeprefix("::ffff:") for one in sockets for end in (one.laddr, one.raddr) if end}
    assert addresses == {"127.0.0.1"}, [one for one in sockets if "127.0.0.1" not in one.laddr.ip]
