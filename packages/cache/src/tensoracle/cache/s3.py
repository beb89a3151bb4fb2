"""What S3 needs beyond fsspec: retries within a time limit, listings a page at a time, and ETags."""

import hashlib
import random
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, BinaryIO

_PASSING_FAILURES = (500, 502, 503, 504)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
WEB_PAGE = "it answers with a web page, as a proxy, a login page or a wrong endpoint does"


def retry_server_errors(client: Any, seconds: float) -> None:
    """Has a botocore client repeat a request that the server fails, for as long as `seconds` allow.

    botocore's own policy counts attempts, and would also repeat a refused connection, which should fail at once.
    """

    def start(request: Any, **_: object) -> None:
        request.context.setdefault("deadline", time.monotonic() + seconds)

    def pause(response: Any, attempts: int, request_dict: Mapping[str, Any], **_: object) -> float | None:
        if response is None or response[0].status_code not in _PASSING_FAILURES:
            return None
        # botocore reports an answer of 200 that it cannot parse as a 500.
        is_page = response[0].headers.get("content-type", "").startswith("text/html")
        if is_page and getattr(response[0].raw, "status", None) == 200:
            raise OSError(WEB_PAGE)
        wait = min(_FIRST_PAUSE * 2.0 ** min(attempts - 1, 16), _LONGEST_PAUSE) * random.uniform(0.5, 1)
        # The last answer must still be in time, so that it is reported and not a time-out.
        return wait if time.monotonic() + 2 * wait < request_dict["context"]["deadline"] else None

    client.meta.events.register("request-created.s3", start)
    client.meta.events.register_first("needs-retry.s3", pause)


def _page(fs: Any, request: Mapping[str, Any]) -> Mapping[str, Any]:
    page: Mapping[str, Any] = fs.call_s3("list_objects_v2", **request)
    # botocore reads any well-formed page as an empty listing.
    if not page.keys() & {"IsTruncated", "KeyCount", "Name", "Contents"}:
        raise OSError(WEB_PAGE)
    if page.get("IsTruncated") and not page.get("NextContinuationToken"):
        raise OSError("it cuts its listing short, with no way to continue")
    return page


def list_objects(
    fs: Any, start: str, call: Callable[[Callable[[], Any]], Any]
) -> Iterator[Mapping[str, Any]]:
    """The objects of one folder whose `bucket/key` begins with `start`. `call` makes each page's request."""
    bucket, _, prefix = start.partition("/")
    request = {"Bucket": bucket, "Prefix": prefix, "Delimiter": "/", **fs.req_kw}
    while True:
        page = call(partial(_page, fs, request))
        for item in page.get("Contents", ()):
            yield {**item, "name": item["Key"], "size": item["Size"], "type": "file"}
        if not page.get("IsTruncated"):
            return
        request = request | {"ContinuationToken": page["NextContinuationToken"]}


def has_etag(source: BinaryIO, etag: str, part_size: int) -> bool:
    """Whether this content, uploaded whole or in such parts, gets that ETag. With some encryption none does."""
    etag = etag.strip('"')
    md5 = partial(hashlib.md5, usedforsecurity=False)
    whole, parts = md5(), []
    for part in iter(partial(source.read, part_size), b""):
        if "-" in etag:
            parts.append(md5(part).digest())
        else:
            whole.update(part)
    if not parts:
        return whole.hexdigest() == etag
    return f"{md5(b''.join(parts)).hexdigest()}-{len(parts)}" == etag
