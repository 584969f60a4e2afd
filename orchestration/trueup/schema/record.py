"""ch_ddl/tables.json: what `plan` resolved, so that nothing else needs a connection to know it."""

import json
from datetime import date

from pydantic import BaseModel, ConfigDict

from trueup.errors import TrueupError
from trueup.schema.layout import Layout
from trueup.workspace.folder import Workspace

FORMAT = 1
FILE_NAME = "tables.json"


class Stage(BaseModel):
    """One plan's migrations of a table that exists. A database that is several plans behind goes through each."""

    model_config = ConfigDict(frozen=True)

    table: str
    layout: Layout | None = None
    """What the table is afterwards, unless it is dropped."""
    builds: tuple[str, ...]
    swaps: tuple[str, ...] = ()
    """The files that wait until what was built is filled."""

    @property
    def name(self) -> str:
        return (self.builds + self.swaps)[0]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)

    format: int
    first_day: date
    """Where Dagster's daily partitions begin."""
    tables: dict[str, Layout]
    stages: tuple[Stage, ...] = ()

    def text(self) -> str:
        return self.model_dump_json(indent=1, exclude_defaults=True) + "\n"


def read_record(workspace: Workspace) -> Record | None:
    path = workspace.ddl / FILE_NAME
    if not path.exists():
        return None
    try:
        document = json.loads(path.read_text(encoding="utf-8-sig"))
        if document["format"] > FORMAT:
            raise TrueupError(f"ch_ddl/{FILE_NAME} was written by a newer Trueup. Upgrade Trueup.")
        record = Record.model_validate(document)
    except (ValueError, KeyError, TypeError):
        raise TrueupError(
            f"ch_ddl/{FILE_NAME} is damaged. Only `trueup plan` writes it: restore it from version control."
        ) from None
    clustered = bool(workspace.declaration.clickhouse.cluster)
    if any(layout.clustered != clustered for layout in record.tables.values()):
        raise workspace.file.error(
            ("clickhouse", "cluster"),
            f"ch_ddl/ was planned for {'one server' if clustered else 'a cluster'}, and tables cannot move in place. "
            "Undo this, or start again with an empty ch_ddl/ and another `database`",
        )
    return record


def current_record(workspace: Workspace) -> Record:
    """The record, provided that trueup.yaml has not moved on since it was written."""
    record = read_record(workspace)
    if not record:
        raise TrueupError("Nothing is planned yet. Run `trueup plan`.")
    declared = {name: workspace.declaration.fingerprint(name) for name in workspace.declaration.tables}
    planned = {name: layout.declared for name, layout in record.tables.items()}
    if changed := sorted({name for name, _ in declared.items() ^ planned.items()}):
        raise TrueupError(f"trueup.yaml changed since the last plan ({', '.join(changed)}). Run `trueup plan`.")
    return record
