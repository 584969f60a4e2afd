"""`_bulk` and `_doc`. Lines are only ever added."""

from collections import defaultdict
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any

import numpy as np
import orjson

from trueup.errors import TransientError, TrueupError
from trueup.logs.columns import GIVEN_ID
from trueup.logs.opensearch.errors import RefusedError, failure
from trueup.logs.opensearch.indices import Indices
from trueup.logs.receiving import Received

_CREATED = {"result": "created", "status": 201}


@dataclass(frozen=True)
class Written:
    """A response that may be sent once all of `stored` are done."""

    status: int
    body: bytes
    stored: list[Future[None]]


@dataclass(frozen=True)
class _Action:
    verb: str
    index: str
    id: str | None

    def failed(self, error: TrueupError) -> bytes:
        return orjson.dumps({self.verb: {"_index": self.index, "_id": self.id, **failure(error)}})


def _action(line: bytes, index: str) -> _Action:
    try:
        [(verb, about)] = orjson.loads(line).items()
        if verb in ("index", "create", "update", "delete"):
            return _Action(
                verb, str(about.get("_index", index)), None if about.get("_id") is None else str(about["_id"])
            )
    except (ValueError, AttributeError):
        pass
    raise TrueupError(
        '[_bulk] takes a line such as {"create":{"_index":"app"}} before each document. Nothing is stored'
    )


def _with_id(document: bytes, given: str) -> bytes:
    if not (text := document.strip()).startswith(b"{"):
        return document
    rest = text[1:].lstrip()
    return orjson.dumps({GIVEN_ID: given})[:-1] + (b"" if rest.startswith(b"}") else b",") + rest


@dataclass
class _Run:
    """Documents that follow each other under the same action."""

    action: _Action
    documents: list[bytes]
    items: bytes = b""


def _runs(body: bytes, index: str) -> list[_Run]:
    lines, runs, last = body.split(b"\n"), list[_Run](), None
    is_one_run = len(lines) % 2 and not lines[-1] and len(set(lines[:-1:2])) == 1 and lines[0].strip()
    if is_one_run and (action := _action(lines[0], index)).verb != "delete" and action.id is None:
        return [_Run(action, lines[1::2])]  # as most requests are
    for line in (rest := iter(lines)):
        if line.strip():
            if line != last:
                runs.append(_Run(_action(last := line, index), []))
            action = runs[-1].action
            document = b"" if action.verb == "delete" else next(rest, b"")
            runs[-1].documents.append(document if action.id is None else _with_id(document, action.id))
    return runs


def bulk(indices: Indices, index: str, body: bytes) -> Written:
    runs, stored, has_errors = _runs(body, index), list[Future[None]](), False
    by_index = defaultdict[str | None, list[_Run]](list)
    for run in runs:
        by_index[run.action.index if run.action.verb in ("index", "create") else None].append(run)
    for name, own in by_index.items():
        try:
            if name is None:
                raise RefusedError(400, "illegal_argument_exception", "Lines cannot be changed. See `trueup erase`")
            received = indices.receiver(name).receive([*chain.from_iterable(run.documents for run in own)], "_bulk")
        except TransientError:
            raise
        except TrueupError as error:
            has_errors = True
            for run in own:
                run.items = b",".join([run.action.failed(error)] * len(run.documents))
            continue
        stored.append(received.stored)
        has_errors |= bool(received.refused)
        for run, start in zip(own, accumulate((len(run.documents) for run in own), initial=0), strict=False):
            run.items = _items(run.action, received, range(start, start + len(run.documents)))
    items, errors = b",".join(run.items for run in runs), b"true" if has_errors else b"false"
    return Written(200, b'{"took":0,"errors":%s,"items":[%s]}' % (errors, items), stored)


def _items(action: _Action, received: Received, places: range) -> bytes:
    before = orjson.dumps({action.verb: {"_index": action.index, **_CREATED}})[:-2] + b',"_id":'
    if action.id is None and not received.refused:  # one call spells all the ids
        ids = orjson.dumps(np.arange(places.start, places.stop) + received.first_id, option=orjson.OPT_SERIALIZE_NUMPY)
        return before + b'"' + ids[1:-1].replace(b",", b'"}},' + before + b'"') + b'"}}'
    return b",".join(
        action.failed(_unreadable(received.refused[place]))
        if place in received.refused
        else before + orjson.dumps(action.id or str(received.first_id + place)) + b"}}"
        for place in places
    )


def _unreadable(reason: str) -> RefusedError:
    return RefusedError(400, "mapper_parsing_exception", f"The document is set aside: {reason}")


def one_document(indices: Indices, index: str, given_id: str, body: bytes) -> Written:
    document = body.strip().replace(b"\n", b"\r")  # to JSON, both are white space
    received = indices.receiver(index).receive([_with_id(document, given_id) if given_id else document], "_doc")
    if received.refused:
        raise _unreadable(received.refused[0])
    said: dict[str, Any] = {"_index": index, "_id": given_id or str(received.first_id), "_version": 1}
    shards = {"total": 1, "successful": 1, "failed": 0}
    return Written(201, orjson.dumps(said | {"result": "created", "_shards": shards}), [received.stored])
