"""What every part of trueup.yaml shares: frozen values, and a refusal of unknown keys."""

from difflib import get_close_matches
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator


class MisplacedError(ValueError):
    """A fault found by looking at a whole section, with the path to the key that is at fault."""

    def __init__(self, message: str, *path: str) -> None:
        super().__init__(message)
        self.path = path


def suggestion(word: str, choices: list[str]) -> str:
    """A sentence that offers the nearest choice, or else lists them."""
    lowered = {choice.lower(): choice for choice in choices}
    if close := get_close_matches(word.lower(), lowered, n=1):
        return f"Did you mean {lowered[close[0]]!r}?"
    return f"Choose from: {', '.join(choices[:30])}{', ...' * (len(choices) > 30)}." if choices else "There are none."


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in given:
            if key not in known:
                raise MisplacedError(f"unknown key {key!r}. {suggestion(key, known)}", key)
        return {key: value for key, value in given.items() if value is not None}
