"""Compiles the wire reader into the package. With no compiler the build goes on, and NumPy decodes instead."""

import os
import shlex
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_FOLDER = "orchestration/trueup/postgres"


class CompileWire(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        folder, compiler = Path(self.root) / _FOLDER, shlex.split(os.environ.get("CC", "cc"))
        library = folder / "libwire.so"
        library.unlink(missing_ok=True)  # a running process may have the old one mapped
        try:
            subprocess.run([*compiler, "-O2", "-shared", "-fPIC", "-o", library, folder / "wire.c"], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"The wire reader was not compiled, so loads will take more CPU: {error}")
        else:
            build_data["artifacts"].append(f"{_FOLDER}/{library.name}")
            build_data |= {"pure_python": False, "infer_tag": True}
