"""Finds Postgres's programs on this machine, or installs conda-forge's build into a cache."""

import asyncio
import os
import re
import shutil
import subprocess
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from trueup.errors import TrueupError
from trueup.progress import log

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
    return _installed(major or _SUPPORTED[-1])


def _major_version(folder: Path) -> int | None:
    if not (folder / "initdb").exists() or not (folder / "postgres").exists():
        return None
    printed = subprocess.run([folder / "postgres", "--version"], capture_output=True, text=True).stdout
    found = re.search(r"\) (\d+)", printed)
    return int(found[1]) if found else None


def _installed(major: int) -> Path:
    # Postgres will not run as root, and the user that it runs as cannot enter root's home.
    cache = Path("/var/cache/trueup") if os.geteuid() == 0 else user_cache_path("trueup")
    prefix = cache / f"postgresql-{major}"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "install.lock"):
        if not (prefix / ".complete").exists():
            log.info("Installing PostgreSQL %s from conda-forge into %s (once)", major, prefix)
            try:
                asyncio.run(_install(major, prefix, cache))
            except Exception as error:  # rattler's errors share no base class
                raise TrueupError(
                    f"Could not install PostgreSQL {major} from conda-forge: {error}\n"
                    "Install PostgreSQL 14 to 18 yourself and put `postgres` on the PATH."
                ) from error
            (prefix / ".complete").touch()
    return prefix / "bin"


async def _install(major: int, prefix: Path, cache: Path) -> None:
    from rattler import Gateway, VirtualPackage, install, solve

    records = await solve(
        ["conda-forge"],
        [f"postgresql {major}.*"],
        gateway=Gateway(cache_dir=cache / "index"),
        virtual_packages=VirtualPackage.detect(),
    )
    await install(records, target_prefix=prefix, cache_dir=cache / "packages", show_progress=False)
