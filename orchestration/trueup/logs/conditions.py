"""What a search asks for, as a tree that travels as JSON and becomes DataFusion's SQL."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from trueup.logs.columns import ID, TIME
from trueup.quoting import pg_text

Op = Literal["and", "or", "not", "words", "prefix", "equals", "exists", "<", "<=", ">", ">=", "="]
_BETWEEN = r"[^\pL\pN]"


@dataclass(frozen=True)
class Condition:
    """A comparison with a number reads the field as a number. Times are compared only by `>=` and `<`."""

    op: Op
    field: str = ""
    value: str | int | float = ""
    parts: tuple["Condition", ...] = ()

    @staticmethod
    def parse(document: Mapping[str, Any]) -> "Condition":
        return Condition(
            document["op"], document["field"], document["value"], tuple(map(Condition.parse, document["parts"]))
        )

    def leaves(self) -> Iterator["Condition"]:
        if self.op in ("and", "or", "not"):
            for part in self.parts:
                yield from part.leaves()
        else:
            yield self

    def narrowed(self, first: int, last: int, fields: Mapping[str, object] | None = None) -> "Condition":
        """What is left to ask of rows within these times, that have only these fields."""
        parts = (part.narrowed(first, last, fields) for part in self.parts)
        if self.op in ("and", "or", "not"):
            return all_of(parts) if self.op == "and" else any_of(parts) if self.op == "or" else negated(next(parts))
        if self.field == TIME and not first < int(self.value) <= last:
            return EVERYTHING if (int(self.value) <= first) == (self.op == ">=") else NOTHING
        return NOTHING if fields and self.field not in (*fields, TIME, ID) else self

    def sql(self, column: Callable[[str], str]) -> str:
        """Never NULL. `column` names a field's text."""
        if self.op in ("and", "or"):
            return "(" + (f" {self.op} ".join(part.sql(column) for part in self.parts) or str(self.op == "and")) + ")"
        if self.op == "not":
            return f"(NOT {self.parts[0].sql(column)})"
        text = column(self.field)
        if self.op == "exists":
            return f"({text} IS NOT NULL)"
        if self.op in ("words", "prefix"):
            end = f"({_BETWEEN}|$)" if self.op == "words" else ""
            pattern = f"(?i)(^|{_BETWEEN}){f'{_BETWEEN}+'.join(tokens(str(self.value)))}{end}"
            return f"(regexp_like({text}, {pg_text(pattern)}) IS TRUE)"
        if isinstance(self.value, str):
            return f"(({text} {'=' if self.op == 'equals' else self.op} {pg_text(self.value)}) IS TRUE)"
        if self.field in (TIME, ID):
            return f"({text} {self.op} {int(self.value)})"
        return f"(({as_number(text)} {self.op} CAST('{float(self.value)!r}' AS DOUBLE)) IS TRUE)"


EVERYTHING, NOTHING = Condition("and"), Condition("or")


def as_number(text: str) -> str:
    return f"nanvl(TRY_CAST({text} AS DOUBLE), NULL)"


def tokens(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text)


def words(fields: Iterable[str], text: str, *, prefix: bool = False) -> Condition:
    """The text's tokens, in order and next to each other, in any of these fields."""
    return any_of(Condition("prefix" if prefix else "words", field, text) for field in fields if tokens(text))


def _joined(neutral: Condition, decisive: Condition, parts: Iterable[Condition]) -> Condition:
    kept = [part for part in parts if part != neutral]
    return decisive if decisive in kept else kept[0] if len(kept) == 1 else Condition(neutral.op, parts=tuple(kept))


def all_of(parts: Iterable[Condition]) -> Condition:
    return _joined(EVERYTHING, NOTHING, parts)


def any_of(parts: Iterable[Condition]) -> Condition:
    return _joined(NOTHING, EVERYTHING, parts)


def negated(part: Condition) -> Condition:
    return {EVERYTHING: NOTHING, NOTHING: EVERYTHING}.get(part) or Condition("not", parts=(part,))


def time_is(op: str, at: int) -> Condition:
    if op == "=":
        return all_of([time_is(">=", at), time_is("<=", at)])
    return Condition(">=" if op[0] == ">" else "<", TIME, at + (op in (">", "<=")))
