"""One `_search` request, and `_field_caps`."""

import time
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from trueup.errors import TrueupError
from trueup.logs.api import MOST_HITS
from trueup.logs.columns import ID, TIME, Kind
from trueup.logs.conditions import Condition, all_of, any_of, negated, time_is
from trueup.logs.opensearch.aggregations import Aggregator
from trueup.logs.opensearch.queries import Translator, listed, only, plain_field, single
from trueup.logs.questions import Hit, Order, Question
from trueup.logs.search import Coordinator

_KEYS = (
    "query",
    "size",
    "from",
    "sort",
    "search_after",
    "aggs",
    "aggregations",
    "track_total_hits",
    "_source",
    "timeout",
)


def search(coordinator: Coordinator, body: Any) -> dict[str, Any]:
    try:
        return _search(coordinator, only("_search", body, *_KEYS))
    except KeyError as error:
        raise TrueupError(f"[{error.args[0]}] is required") from None
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise TrueupError(f"the request is malformed: {error}") from None


def _search(coordinator: Coordinator, body: Any) -> dict[str, Any]:
    began, stream, kinds = time.monotonic(), coordinator.stream, cache(coordinator.kinds)
    condition = Translator(stream, kinds).condition(body.get("query", {"match_all": {}}))
    size, skipped = int(body.get("size", 10)), int(body.get("from", 0))
    if min(size, skipped) < 0 or size + skipped > MOST_HITS:
        raise TrueupError(f"[from] and [size] may add up to {MOST_HITS}. For more, use [search_after]")
    order = _order(listed(body.get("sort")), stream.time, kinds)
    answer: dict[str, Any] = {"hits": {"max_score": None, "hits": []}}
    if declared := body.get("aggs", body.get("aggregations")):
        answer["aggregations"] = Aggregator(coordinator, Question(condition), kinds).answered(declared)(())
    if body.get("track_total_hits") is not False:
        total = coordinator.ask(Question(condition)).groups.get((), 0)
        answer["hits"]["total"] = {"value": total, "relation": "eq"}
    if size:
        later = [_after(order, listed(body["search_after"]))] if body.get("search_after") else []
        hits = coordinator.ask(Question(all_of([condition, *later]), order, skipped + size)).hits[skipped:]
        answer["hits"]["hits"] = [_shown(stream.name, hit, order, body.get("_source", True)) for hit in hits]
    shards = {"total": 1, "successful": 1, "skipped": 0, "failed": 0}
    return {"took": round(1000 * (time.monotonic() - began)), "timed_out": False, "_shards": shards, **answer}


def _order(sorts: list[Any], time_field: str, kinds: Any) -> tuple[Order, ...]:
    """Newest first by default. It always ends in the id, so that `search_after` neither skips nor repeats a line."""
    order = []
    for sort in sorts:
        name, how = (sort, "asc") if isinstance(sort, str) else single("sort", sort)
        direction = only("sort", how, "order", "unmapped_type").get("order", "asc") if isinstance(how, dict) else how
        field = {time_field: TIME, "_id": ID, "_doc": ID}.get(name, plain_field(name))
        if field != "_score":
            numeric = field not in (TIME, ID) and kinds().get(field) in ("long", "double")
            order.append(Order(field, str(direction).lower() == "desc", numeric))
    order = order or [Order(TIME, True)]
    return (*order, Order(ID, order[0].descending)) if order[-1].field != ID else tuple(order)


def _after(order: tuple[Order, ...], values: list[Any]) -> Condition:
    if len(values) > len(order):
        raise TrueupError("[search_after] has more values than [sort]")
    choices, equal = [], list[Condition]()
    for each, value in zip(order, values, strict=False):
        missing, op = negated(Condition("exists", each.field)), "<" if each.descending else ">"
        if each.field == TIME:
            beyond, same = (time_is(how, round(float(value) * 1000)) for how in (op, "="))
        elif value is None:
            equal.append(missing)
            continue
        else:
            value = int(value) if each.field == ID else float(value) if each.numeric else str(value)
            beyond = any_of([Condition("<" if each.descending else ">", each.field, value), missing])
            same = Condition("=", each.field, value)
        choices.append(all_of([*equal, beyond]))
        equal.append(same)
    return any_of(choices)


def _shown(index: str, hit: Hit, order: tuple[Order, ...], source: Any) -> dict[str, Any]:
    """A time is in milliseconds, with a fraction if it has one."""
    values = [
        (v / 1000 if v % 1000 else v // 1000) if each.field == TIME else v
        for each, v in zip(order, hit.values, strict=True)
    ]
    shown = {"_index": index, "_id": str(hit.values[-1]), "_score": None, "sort": values}
    if source is False:
        return shown
    chosen = only("_source", source, "includes", "excludes") if isinstance(source, dict) else {"includes": source}
    includes = ["*"] if source is True else listed(chosen.get("includes")) or ["*"]
    kept = (
        name for name in hit.record if _matches(name, includes) and not _matches(name, listed(chosen.get("excludes")))
    )
    return shown | {"_source": {name: hit.record[name] for name in kept}}


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) or name.startswith(f"{pattern}.") for pattern in patterns)


def field_caps(coordinator: Coordinator, patterns: list[str]) -> dict[str, Any]:
    stream = coordinator.stream

    def type_of(name: str, kind: Kind) -> str:
        return (
            "date"
            if name == stream.time
            else kind
            if kind in ("long", "double")
            else "text"
            if name in stream.searched
            else "keyword"
        )

    types = {name: type_of(name, kind) for name, kind in coordinator.kinds().items() if _matches(name, patterns)}
    fields = {name: {type_: {"type": type_, "searchable": True, "aggregatable": True}} for name, type_ in types.items()}
    return {"indices": [stream.name], "fields": fields}
