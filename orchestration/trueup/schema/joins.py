"""A join as `plan` resolved it."""

from pydantic import BaseModel, ConfigDict

SIDES = ("left", "right")


class HalfPlan(BaseModel):
    model_config = ConfigDict(frozen=True)

    fields: dict[str, str]
    """The input's field for each column, those of the key first."""
    time: str
    source: str = ""
    relation: str = ""
    """For a table, what follows FROM."""
    cursor: str = ""
    topic: str = ""


class JoinPlan(BaseModel):
    model_config = ConfigDict(frozen=True)

    halves: tuple[HalfPlan, HalfPlan]
    within: int
    """In microseconds."""
    kept: tuple[bool, bool]
    """Whether each half makes a row by itself."""
    derived: dict[str, tuple[str, str]] = {}
