"""dbt's manifests, parsed with no connection and cached until a file of the project changes."""

import hashlib
import shutil
from importlib.metadata import version
from typing import Any

from filelock import FileLock

from trueup.admin import dbt
from trueup.workspace.folder import Workspace

_NOT_SOURCES = {"target", "logs", "profiles.yml", ".user.yml"}


def manifest(workspace: Workspace, target: str) -> dict[str, Any]:
    digest = hashlib.sha256(version("dbt-core").encode())
    for path in sorted(workspace.dbt.rglob("*")):
        relative = path.relative_to(workspace.dbt)
        if path.is_file() and relative.parts[0] not in _NOT_SOURCES:
            digest.update(bytes(relative) + path.read_bytes())
    cache = workspace.state / "dbt-manifests" / target
    cache.mkdir(parents=True, exist_ok=True)
    cached = cache / f"{digest.hexdigest()[:16]}.json"
    with FileLock(cache / "parse.lock"):
        if not cached.exists():
            with dbt.scratch_folder(workspace, connected=False) as folder:
                dbt.run_dbt(workspace, folder, "parse", target=target)
                for outdated in cache.glob("*.json"):
                    outdated.unlink()
                shutil.copy(folder / "manifest.json", cache / "new")
                (cache / "new").replace(cached)
        return dbt.read_json(cached)
