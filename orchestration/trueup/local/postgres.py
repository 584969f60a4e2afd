"""A private Postgres server on loopback, for the demo and the tests."""

import os
import pwd
import secrets
import signal
import stat
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

import psycopg

from trueup.errors import TrueupError
from trueup.local.postgres_binaries import postgres_binaries
from trueup.local.processes import LOOPBACK, Service, free_port, write_private

_SETTINGS = {
    "listen_addresses": LOOPBACK,
    "unix_socket_directories": "",
    "wal_level": "logical",
    "max_replication_slots": "40",
    "max_wal_senders": "40",
    "max_wal_size": "4GB",
}


class LocalPostgres:
    def __init__(self, state: Path) -> None:
        self.service = Service(state, "postgres")
        self._folder = state / "postgres"  # a link, where the server's user cannot reach `state`
        self._password_file = state / "postgres.password"

    def url(self, database: str = "postgres") -> str:
        password = self._password_file.read_text()
        return f"postgresql://postgres:{password}@{LOOPBACK}:{self.service.port}/{database}"

    @property
    def data(self) -> Path:
        return self._folder.resolve() / "data"

    def binaries(self) -> Path:
        version = self.data / "PG_VERSION"
        return postgres_binaries(int(version.read_text()) if version.exists() else None)

    def start(self, settings: Mapping[str, str] | None = None) -> None:
        if self.service.process():
            return
        binaries = self.binaries()
        if not self.data.exists():
            self._create(binaries)
        port = free_port(self.service.port)
        options = {**_SETTINGS, **(settings or {}), "port": str(port)}
        command: list[str | Path] = [binaries / "postgres", "-D", self.data]
        command += [f"--{name}={value}" for name, value in options.items()]
        self.service.start(command, port=port, user=_server_user())
        self.service.wait_until(self._answers)

    def stop(self) -> bool:
        return self.service.stop(signal.SIGINT)

    def _answers(self) -> bool:
        try:
            with psycopg.connect(self.url(), connect_timeout=5) as connection:
                connection.execute("SELECT 1")
        except psycopg.OperationalError:
            return False
        return True

    def _create(self, binaries: Path) -> None:
        user = _server_user()
        write_private(self._password_file, secrets.token_hex(16))
        if self._folder.is_symlink():
            self._folder.unlink()
        if user and not all(p.stat().st_mode & stat.S_IXOTH for p in self._folder.resolve().parents):
            self._folder.symlink_to(tempfile.mkdtemp(prefix="trueup-postgres-", dir="/var/tmp"))
        self._folder.mkdir(exist_ok=True, mode=0o700)
        password = self._folder.resolve() / "password"
        write_private(password, self._password_file.read_text())
        if user:
            os.chown(self._folder, *user)
            os.chown(password, *user)
        options = ["-U", "postgres", "-A", "scram-sha-256", "-E", "UTF8", "--locale=C", "--no-sync"]
        result = subprocess.run(
            [binaries / "initdb", "-D", self.data, f"--pwfile={password}", *options],
            capture_output=True,
            text=True,
            cwd="/",
            user=user and user[0],
            group=user and user[1],
            extra_groups=[] if user else None,
        )
        password.unlink()
        if result.returncode:
            raise TrueupError(f"Could not create a local Postgres in {self.data}: {result.stderr.strip()}")


def _server_user() -> tuple[int, int] | None:
    """Postgres refuses to run as root."""
    if os.geteuid() != 0:
        return None
    nobody = pwd.getpwnam("nobody")
    return nobody.pw_uid, nobody.pw_gid
