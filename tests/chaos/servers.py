"""One Postgres and one ClickHouse engine, which a run of seeds shares, kills and restores."""

import shutil
import signal
import subprocess
from contextlib import suppress

import psutil

from trueup.local import engine
from trueup.local.postgres import LocalPostgres

SETTINGS = {"fsync": "off", "max_wal_size": "48MB", "min_wal_size": "32MB", "shared_buffers": "16MB"}


class Servers:
    def __init__(self, folder):
        self._folder = folder
        self.postgres = LocalPostgres(folder)
        self.start()

    def start(self):
        self.postgres.start(SETTINGS)
        at = engine.ensure_running(self._folder)
        self.clickhouse_url = f"http://{at.user}:{at.password}@{at.host}:{at.port}"

    def close(self):
        engine.service(self._folder).stop(signal.SIGKILL)
        self.postgres.stop()
        shutil.rmtree(self.postgres.data.parent, ignore_errors=True)

    def signal(self, name, number):
        """Return whether it was running."""
        leader = (self.postgres.service if name == "postgres" else engine.service(self._folder)).process()
        for process in [leader, *leader.children()] if leader else ():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        return bool(leader)

    def kill(self, name):
        """And start it again."""
        was_running = self.signal(name, signal.SIGKILL)
        if name == "postgres":
            self.postgres.stop()
            (self.postgres.data / "postmaster.pid").unlink()
        else:
            engine.service(self._folder).stop(signal.SIGKILL)
        self.start()
        return was_running

    def copy_postgres(self, *, back=False):
        """Its whole data folder, slots included."""
        data, copy = self.postgres.data, self.postgres.data.with_name("copy")
        origin, target = (copy, data) if back else (data, copy)
        self.postgres.stop()
        shutil.rmtree(target, ignore_errors=True)
        subprocess.run(["cp", "-a", origin, target], check=True)
        self.start()
