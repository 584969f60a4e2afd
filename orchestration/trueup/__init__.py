"""Postgres tables and their rollups, live in ClickHouse, with proof that they agree."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dagster import Definitions

__all__ = ["definitions"]


def definitions(path: str | os.PathLike[str] = ".") -> "Definitions":
    """The workspace at or above `path`, ready to merge with your own definitions. It needs no connection."""
    from trueup.defs import build_definitions
    from trueup.workspace.folder import Workspace

    return build_definitions(Workspace.find(Path(path)).root)
