"""Runs ClickHouse's own HTTP and native listeners, as `python -m trueup.local.listeners FOLDER`.

chDB's sessions cannot listen. Its private `_chdb.query` starts clickhouse-local itself, which can. That function may
change in any release, so only this module calls it, and pyproject.toml bounds chdb-core to the tested versions.
"""

import os
import signal
import sys
from pathlib import Path

from chdb._chdb import query  # type: ignore[attr-defined]

# clickhouse-local ends with its last statement. This one waits for a reader of the pipe, and no KILL QUERY ends that.
_STATEMENTS = "SYSTEM START LISTEN TCP; SYSTEM START LISTEN HTTP; SELECT 1 INTO OUTFILE 'unread' APPEND"


def main(folder: Path) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a parent that ignores it hands that down, and `down` would wait
    os.chdir(folder)  # it reads config.xml from the working folder
    Path("unread").unlink(missing_ok=True)
    os.mkfifo("unread")
    result = query(_STATEMENTS, "TabSeparated", path=str(folder / "data"))
    sys.exit(result.error_message())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
