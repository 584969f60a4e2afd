"""The grammar of filters, which `--where` and the conditions in metrics share."""

import re
from dataclasses import dataclass
from typing import Any, Literal, get_args

Operator = Literal["=", "!=", "<", "<=", ">", ">=", "in", "not in", "contains", "is null", "is not null"]

QUOTED = r"""'(?:[^']|'')*+'|"(?:[^"]|"")*+\""""
_TYPED = re.compile(
    r"""\s*+(?: "(?P<quoted>(?:[^"]|""){1,200})" | (?P<bare>[^=!<>~]{1,200}?) )
        (?: (?P<gap>\s*+)(?P<sign>!=|<>|<=|>=|[=<>~]) (?P<value>.*)
          | \s++(?P<null>is\s++(?:not\s++)?null)\s*+
          | \s++(?P<word>not\s++in|in|contains)(?:\s|(?=\())(?P<values>.*) )""",
    re.I | re.S | re.X | re.ASCII,
)
_FLAG = re.compile(r'(?P<negated>not\s++)?(?:"(?P<quoted>(?:[^"]|"")+)"|(?P<bare>[\w.]+))', re.I)
_ITEM = re.compile(rf"\s*+((?:{QUOTED})(?=\s*+(?:,|\Z))|[^,]*+)\s*+(,|\Z)")
_SECOND_CONDITION = re.compile(r"\s(?:and|or)\s++\S{1,200}?(?:\s*+[=<>!~]|\s++(?:is|in|not|contains)\b)", re.I)
_SPELLINGS = {"~": "contains", "<>": "!="}


@dataclass(frozen=True)
class Filter:
    """A condition on one column, such as `Filter("status", "in", ["QUEUED", "FAILED"])`."""

    column: str
    """The column's name."""
    operator: Operator = "="
    """One of `=`, `!=`, `<`, `<=`, `>`, `>=`, `in`, `not in`, `contains`, `is null` and `is not null`."""
    value: Any = None
    """It is a list for `in` and `not in`, and is left out for the two null tests."""


def read_filter(text: str, *, as_sql: bool = False) -> tuple[Filter, str | None]:
    """The filter, and a warning if it may not say what was meant. Raises ValueError.

    With a space before the operator, the value is read as in SQL. With none, it is all that follows the operator.
    """
    match = _TYPED.fullmatch(text)
    if not match:
        raise ValueError(
            f"{text[:80]!r} is not a filter. Write COL=VALUE, or use != < <= > >= or ~ (contains), "
            "'COL in A,B', 'COL not in A,B', 'COL is null' or 'COL is not null'"
        )
    column = match["bare"] or match["quoted"].replace('""', '"')
    spelled = " ".join((match["sign"] or match["null"] or match["word"]).lower().split())
    operator = next(each for each in get_args(Operator) if each == _SPELLINGS.get(spelled, spelled))
    if match["null"]:
        return Filter(column, operator), None
    if operator.endswith("in"):
        return Filter(column, operator, _sql_values(match["values"].strip())), None
    value = match["value"] if match["sign"] else match["values"]
    if as_sql or match["word"] or match["gap"] or spelled == "<>":
        return Filter(column, operator, _sql_value(value.removeprefix("=") if operator == "=" else value)), None
    warning = None
    if value != value.strip() or value.startswith("=") or re.fullmatch(QUOTED, value):
        warning = (
            f"The filter on {column!r} takes all that follows {spelled} as its value, which is {value[:80]!r}. "
            f"To have it read as in SQL, put a space on each side of {spelled}."
        )
    return Filter(column, operator, value), warning


def _sql_value(text: str) -> str:
    text = text.strip()
    if re.fullmatch(QUOTED, text):
        return text[1:-1].replace(text[0] * 2, text[0])
    if _SECOND_CONDITION.search(text):
        raise ValueError(f"{text[:80]!r} holds a second condition. Give each as a filter, or put the value in quotes")
    if text.startswith(("'", '"')):
        raise ValueError(f"the quotes in {text[:80]!r} do not enclose one value. Write a quote inside a value twice")
    if text.lower() == "null":
        raise ValueError("nothing equals NULL. Write `is null`, or 'null' in quotes for the text")
    return text


def _sql_values(text: str) -> list[str]:
    if re.fullmatch(rf"\((?:{QUOTED}|[^()])++\)", text):
        text = text[1:-1]
    values = []
    for item in _ITEM.finditer(text):
        values.append(_sql_value(item[1]))
        if not item[2]:
            break
    return values


def read_conditions(text: str) -> tuple[Filter, ...]:
    """Filters and boolean columns, joined by `and`. Every value is read as in SQL. Raises ValueError."""
    return tuple(map(_condition, conjuncts(text)))


def conjuncts(text: str) -> list[str]:
    """The parts between each `and` that is outside quotes. Raises ValueError."""
    parts, start = [], 0
    for found in re.finditer(rf"{QUOTED}|(?<=\s)(and|or)(?=\s)", text, re.I):
        if found[1] and found[1].lower() == "or":
            raise ValueError("conditions can only be joined by `and`. For one of several values, write COL in A,B")
        if found[1]:
            parts.append(text[start : found.start()].strip())
            start = found.end()
    return [*parts, text[start:].strip()]


def _condition(text: str) -> Filter:
    if flag := _FLAG.fullmatch(text):
        return Filter(flag["bare"] or flag["quoted"].replace('""', '"'), "=", not flag["negated"])
    return read_filter(text, as_sql=True)[0]
