"""Sentence embeddings over HTTP. Each text is one request to a Batcher, whichever client it comes from."""

import argparse
import asyncio
import logging
import os
from typing import Any

import numpy as np
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route
from tokenizers import Tokenizer

from minilm import DEFAULT_MODEL, Model
from tensoracle.core import NoGpuError
from tensoracle.runtime import (
    Batcher,
    Buckets,
    Entry,
    QueueFullError,
    RequestTimeoutError,
    build_engine,
    load_engine,
)

MAX_TEXTS, MAX_TOKENS, MAX_BYTES, TIMEOUT_SECONDS = 256, 256, 1 << 20, 10


def obtain_entry(model: Model, **options: Any) -> Entry:
    """The builder and every replica make this one declaration, and so come to one key."""
    dims = {"batch": Buckets(1, 8, 32), "length": Buckets(32, min(MAX_TOKENS, model.max_length))}
    return build_engine(model.graph, name="embeddings", weights=model.folder, dims=dims, **options)


def _error(status: int, message: str) -> JSONResponse:
    return JSONResponse({"error": message}, status)


class Service:
    """`options` are those of `build_engine`. With no GPU it holds the entry, and answers only /status."""

    def __init__(self, source: str = DEFAULT_MODEL, **options: Any) -> None:
        model = Model(source)
        self.tokenizer = Tokenizer.from_file(str(model.folder / "tokenizer.json"))
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(min(MAX_TOKENS, model.max_length))
        self.entry = obtain_entry(model, **options)
        self.batcher: Batcher | None = None
        self.problem = ""
        try:
            self.batcher = Batcher(load_engine(self.entry.path), pad={"ids": 0, "mask": 0})
        except NoGpuError as error:
            self.problem = str(error)
            logging.warning("%s", error)

    async def respond(self, request: Request) -> JSONResponse:
        match request.method, request.url.path:
            case "GET", "/status":
                return JSONResponse(self.status())
            case "POST", "/embed":
                return await self.embed(request)
        return _error(404, "there are GET /status and POST /embed")

    def status(self) -> dict[str, Any]:
        return {
            "process": os.getpid(),
            "key": self.entry.key,
            "built": self.entry.built,
            "reason": self.entry.reason,
            "batcher": self.batcher and vars(self.batcher.statistics),
        }

    async def embed(self, request: Request) -> JSONResponse:
        length = request.headers.get("content-length", "")
        if not length.isdecimal() or int(length) > MAX_BYTES:
            return _error(413, f"send a body with a Content-Length of at most {MAX_BYTES}")
        try:
            texts = (await request.json())["texts"]
            if (
                not isinstance(texts, list)
                or len(texts) > MAX_TEXTS
                or not all(type(t) is str for t in texts)
            ):
                raise ValueError
            tokens = [np.array([self.tokenizer.encode(text).ids], np.int32) for text in texts]
        except (ValueError, KeyError, TypeError, RecursionError):
            return _error(400, f'send JSON such as {{"texts": ["a cat"]}}, with at most {MAX_TEXTS} texts')
        if self.batcher is None:
            return _error(503, self.problem)
        calls = (
            self.batcher.run({"ids": ids, "mask": np.ones_like(ids)}, timeout=TIMEOUT_SECONDS)
            for ids in tokens
        )
        tasks = list(map(asyncio.create_task, calls))
        try:
            results = await asyncio.gather(*tasks)
        except (QueueFullError, RequestTimeoutError) as error:
            return _error(503, str(error))
        finally:
            # If one text fails, the others give up their places.
            for task in tasks:
                task.cancel()
        return JSONResponse({"embeddings": [result["embeddings"][0].tolist() for result in results]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a folder, or a name on Hugging Face")
    parser.add_argument("--port", type=int, default=8000, help="on 127.0.0.1")
    parser.add_argument("--push", metavar="REMOTE", help="only build the engine, and send it to this remote")
    options = parser.parse_args()
    if options.push:
        # It comes with tensoracle-cache. Unlike push=True, it also sends an entry that was built earlier.
        from tensoracle.cache import Cache, Remote

        entry = obtain_entry(Model(options.model))
        Remote(options.push).push(Cache(), entry.key)
        print(entry.key)
        return
    route = Route("/{path:path}", Service(options.model).respond, methods=["GET", "POST"])
    uvicorn.run(Starlette(routes=[route]), host="127.0.0.1", port=options.port, access_log=False)


if __name__ == "__main__":
    main()
