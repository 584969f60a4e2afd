"""The query DSL."""

import re
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import combinations, islice
from typing import Any

from trueup.errors import TrueupError
from trueup.logs import syntax
from trueup.logs.columns import asked_for
from trueup.logs.conditions import EVERYTHING, NOTHING, Condition, all_of, any_of, equals, glob, negated, time_is, words
from trueup.logs.opensearch.indices import Scope
from trueup.logs.terms import tokens
from trueup.logs.times import Every, typed_time
from trueup.logs.values import NUMBER

Body = Mapping[str, Any]
_UNSCORED = ("boost", "_name", "lenient", "adjust_pure_negative", "analyze_wildcard")
_MOST_CLAUSES = 1024
_OPS = {"gt": ">", "gte": ">=", "lt": "<", "lte": "<="}
UNITS = {
    "s": "1s",
    "m": "minute",
    "h": "hour",
    "H": "hour",
    "d": "day",
    "w": "week",
    "M": "month",
    "q": "quarter",
    "y": "year",
}


def only(what: str, body: Any, *known: str) -> Body:
    if not isinstance(body, dict):
        raise TrueupError(f"[{what}] must be an object")
    if unknown := [key for key in body if key not in known]:
        raise TrueupError(f"[{unknown[0]}] is not supported in [{what}]")
    return body


def single(what: str, body: Any) -> tuple[str, Any]:
    if not isinstance(body, dict) or len(body) != 1:
        raise TrueupError(f"[{what}] must be an object with one key")
    return next(iter(body.items()))


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def plain_field(name: Any) -> str:
    return asked_for(str(name).removesuffix(".keyword"))


def instant(value: Any, format_: str = "", zone: str = "UTC", *, round_up: bool = False) -> int:
    """Epoch milliseconds, ISO 8601, or `now` with steps of up to a week and a rounding."""
    text = str(value)
    if re.fullmatch(r"-?\d+(\.\d+)?", text):
        return round(float(text) * (1_000_000 if "epoch_second" in format_ else 1000)) + (999 if round_up else 0)
    if math := re.fullmatch(r"now((?:[+-]\d+[smhHdw])*)(?:/([smhHdwMy]))?", text):
        seconds = {"s": 1, "m": 60, "h": 3600, "H": 3600, "d": 86_400, "w": 604_800}
        at = time.time_ns() // 1000 + sum(int(n) * seconds[u] * 10**6 for n, u in re.findall(r"([+-]\d+)(\w)", math[1]))
        if not math[2]:
            return at
        unit = Every(UNITS[math[2]], zone)
        return unit.following(unit.start(at)) - 1 if round_up else unit.start(at)
    if not re.match(r"\d{4}-\d\d-\d\d", text) or "||" in text or (zone != "UTC" and not re.search(r"T.*[Z+-]", text)):
        raise TrueupError(f"the time [{text[:40]}] is not supported. Send epoch_millis, or ISO 8601 with an offset")
    places = len(re.findall(r"\d", text.partition(".")[2].partition("+")[0].partition("-")[0]))
    unit_micros = 86_400_000_000 if len(text) == 10 else 1_000_000 if not places else 1000 if places <= 3 else 1
    return typed_time(text, "range") + (unit_micros - 1) * round_up


def _text(value: Any) -> str:
    if isinstance(value, dict | list) or value is None:
        raise TrueupError("a value must be a string, a number or a boolean")
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return str(value).lower() if isinstance(value, bool) else str(value)


class Translator:
    def __init__(self, scope: Scope) -> None:
        self._scope, self._depth = scope, 0

    def condition(self, query: Any) -> Condition:
        found = self._translated(query)
        if len(list(islice(found.leaves(), _MOST_CLAUSES + 1))) > _MOST_CLAUSES:
            raise TrueupError(f"the query has more than {_MOST_CLAUSES} clauses")
        return found

    def _translated(self, query: Any) -> Condition:
        name, body = single("query", query)
        translators: dict[str, Callable[[Any], Condition]] = {
            "bool": self._bool, "term": self._term, "terms": self._terms, "range": self._range, "match": self._match,
            "match_phrase": self._match_phrase, "multi_match": self._multi_match, "query_string": self._query_string,
            "exists": lambda body: Condition("exists", plain_field(only(name, body, "field")["field"])),
            "ids": lambda body: any_of(equals("_id", _text(each)) for each in only(name, body, "values")["values"]),
            "wildcard": partial(self._pattern, name), "prefix": partial(self._pattern, name),
            "match_all": lambda _: EVERYTHING, "match_none": lambda _: NOTHING,
        }  # fmt: skip
        if not (translate := translators.get(name)):
            raise TrueupError(f"the query [{name}] is not supported")
        if self._depth > syntax.DEEPEST:
            raise TrueupError(f"the query is nested deeper than {syntax.DEEPEST} levels")
        self._depth += 1
        found = translate({k: v for k, v in body.items() if k not in _UNSCORED} if isinstance(body, dict) else body)
        self._depth -= 1
        return found

    def _bool(self, body: Any) -> Condition:
        only("bool", body, "must", "filter", "should", "must_not", "minimum_should_match")
        must, filters, should, must_not = (
            list(map(self._translated, listed(body.get(key)))) for key in ("must", "filter", "should", "must_not")
        )
        least = str(body.get("minimum_should_match", 0))
        if not least.isdigit() or (int(least) > 1 and len(should) > 10):
            raise TrueupError("[minimum_should_match] must be a count, and above 1 it takes at most 10 clauses")
        needed = max(int(least), not (must or filters)) if should else 0
        return all_of([*must, *filters, *map(negated, must_not), any_of(map(all_of, combinations(should, needed)))])

    def _of_field(self, what: str, body: Any, key: str, *more: str) -> tuple[str, Body]:
        field, given = single(what, body)
        return plain_field(field), only(what, given, key, *more, *_UNSCORED) if isinstance(given, dict) else {
            key: given
        }

    def _equals(self, field: str, value: Any) -> Condition:
        if field in self._scope.times:
            return all_of([time_is(">=", instant(value)), time_is("<=", instant(value, round_up=True))])
        return equals(field, _text(value))

    def _term(self, body: Any) -> Condition:
        field, given = self._of_field("term", body, "value")
        return self._equals(field, given["value"])

    def _terms(self, body: Any) -> Condition:
        field, values = single("terms", body)
        return any_of(self._equals(plain_field(field), value) for value in listed(values))

    def _range(self, body: Any) -> Condition:
        field, given = self._of_field("range", body, *_OPS, "format", "time_zone")
        limits = []
        for key, op in _OPS.items():
            if given.get(key) is not None and field in self._scope.times:
                at = instant(
                    given[key], given.get("format", ""), given.get("time_zone", "UTC"), round_up=key in ("gt", "lte")
                )
                limits.append(time_is(op, at))
            elif given.get(key) is not None:
                limits.append(syntax.compared(field, op, _text(given[key])))
        return all_of(limits or [Condition("exists", field)])

    def _pattern(self, what: str, body: Any) -> Condition:
        """It takes the whole text, as `term` does. In a field that bare words look in, it takes a token too."""
        field, given = self._of_field(what, body, "value", "case_insensitive")
        text = _text(given["value"])
        pattern = text if what == "wildcard" else re.sub(r"[*?\\]", r"\\\g<0>", text) + "*"
        whole = glob(field, pattern, any_case=given.get("case_insensitive") is True)
        return any_of(
            [whole, replace(whole, op="token_regex") if single(what, body)[0] in self._scope.searched else NOTHING]
        )

    def _words(self, field: str, text: str, operator: str = "") -> Condition:
        """With no operator, they are a phrase. A number is one word, and so is the whole of a keyword."""
        if field != plain_field(field) or field == "_id":
            return equals(plain_field(field), text)
        if not operator or re.fullmatch(NUMBER, text):
            return words([field], text)
        each = [words([field], token) for token in tokens(text)]
        return all_of(each) if each and operator.lower() == "and" else any_of(each)

    def _match(self, body: Any) -> Condition:
        field, given = self._of_field("match", body, "query", "operator")
        if field in self._scope.times or not isinstance(given["query"], str):
            return self._equals(field, given["query"])
        return self._words(single("match", body)[0], given["query"], given.get("operator", "or"))

    def _match_phrase(self, body: Any) -> Condition:
        _, given = self._of_field("match_phrase", body, "query")
        return self._words(single("match_phrase", body)[0], _text(given["query"]))

    def _fields(self, patterns: Any) -> list[str]:
        names = [str(each).partition("^")[0] for each in listed(patterns)] or self._scope.searched
        texts = [name for name, kind in self._scope.kinds.items() if kind == "text"] if "*" in "".join(names) else []
        matched = [text for text in texts if any(fnmatchcase(text, name) for name in names)]
        return list(dict.fromkeys([name for name in names if "*" not in name] + matched))

    def _multi_match(self, body: Any) -> Condition:
        only("multi_match", body, "query", "fields", "type", "operator")
        fields, kind = self._fields(body.get("fields")), body.get("type", "best_fields")
        text = _text(body["query"])
        if kind == "phrase_prefix":
            return words(map(plain_field, fields), " ".join(tokens(text)) + "*", wildcards=True)
        if kind not in ("best_fields", "most_fields", "phrase"):
            raise TrueupError(f"the type [{kind}] is not supported in [multi_match]")
        return any_of(
            self._words(each, text, "" if kind == "phrase" else body.get("operator", "or")) for each in fields
        )

    def _query_string(self, body: Any) -> Condition:
        only("query_string", body, "query", "default_field", "fields", "default_operator")
        fields, implied = (
            self._fields(body.get("fields") or body.get("default_field")),
            body.get("default_operator", "OR"),
        )
        return syntax.parse(_text(body["query"]), fields, self._scope.times, implied=str(implied).upper(), lucene=True)
