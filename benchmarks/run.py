"""Times Trueup's real commands and API, with default settings, beside their baselines in one run."""

import argparse
import shutil
import tempfile
from pathlib import Path

import moving
import reading
from rig import Rig
from trueup.admin.services import down
from trueup.local.postgres import LocalPostgres

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=10_000_000)
parser.add_argument("--runs", type=int, default=3)
parser.add_argument("--only", choices=["moving", "reading"])
options = parser.parse_args()

with tempfile.TemporaryDirectory(prefix="trueup-bench-") as folder:
    postgres = LocalPostgres(Path(folder) / ".trueup")
    try:
        postgres.start()
        rig = Rig(Path(folder), postgres.url(), options.rows)
        if options.only != "reading":
            moving.measure(rig, options.runs)
        if options.only != "moving":
            reading.measure(rig)
    finally:
        down(Path(folder) / ".trueup")
        shutil.rmtree(postgres.data.parent, ignore_errors=True)
