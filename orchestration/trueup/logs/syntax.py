"""The query language of `trueup logs search`, and of OpenSearch's `query_string`."""

import re
from collections.abc import Sequence
from typing import Any

from trueup.errors import TrueupError
from trueup.logs.conditions import EVERYTHING, Condition, all_of, any_of, negated, time_is, tokens, words
from trueup.logs.times import typed_time

LONGEST = 10_000
DEEPEST = 20
_TERM = r'"(?:[^"\\]|\\.)*"|(?:[^\s()"\\]|\\.)+'
_TOKEN = re.compile(rf"""\s*(?:[()]|[-+!](?=[^\s)])|[\w@.]+:(?=[^\s/])|[\[{{][^\]}}]*[\]}}]|{_TERM})""", re.S)
_RANGE = re.compile(r"([\[{])\s*(\S+)\s+TO\s+(\S+?)\s*([\]}])")
_WORDS = {"&&": "AND", "||": "OR", "!": "NOT", "-": "NOT"}


def parse(query: str, fields: Sequence[str], time: str, *, implied: str = "AND") -> Condition:
    """`implied` joins terms that stand side by side. With OR, those marked + or - are still required or excluded."""
    if len(query) > LONGEST:
        raise TrueupError(f"The query is longer than the limit of {LONGEST:,} characters.")
    found, at = [], 0
    while query[at:].strip():
        if not (token := _TOKEN.match(query, at)):
            raise TrueupError(f"The query has a quote that is not closed, at {query[at:][:40].strip()!r}.")
        found.append(_WORDS.get(token[0].strip(), token[0].strip()))
        at = token.end()
    parser = _Parser(found[::-1], time, implied)
    condition = parser.either(fields, 0) if found else EVERYTHING
    if parser.rest:
        raise TrueupError("The query has a ) with no ( before it. Put text with brackets in double quotes.")
    return condition


def compared(field: str, op: Any, text: str, time: str) -> Condition:
    if field == time:
        return time_is(op, typed_time(text, field))
    return Condition(op, field, float(text) if re.fullmatch(r"-?\d{1,300}(\.\d+)?", text, re.ASCII) else text)


class _Parser:
    def __init__(self, reversed_tokens: list[str], time: str, implied: str) -> None:
        self.rest, self._time, self._implied = reversed_tokens, time, implied

    def _take(self, *expected: str) -> bool:
        return bool(self.rest and self.rest[-1] in expected and self.rest.pop())

    def either(self, fields: Sequence[str], depth: int) -> Condition:
        choices = [self._side_by_side(fields, depth)]
        while self._take("OR"):
            choices.append(self._side_by_side(fields, depth))
        return any_of(choices)

    def _side_by_side(self, fields: Sequence[str], depth: int) -> Condition:
        required, optional, insists = list[Condition](), list[Condition](), False
        while not (required or optional) or (self.rest and self.rest[-1] not in ("OR", ")")):
            mark = self.rest[-1] if self.rest else ""
            run = [self._one(fields, depth)]
            while self._take("AND"):
                run.append(self._one(fields, depth))
            insists |= mark == "+"
            marked = mark == "+" or (mark == "NOT" and len(run) == 1)
            (required if marked or self._implied == "AND" else optional).append(all_of(run))
        return all_of([*required, any_of(optional) if optional and not insists else EVERYTHING])

    def _one(self, fields: Sequence[str], depth: int) -> Condition:
        if depth > DEEPEST:
            raise TrueupError(f"The query is nested deeper than the limit of {DEEPEST} levels.")
        if not self.rest or self.rest[-1] in ("AND", "OR", ")"):
            where = f"before {self.rest[-1]}" if self.rest else "at its end"
            raise TrueupError(f"The query lacks a word {where}. To look for AND, OR or NOT, put it in double quotes.")
        token = self.rest.pop()
        if token in ("NOT", "+"):
            inner = self._one(fields, depth + 1)
            return negated(inner) if token == "NOT" else inner
        if token == "(":
            inner = self.either(fields, depth + 1)
            if not self._take(")"):
                raise TrueupError("The query has a ( that is not closed. Put text with brackets in double quotes.")
            return inner
        if re.fullmatch(r"[\w@.]+:", token) and self.rest:
            return self._of_field(token[:-1].removesuffix(".keyword"), depth)
        return EVERYTHING if token in ("*", "*:*") else _matching(fields, token)

    def _of_field(self, field: str, depth: int) -> Condition:
        sign = (
            "-"
            if self.rest[-1] == "NOT" and len(self.rest) > 1 and self.rest[-2][0].isdigit() and self.rest.pop()
            else ""
        )
        token = self.rest[-1]
        if token == "(":
            return self._one([field], depth + 1)
        self.rest.pop()
        if field == "_exists_" or token == "*":
            return Condition("exists", token if field == "_exists_" else field)
        if bounds := _RANGE.fullmatch(token):
            ends = [({"[": ">=", "{": ">"}[bounds[1]], bounds[2]), ({"]": "<=", "}": "<"}[bounds[4]], bounds[3])]
            limits = [compared(field, op, _plain(text), self._time) for op, text in ends if text != "*"]
            return all_of([Condition("exists", field), *limits])
        if comparison := re.fullmatch(r"([<>]=?|=)(.*)", token, re.S):
            text = _plain(comparison[2] or (self.rest.pop() if self.rest else ""))
            return (
                Condition("equals", field, text)
                if comparison[1] == "="
                else compared(field, comparison[1], text, self._time)
            )
        return compared(field, "=", sign + token, "") if sign else _matching([field], token)


def _plain(token: str) -> str:
    return re.sub(r"\\(.)", r"\1", token[1:-1] if token.startswith('"') else token, flags=re.S)


def _matching(fields: Sequence[str], token: str) -> Condition:
    bare = "" if token.startswith('"') else re.sub(r"\\.", "x", token, flags=re.S)
    if sign := re.search(r"\*(?!$)|\?\w*$|[~^][\d.]*$", bare):
        raise TrueupError(
            f"{sign[0][0]} in {token[:40]!r} is not supported: only a last * is. Quote it to search for it."
        )
    if not tokens(_plain(token)):
        raise TrueupError(f"{token[:40]!r} has no letter or digit, and only those are searched.")
    return words(fields, _plain(token), prefix=bare.endswith("*"))
