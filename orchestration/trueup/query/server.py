"""The reads as JSON routes. The tenant comes from the token and from nowhere else."""

import asyncio
import json
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exception_handlers import request_validation_exception_handler
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from trueup.errors import TransientError, TrueupError
from trueup.progress import log
from trueup.query.reader import Catalog, NotCoveredError, Reader
from trueup.query.requests import AdjustmentsRead, ClosedRead, GetRead, QueryRead, RowsRead
from trueup.query.result import Result
from trueup.query.tokens import Grant, grant_in, token_secret
from trueup.workspace.folder import Workspace

LARGEST_BODY = 1 << 20
RUNNING_A_TENANT = 2
WAITING_A_TENANT = 32
_RUNNING_IN_ALL = 8


class Turns:
    """One tenant's requests queue behind each other, and so cannot take every slot."""

    def __init__(self) -> None:
        self._everyone = asyncio.Semaphore(_RUNNING_IN_ALL)
        self._own = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(RUNNING_A_TENANT))
        self._present: Counter[str] = Counter()

    async def take(self, tenant: str, work: Callable[[], str]) -> str:
        if self._present[tenant] >= RUNNING_A_TENANT + WAITING_A_TENANT:
            raise HTTPException(429, "This tenant has too many requests waiting.", {"Retry-After": "1"})
        self._present[tenant] += 1
        try:
            async with self._own[tenant], self._everyone:
                return await run_in_threadpool(work)
        finally:
            self._present[tenant] -= 1
            if not self._present[tenant]:
                del self._present[tenant], self._own[tenant]


def application(workspace: Workspace) -> FastAPI:
    secret, catalog, turns = token_secret(workspace), Catalog(workspace), Turns()
    app = FastAPI(title="Trueup", version="1", redoc_url=None, description="Each answer is `{rows, next}`.")

    async def granted(
        bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
    ) -> Grant:
        if grant := bearer and grant_in(bearer.credentials, secret):
            return grant
        raise HTTPException(401, "The token is missing, expired or not valid.", {"WWW-Authenticate": "Bearer"})

    async def respond(grant: Grant, read: Callable[[Reader], Result]) -> Response:
        def work() -> str:
            result = read(Reader(catalog, grant.tenant, grant.tables))
            warnings = f',"warnings":{json.dumps(result.warnings)}' if result.warnings else ""
            return f'{{"rows":{result.to_json()},"next":{json.dumps(result.next)}{warnings}}}'

        try:
            return Response(await turns.take(grant.tenant, work), media_type="application/json")
        except TransientError as error:
            log.warning("%s", error)
            raise HTTPException(503, "ClickHouse is out of reach. Try again.") from None
        except TrueupError as error:
            raise HTTPException(403 if isinstance(error, NotCoveredError) else 400, str(error)) from None

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        try:
            return await request_validation_exception_handler(request, error)
        except ValueError:  # the answer quotes the input
            return JSONResponse({"detail": "The body is not JSON: it holds NaN, an infinity or broken text."}, 400)

    @app.middleware("http")
    async def bounded(request: Request, proceed: Callable[[Request], Awaitable[Response]]) -> Response:
        if "transfer-encoding" in request.headers or int(request.headers.get("content-length", 0)) > LARGEST_BODY:
            return JSONResponse({"detail": f"Send a Content-Length of at most {LARGEST_BODY:,} bytes."}, 413)
        return await proceed(request)

    @app.post("/v1/query")
    async def query(body: QueryRead, grant: Annotated[Grant, Depends(granted)]) -> Response:
        """Metrics, by time bucket and breakdown."""
        options = body.model_dump(exclude={"where"})
        return await respond(grant, lambda own: own.query(where=body.filters, **options))

    @app.post("/v1/rows")
    async def rows(body: RowsRead, grant: Annotated[Grant, Depends(granted)]) -> Response:
        """A page of the current rows, newest first."""
        options = body.model_dump(exclude={"where"})
        return await respond(grant, lambda own: own.rows(where=body.filters, **options))

    @app.post("/v1/get")
    async def get(body: GetRead, grant: Annotated[Grant, Depends(granted)]) -> Response:
        """The rows with a key, or with a value in a `lookups` column."""
        return await respond(grant, lambda own: own.get(**body.model_dump()))

    @app.post("/v1/closed")
    async def closed(body: ClosedRead, grant: Annotated[Grant, Depends(granted)]) -> Response:
        """The lines of a rollup's closes, which never change."""
        return await respond(grant, lambda own: own.closed(body.rollup, body.close))

    @app.post("/v1/adjustments")
    async def adjustments(body: AdjustmentsRead, grant: Annotated[Grant, Depends(granted)]) -> Response:
        """The changes to closed buckets that the next close will book."""
        return await respond(grant, lambda own: own.adjustments(body.rollup))

    return app
