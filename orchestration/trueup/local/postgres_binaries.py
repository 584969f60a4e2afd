"""Finds Postgres's programs on this machine, or installs conda-forge's build into a cache."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from trueup.local.conda import installed

_SUPPORTED = range(14, 19)
_USUAL_PLACES = ("usr/lib/postgresql/*/bin", "usr/pgsql-*/bin", "opt/homebrew/opt/postgresql@*/bin")


def postgres_binaries(major: int | None = None) -> Path:
    """The folder that holds `postgres`. `TRUEUP_POSTGRES_VERSION` asks for one major version."""
    major = major or int(os.environ.get("TRUEUP_POSTGRES_VERSION") or 0)
    on_path = shutil.which("postgres")
    candidates = [Path(on_path).resolve().parent] if on_path else []
    for pattern in _USUAL_PLACES:
        candidates += sorted(Path("/").glob(pattern), reverse=True)
    for folder in candidates:
        if _major_version(folder) in ([major] if major else _SUPPORTED):
            return folder
    return installed(
        "postgresql", str(major or _SUPPORTED[-1]), "Install PostgreSQL 14 to 18, with `postgres` on the PATH."
    )


def _major_version(folder: Path) -> int | None:
    if not (folder / "initdb").exists() or not (folder / "postgres").exists():
        return None
    printed = subprocess.run([folder / "postgres", "--version"], capture_output=True, text=True).stdout
    found = re.search(r"\) (\d+)", printed)
    return int(found[1]) if found else None
