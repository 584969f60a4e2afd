"""The HTTP routes. Each stream is an index."""

import hmac
from base64 import b64decode
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import orjson
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool

from trueup.errors import TransientError, TrueupError
from trueup.logs.opensearch.queries import listed, only
from trueup.logs.opensearch.searches import field_caps, search
from trueup.logs.pools import pool_of
from trueup.logs.search import Coordinator
from trueup.logs.stream import stream_of
from trueup.workspace.folder import Workspace

LARGEST_BODY = 1 << 20
_HARMLESS = ("pretty", "timeout", "preference", "ignore_unavailable", "search_type", "max_concurrent_shard_requests")


class _NoIndexError(TrueupError):
    pass


def _failure(status: int, kind: str, reason: str) -> dict[str, Any]:
    cause = {"type": kind, "reason": reason}
    return {"error": {"root_cause": [cause], **cause}, "status": status}


def _guarded(work: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    try:
        return work(*arguments)
    except _NoIndexError as error:
        return _failure(404, "index_not_found_exception", str(error))
    except TransientError as error:
        return _failure(503, "search_phase_execution_exception", str(error))
    except (TrueupError, orjson.JSONDecodeError) as error:
        return _failure(400, "parsing_exception", str(error))


class _Routes:
    def __init__(self, workspace: Workspace) -> None:
        @cache
        def coordinator(name: str) -> Coordinator:
            try:
                stream = stream_of(workspace, name)
            except TrueupError as error:
                raise _NoIndexError(f"Name one index. {error}") from None
            return Coordinator(stream, *pool_of(workspace, stream))

        self._coordinator = coordinator

    def answer(self, method: str, path: str, parameters: dict[str, str], body: bytes) -> dict[str, Any]:
        index, _, action = path.strip("/").rpartition("/")
        if not action:
            return {
                "name": "trueup",
                "cluster_name": "trueup",
                "version": {"distribution": "opensearch", "number": "2.19.0"},
            }
        if method not in ("GET", "POST") or action not in ("_search", "_msearch", "_field_caps"):
            raise TrueupError(f"[{method} /{path}] is not supported. These are: _search, _msearch and _field_caps")
        if action == "_field_caps":
            only(action, parameters, "fields", *_HARMLESS)
            return field_caps(self._coordinator(index), parameters.get("fields", "*").split(","))
        if action == "_msearch":
            only(action, parameters, *_HARMLESS)
            lines = [orjson.loads(line or b"{}") for line in body.rstrip().splitlines()]
            if len(lines) % 2:
                raise TrueupError("[_msearch] takes a header line and a body line for each search")
            each = [_guarded(self._one_of_many, index, *pair) for pair in zip(lines[::2], lines[1::2], strict=True)]
            return {
                "took": sum(one.get("took", 0) for one in each),
                "responses": [{"status": 200} | one for one in each],
            }
        only(action, parameters, "q", "size", "from", "track_total_hits", *_HARMLESS)
        given: dict[str, Any] = {key: parameters[key] for key in ("size", "from") if key in parameters}
        given |= {"query": {"query_string": {"query": parameters["q"]}}} if "q" in parameters else {}
        document = orjson.loads(body or b"{}")
        return search(self._coordinator(index), document | given if isinstance(document, dict) else document)

    def _one_of_many(self, index: str, header: Any, body: Any) -> dict[str, Any]:
        named = listed(only("_msearch", header, "index", *_HARMLESS).get("index", index))
        return search(self._coordinator(",".join(map(str, named))), body)


def _offered(authorization: str) -> bytes:
    """A bearer token, or the password of basic authentication."""
    scheme, _, credentials = authorization.partition(" ")
    with suppress(ValueError):
        return b64decode(credentials).partition(b":")[2] if scheme.lower() == "basic" else credentials.encode()
    return b""


def application(workspace: Workspace, token: str) -> FastAPI:
    app, routes = FastAPI(openapi_url=None), _Routes(workspace)

    async def answered(request: Request, path: str) -> dict[str, Any]:
        if not hmac.compare_digest(_offered(request.headers.get("authorization", "")), token.encode()):
            return _failure(401, "security_exception", "Send the token as a bearer token, or as any user's password")
        body = b""
        async for chunk in request.stream():
            if len(body := body + chunk) > LARGEST_BODY:
                return _failure(413, "content_too_long_exception", f"The limit is {LARGEST_BODY} bytes")
        return await run_in_threadpool(_guarded, routes.answer, request.method, path, dict(request.query_params), body)

    @app.api_route("/{path:path}", methods=["GET", "HEAD", "POST", "PUT", "DELETE"])
    async def route(request: Request, path: str) -> Response:
        document = await answered(request, path)
        return Response(orjson.dumps(document), document.get("status", 200), media_type="application/json")

    return app
