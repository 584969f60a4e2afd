"""`_bulk` and `_doc`. Lines are only ever added."""

from collections import defaultdict
from concurrent.futures import Future
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import orjson

from trueup.errors import TransientError, TrueupError
from trueup.logs.columns import GIVEN_ID
from trueup.logs.opensearch.errors import RefusedError, failure
from trueup.logs.opensearch.indices import Indices

_CREATED = {"result": "created", "status": 201}


@dataclass(frozen=True)
class Written:
    """A response that may be sent once all of `stored` are done."""

    status: int
    body: bytes
    stored: list[Future[None]]


@dataclass(frozen=True, eq=False)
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


def _read(body: bytes, index: str) -> tuple[list[_Action], list[bytes]]:
    """Most requests repeat one action, so each is parsed once."""
    actions, documents, known = list[_Action](), list[bytes](), dict[bytes, _Action]()
    for line in (lines := iter(body.split(b"\n"))):
        if (action := known.get(line)) is None:
            if not line.strip():
                continue
            action = known[line] = _action(line, index)
        document = b"" if action.verb == "delete" else next(lines, b"")
        if not document or document.isspace():
            document = b"null"  # a file's blank line is skipped, but this one has to be refused
        actions.append(action)
        documents.append(document if action.id is None else _with_id(document, action.id))
    return actions, documents


def bulk(indices: Indices, index: str, body: bytes) -> Written:
    actions, documents = _read(body, index)
    items, stored, has_errors, places = [b""] * len(actions), list[Future[None]](), False, defaultdict(list)
    for place, action in enumerate(actions):
        places[action.index if action.verb in ("index", "create") else None].append(place)
    for name, own in places.items():
        try:
            if name is None:
                raise RefusedError(400, "illegal_argument_exception", "Lines cannot be changed. See `trueup erase`")
            received = indices.receiver(name).receive([documents[place] for place in own], "_bulk")
        except TransientError:
            raise
        except TrueupError as error:
            has_errors = True
            for place in own:
                items[place] = actions[place].failed(error)
            continue
        stored.append(received.stored)
        last, before = None, b""
        for number, place in enumerate(own, received.first_id):
            if (action := actions[place]) is not last:
                last, before = action, _item_start(action.verb, name)
            items[place] = before + (b'"%d"}}' % number if action.id is None else orjson.dumps(action.id) + b"}}")
        for number, reason in received.refused.items():
            items[own[number]], has_errors = actions[own[number]].failed(_unreadable(reason)), True
    errors = b"true" if has_errors else b"false"
    return Written(200, b'{"took":0,"errors":%s,"items":[%s]}' % (errors, b",".join(items)), stored)


@lru_cache(256)
def _item_start(verb: str, index: str) -> bytes:
    return orjson.dumps({verb: {"_index": index, **_CREATED}})[:-2] + b',"_id":'


def _unreadable(reason: str) -> RefusedError:
    return RefusedError(400, "mapper_parsing_exception", f"The document is set aside: {reason}")


def one_document(indices: Indices, index: str, given_id: str, body: bytes) -> Written:
    document = body.strip().replace(b"\n", b"\r") or b"null"  # to JSON, both are white space
    received = indices.receiver(index).receive([_with_id(document, given_id) if given_id else document], "_doc")
    if received.refused:
        raise _unreadable(received.refused[0])
    said: dict[str, Any] = {"_index": index, "_id": given_id or str(received.first_id), "_version": 1}
    shards = {"total": 1, "successful": 1, "failed": 0}
    return Written(201, orjson.dumps(said | {"result": "created", "_shards": shards}), [received.stored])
