"""Logs and expired days: Parquet on object storage. Writing and searching share nothing but the bucket."""

import os
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from trueup.errors import TrueupError
from trueup.workspace.folder import Workspace

if TYPE_CHECKING:
    from trueup.logs.api import Logs

__all__ = ["TrueupError", "connect"]

try:
    for _module in ("obstore", "backports.zstd"):
        import_module(_module)
except ImportError:
    raise TrueupError("Logs and the archive are an extra. In a clone of Trueup, run: pip install '.[logs]'") from None


def connect(stream: str, workspace: str | os.PathLike[str] = ".") -> "Logs":
    """A log stream, or an archived table, of the workspace at or above this folder. It needs no database."""
    from trueup.logs.api import Logs

    return Logs(Workspace.find(Path(workspace)), stream)
