"""`date_histogram` and `terms`, nested in any order. Each is one count, grouped by itself and those above it."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from trueup.errors import TrueupError
from trueup.logs.columns import Kind
from trueup.logs.opensearch.queries import UNITS, Body, instant, listed, only, plain_field, single
from trueup.logs.questions import MOST_GROUPS, Groups, Question, add
from trueup.logs.search import Coordinator
from trueup.logs.times import Every, moment

Path = tuple[Any, ...]
_DEEPEST = 4


@dataclass(frozen=True)
class _Level:
    field: str
    every: Every | None = None


class Aggregator:
    def __init__(self, coordinator: Coordinator, question: Question, kinds: Callable[[], dict[str, Kind]]) -> None:
        self._coordinator, self._question, self._kinds = coordinator, question, kinds
        self._buckets = 0

    def answered(self, declared: Any, above: tuple[_Level, ...] = ()) -> Callable[[Path], dict[str, Any]]:
        """Runs the counts, and returns what gives the aggregations within one bucket of those above."""
        if not isinstance(declared, dict) or (declared and len(above) >= _DEEPEST):
            raise TrueupError(f"[aggs] must be an object, nested at most {_DEEPEST} deep")
        each = {name: self._one(body, above) for name, body in declared.items()}
        return lambda path: {name: within(path) for name, within in each.items()}

    def _one(self, declared: Any, above: tuple[_Level, ...]) -> Callable[[Path], dict[str, Any]]:
        kind, body = single("aggs", {k: v for k, v in declared.items() if k not in ("aggs", "aggregations")})
        if kind not in ("terms", "date_histogram"):
            raise TrueupError(f"the aggregation [{kind}] is not supported")
        level = self._histogram_level(body, above) if kind == "date_histogram" else _Level(plain_field(body["field"]))
        if not level.every:
            only(kind, body, "field", "size", "order", "min_doc_count", "shard_size")
        counts = self._counted((*above, level))
        below = self.answered(declared.get("aggs", declared.get("aggregations", {})), (*above, level))

        def within(path: Path) -> dict[str, Any]:
            found = _histogram(body, level.every, counts[path]) if level.every else self._terms(body, counts[path])
            self._buckets += len(found["buckets"])
            if self._buckets > MOST_GROUPS:
                raise TrueupError(f"the answer has more than {MOST_GROUPS} buckets")
            return found | {"buckets": [bucket | below((*path, key)) for key, bucket in found["buckets"]]}

        return within

    def _histogram_level(self, body: Any, above: tuple[_Level, ...]) -> _Level:
        intervals = ("calendar_interval", "fixed_interval", "interval")
        only("date_histogram", body, "field", *intervals, "time_zone", "min_doc_count", "extended_bounds", "format")
        if body["field"] != self._coordinator.stream.time or any(level.every for level in above):
            raise TrueupError(f"[date_histogram] is supported once, on [{self._coordinator.stream.time}]")
        if body.get("format", "epoch_millis") != "epoch_millis":
            raise TrueupError("the only [format] that is supported in [date_histogram] is epoch_millis")
        interval = str(next((body[key] for key in intervals if key in body), ""))
        one_unit = re.fullmatch(r"1([mhdwMqy])", interval)
        return _Level(body["field"], Every(UNITS[one_unit[1]] if one_unit else interval, body.get("time_zone", "UTC")))

    def _counted(self, levels: tuple[_Level, ...]) -> defaultdict[Path, dict[Any, int]]:
        every = next((level.every for level in levels if level.every), None)
        fields = tuple(dict.fromkeys(level.field for level in levels if not level.every))
        groups = self._coordinator.ask(replace(self._question, by=fields, step=every.step if every else 0)).groups

        def path(key: Path) -> Path:
            texts = dict(zip(fields, key[bool(every) :], strict=True))
            return tuple(level.every.start(key[0]) if level.every else texts[level.field] for level in levels)

        totals: Groups = {}
        add(totals, ((path(key), count) for key, count in groups.items()))
        counts = defaultdict[Path, dict[Any, int]](dict)
        for key, count in totals.items():
            if key[-1] is not None:
                counts[key[:-1]][key[-1]] = count
        return counts

    def _terms(self, body: Body, counts: dict[Any, int]) -> dict[str, Any]:
        by, direction = single("order", (listed(body.get("order")) or [{"_count": "desc"}])[0])
        if by not in ("_count", "_key"):
            raise TrueupError(f"the order [{by}] is not supported in [terms]")
        typed = {"long": int, "double": float}.get(self._kinds().get(plain_field(body["field"]), "text"), str)
        keys = sorted((key for key in counts if counts[key] >= int(body.get("min_doc_count", 1))), key=typed)
        keys.sort(key=counts.__getitem__ if by == "_count" else typed, reverse=direction == "desc")
        kept = keys[: int(body.get("size", 10))]
        return {
            "doc_count_error_upper_bound": 0,
            "sum_other_doc_count": sum(counts.values()) - sum(counts[key] for key in kept),
            "buckets": [(key, {"key": typed(key), "doc_count": counts[key]}) for key in kept],
        }


def _histogram(body: Body, every: Every, counts: dict[Any, int]) -> dict[str, Any]:
    least, starts = int(body.get("min_doc_count", 0)), sorted(counts)
    bounds = only("extended_bounds", body.get("extended_bounds", {}), "min", "max").values()
    if not least and (edges := starts + [every.start(instant(each)) for each in bounds]):
        starts, last = [min(edges)], max(edges)
        while starts[-1] < last and len(starts) <= MOST_GROUPS:
            starts.append(every.following(starts[-1]))

    def bucket(start: int) -> dict[str, Any]:
        spelled = str(start // 1000) if "format" in body else f"{moment(start):%Y-%m-%dT%H:%M:%S}.000Z"
        return {"key_as_string": spelled, "key": start // 1000, "doc_count": counts.get(start, 0)}

    return {"buckets": [(start, bucket(start)) for start in starts if counts.get(start, 0) >= least]}
