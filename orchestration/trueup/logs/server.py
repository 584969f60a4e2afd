"""`trueup logs serve`: tokens, bodies and overload, in front of the routes that write and those that read."""

import asyncio
import gzip
import hmac
import io
import json
import re
import zlib
from base64 import b64decode
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from backports import zstd
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from trueup.errors import TrueupError
from trueup.logs import otlp
from trueup.logs.opensearch import routes
from trueup.logs.opensearch.bulk import Written, bulk, one_document
from trueup.logs.opensearch.errors import RefusedError, failure
from trueup.logs.opensearch.indices import Indices
from trueup.workspace.folder import Workspace

LARGEST_SEARCH = 1 << 20
LARGEST_WRITE = 100 << 20
MOST_HELD = 256 << 20
"""The bytes of all writes that are under way. Beyond it, a write gets 429."""
_JSON = "application/json"
_BULK = re.compile(r"(?:([^/]+)/(?:[^/]+/)?)?_bulk")
_DOCUMENT = re.compile(r"([^/]+)/(?:_doc|_create)(?:/(.+))?")
_OTLP = re.compile(r"(?:([^/]+)/)?v1/logs")


def application(workspace: Workspace, token: str, write_token: str = "") -> FastAPI:
    app, server = FastAPI(openapi_url=None), _Server(Indices(workspace), token, write_token)
    app.add_api_route("/{path:path}", server.respond, methods=["GET", "HEAD", "POST", "PUT", "DELETE"])
    return app


class _Server:
    def __init__(self, indices: Indices, token: str, write_token: str) -> None:
        self._indices, self._token, self._write_token = indices, token.encode(), write_token.encode()
        self._held = 0

    async def respond(self, request: Request, path: str) -> Response:
        path = path.strip("/")
        media_type = _media_type(request) if _OTLP.fullmatch(path) else _JSON
        try:
            return await self._respond(request, path, media_type)
        except ClientDisconnect:
            return Response(status_code=400)
        except TrueupError as error:
            said = failure(error)
            body = otlp.failure(str(error), media_type) if _OTLP.fullmatch(path) else json.dumps(said).encode()
            headers = {401: {"WWW-Authenticate": 'Basic realm="trueup"'}, 429: {"Retry-After": "1"}}.get(said["status"])
            return Response(body, said["status"], headers, media_type)

    async def _respond(self, request: Request, path: str, media_type: str) -> Response:
        offered = _offered(request.headers.get("authorization", ""))
        may_read = hmac.compare_digest(offered, self._token)
        if not may_read and not (self._write_token and hmac.compare_digest(offered, self._write_token)):
            raise RefusedError(401, "security_exception", "Send the token as a bearer token, or as any user's password")
        if request.method in ("POST", "PUT") and (write := self._writer(request, path)):
            with self._room() as hold:
                written = await run_in_threadpool(write, await _body(request, LARGEST_WRITE, hold))
                await asyncio.gather(*map(asyncio.wrap_future, written.stored))
            return Response(written.body, written.status, media_type=media_type)
        if path in routes.HEALTH:
            said = await run_in_threadpool(routes.health, self._indices, path)
        elif not may_read:
            raise RefusedError(403, "security_exception", "This token may only write")
        else:
            body, parameters = await _body(request, LARGEST_SEARCH, lambda _: None), dict(request.query_params)
            said = await run_in_threadpool(routes.answer, self._indices, request.method, path, parameters, body)
        if isinstance(said, str):
            return Response(said, media_type="text/plain")
        return Response(await run_in_threadpool(json.dumps, said), media_type=_JSON)  # orjson has no long integers

    def _writer(self, request: Request, path: str) -> Callable[[bytes], Written] | None:
        if found := _BULK.fullmatch(path):
            return partial(bulk, self._indices, found[1] or "")
        if found := _DOCUMENT.fullmatch(path):
            return partial(one_document, self._indices, found[1], found[2] or "")
        if found := _OTLP.fullmatch(path):
            return partial(self._export, found[1] or request.headers.get("trueup-stream", ""), _media_type(request))
        return None

    def _export(self, name: str, media_type: str, body: bytes) -> Written:
        if not name and len(self._indices.logs) != 1:
            raise TrueupError("Name the stream: send to /STREAM/v1/logs, or set the header Trueup-Stream.")
        receiver = self._indices.receiver(name or self._indices.logs[0])
        received = receiver.receive(otlp.documents(body, media_type, receiver.stream.reading), "v1/logs")
        return Written(200, otlp.response(received.refused, media_type), [received.stored])

    @contextmanager
    def _room(self) -> Iterator[Callable[[int], None]]:
        """Yields what counts a request's bytes. Only the event loop's thread uses it."""
        own = 0

        def hold(size: int) -> None:
            nonlocal own
            if self._held + size > MOST_HELD:
                raise RefusedError(429, "rejected_execution_exception", "Too much is being written. Send it again")
            own, self._held = own + size, self._held + size

        try:
            yield hold
        finally:
            self._held -= own


def _media_type(request: Request) -> str:
    return otlp.PROTOBUF if request.headers.get("content-type", "").startswith(otlp.PROTOBUF) else _JSON


def _offered(authorization: str) -> bytes:
    """A bearer token, or the password of basic authentication."""
    scheme, _, credentials = authorization.partition(" ")
    with suppress(ValueError):
        return b64decode(credentials).partition(b":")[2] if scheme.lower() == "basic" else credentials.encode()
    return b""


async def _body(request: Request, limit: int, hold: Callable[[int], None]) -> bytes:
    """The limit is of the body both as it is sent and unpacked."""
    parts, size = list[bytes](), 0

    def take(part: bytes) -> None:
        nonlocal size
        if (size := size + len(part)) > limit:
            raise RefusedError(413, "content_too_long_exception", f"The limit is {limit} bytes")
        hold(len(part))
        parts.append(part)

    async for part in request.stream():
        take(part)
    if (encoding := request.headers.get("content-encoding", "identity").lower()) == "identity" or not size:
        return b"".join(parts)
    if encoding not in ("gzip", "zstd"):
        raise RefusedError(415, "illegal_argument_exception", "A body may be plain, or in gzip or zstd")
    packed, parts, size = io.BytesIO(b"".join(parts)), [], 0
    unpacked = gzip.GzipFile(fileobj=packed) if encoding == "gzip" else zstd.ZstdFile(packed)
    try:
        while part := await run_in_threadpool(unpacked.read, 4 << 20):
            take(part)
    except (OSError, EOFError, zlib.error, zstd.ZstdError) as error:
        raise TrueupError(f"The body is not whole {encoding}: {error}") from None
    return b"".join(parts)
