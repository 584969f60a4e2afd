"""The code location that `trueup up` serves."""

import os
from pathlib import Path

from trueup.admin.services import WORKSPACE_VARIABLE
from trueup.defs import build_definitions

definitions = build_definitions(Path(os.environ.get(WORKSPACE_VARIABLE, ".")))
