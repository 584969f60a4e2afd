"""The routes that search logs, for an operator."""

import json
from typing import Any

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from trueup.query.requests import Document
from trueup.web.context import Caller, Operator, example

router = APIRouter(tags=["Logs"])
_EXACT_IN_JAVASCRIPT = 2**53


class LogsBody(Document):
    model_config = example({"stream": "STREAM", "query": "error", "since": "1h"})
    stream: str
    query: str = ""
    since: str | None = Field(None, description="Included. ISO 8601, or 15m, 2h or 7d ago.")
    until: str | None = None


class SearchBody(LogsBody):
    limit: int = 100
    wide_as_text: bool = Field(False, description="Gives integers that JavaScript would round as strings.")


class CountBody(LogsBody):
    by: list[str] = []
    every: str | None = Field(None, description="minute, hour, day, or like 5m. Buckets are in UTC.")
    metrics: list[str] = Field([], description="Such as p95(ms).")
    top: int | None = Field(None, ge=1, description="Only this many rows.")


class Lines(BaseModel):
    rows: list[dict[str, Any]]
    times: list[str] = Field([], description="From a search: each line's time, however the line spells it.")
    warnings: list[str]


def _stream(caller: Caller, name: str) -> Any:
    from trueup.logs import connect  # an extra, which may not be installed

    streams = caller.server.streams
    return streams.get(name) or streams.setdefault(name, connect(name, caller.server.catalog.workspace.root))


def _as_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _as_text(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_as_text, value))
    return str(value) if isinstance(value, int) and abs(value) >= _EXACT_IN_JAVASCRIPT else value


def _response(document: dict[str, Any]) -> Response:
    return Response(json.dumps(document, default=lambda moment: moment.isoformat()), media_type="application/json")


@router.post("/v1/logs/search", response_model=Lines)
async def search(body: SearchBody, caller: Operator) -> Response:
    """The newest matching lines."""

    def work() -> Response:
        found = _stream(caller, body.stream).search(body.query, since=body.since, until=body.until, limit=body.limit)
        rows = _as_text(found.rows) if body.wide_as_text else found.rows
        return _response({"rows": rows, "times": found.times, "warnings": found.warnings})

    return await caller.run(work, "logs")


@router.post("/v1/logs/count", response_model=Lines)
async def count(body: CountBody, caller: Operator) -> Response:
    """Counts and metrics of the matching lines, by time and then largest first."""

    def work() -> Response:
        found = _stream(caller, body.stream).count(**body.model_dump(exclude={"stream", "top"}))
        return _response({"rows": found.rows[: body.top], "warnings": found.warnings})

    return await caller.run(work, "logs")
