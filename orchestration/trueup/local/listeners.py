"""Runs ClickHouse's own HTTP and native listeners, as `python -m trueup.local.listeners FOLDER`.

chDB's sessions cannot listen. Its private `_chdb.query` starts clickhouse-local itself, which can. That function may
change in any release, so only this module calls it, and pyproject.toml bounds chdb-core to the tested versions.
"""

import os
import shutil
import signal
import sys
import threading
from pathlib import Path

from chdb._chdb import query  # type: ignore[attr-defined]

from trueup.quoting import ch_text

_CONFIGURATION = ("config.xml", "config.d", "users.xml", "users.d")


def main(folder: Path) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a parent that ignores it hands that down, and `down` would wait
    working, gate, unread = folder / "starting", folder / "gate", folder / "unread"
    shutil.rmtree(working, ignore_errors=True)
    working.mkdir()
    for name in _CONFIGURATION:  # clickhouse-local reads them from its working folder
        (working / name).symlink_to(folder / name)
    os.chdir(working)
    for pipe in (gate, unread):
        pipe.unlink(missing_ok=True)
        os.mkfifo(pipe)
    threading.Thread(target=_remove_working_folder, args=[working, gate], daemon=True).start()
    statements = [
        # At first `default` also shows files as tables, which needs a working folder. It comes back without them.
        "DETACH DATABASE default",
        "ATTACH DATABASE default",
        f"SELECT * FROM numbers(500000) INTO OUTFILE {ch_text(str(gate))} APPEND",  # more than a pipe holds
        "SYSTEM START LISTEN TCP",
        "SYSTEM START LISTEN HTTP",
        # The process ends with its last statement. This one waits for a reader, and no KILL QUERY ends that.
        f"SELECT 1 INTO OUTFILE {ch_text(str(unread))} APPEND",
    ]
    result = query("; ".join(statements), "TabSeparated", path=str(folder / "data"))
    sys.exit(result.error_message())


def _remove_working_folder(working: Path, gate: Path) -> None:
    """In clickhouse-local, the function `file()` reads any file for any login. With no working folder, it fails.

    The gate opens once the configuration is read, and the ports open once the gate is drained.
    """
    pipe = os.open(gate, os.O_RDONLY)
    shutil.rmtree(working)
    while os.read(pipe, 1 << 16):
        pass


if __name__ == "__main__":
    main(Path(sys.argv[1]))
