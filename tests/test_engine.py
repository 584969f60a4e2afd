"""The embedded engine, and the same client path over TLS."""

import select
import socket
import ssl
import stat
import threading
from contextlib import suppress
from http.client import HTTPConnection
from urllib.parse import urlsplit

import clickhouse_connect
import numpy as np
import psutil
import pyarrow as pa
import pytest

import managed
import sample_events as events
from trueup.admin import dbt, dbt_files
from trueup.errors import TrueupError
from trueup.local import engine
from trueup.store.client import ClickHouse
from trueup.store.uploads import RowStream
from trueup.workspace.folder import Workspace


def test_it_starts_on_demand_listens_on_loopback_and_demands_its_password(make_project):
    project = make_project(embedded=True)
    project.declare({})
    assert project.run("sql", "SELECT 1 + 1").out == "2\n"
    service = engine.service(project.root / ".trueup")
    process = service.process()
    assert {each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"} == {"127.0.0.1"}
    assert stat.S_IMODE((project.root / ".trueup/clickhouse/password").stat().st_mode) == 0o600
    for path in ("/?query=SELECT%201", "/?query=SELECT%201&password=", "/?query=SELECT%201&user=trueup"):
        connection = HTTPConnection("127.0.0.1", service.port)
        connection.request("GET", path)
        assert connection.getresponse().status >= 400
    process.kill()
    assert project.run("sql", "SELECT 1 + 1").out == "2\n"
    process = service.process()
    assert "Stopped ClickHouse" in project.run("down").out
    assert not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    assert "Nothing was running" in project.run("down").out


def test_an_ordinary_client_can_insert_bind_and_keep_a_session(clickhouse_url):
    client = clickhouse_connect.get_client(dsn=clickhouse_url)
    client.command("CREATE TEMPORARY TABLE mine (a Int32, b String)")
    client.insert("mine", [[1, "x\ty"], [2, "'"]], column_names=["a", "b"], column_type_names=["Int32", "String"])
    assert client.query("SELECT a FROM mine WHERE b = {b:String}", {"b": "x\ty"}).result_rows == [(1,)]
    assert client.command("SELECT getSetting('max_block_size')", settings={"max_block_size": 7}) == 7
    assert client.command("SELECT getSetting('max_block_size')") != 7


@pytest.mark.parametrize("fault", ["ends early", "is refused"])
def test_a_streamed_insert_that_fails_stores_nothing_and_leaves_the_connection_usable(project, fault):
    project.declare({})
    clickhouse = ClickHouse(Workspace(project.root).clickhouse(), project.database)
    clickhouse.run(f"CREATE DATABASE {project.database}")
    clickhouse.run(f"CREATE TABLE {clickhouse.table('t')} (n Int64) ENGINE = MergeTree ORDER BY n")

    def insert(select, *, whole=True):
        def pieces():
            yield from [pa.table({"n": np.arange(200_000)})] * 3
            if not whole:
                raise InterruptedError

        stream = RowStream(pieces(), {"n": "Int64"})
        sql = f"INSERT INTO {clickhouse.table('t')} SELECT {select} FROM {stream.source}"
        clickhouse.send(sql, stream, log_comment=clickhouse.log_comment("test"))

    with pytest.raises(TrueupError, match=None if fault == "ends early" else "nonsense"):
        insert("n", whole=False) if fault == "ends early" else insert("nonsense")
    clickhouse.wait_out("test")
    insert("n")
    assert project.ch("SELECT count() FROM t") == [(600_000,)]


def test_a_read_only_user_can_query_the_views(project):
    events.start(project, retention_days=30)
    for view in ("events", "hourly", "daily"):
        assert project.client.query(f"SELECT * FROM {view}", settings={"readonly": 1}).result_rows


@pytest.fixture
def tls_front(tmp_path, clickhouse_url):
    """Terminates TLS in front of the engine, as a server's HTTPS port does."""
    certificate, key = managed.certificate(tmp_path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)

    def relay(plain):
        with suppress(OSError), context.wrap_socket(plain, server_side=True) as front:
            back = socket.create_connection(("127.0.0.1", urlsplit(clickhouse_url).port))
            while True:
                ready = front if front.pending() else select.select([front, back], [], [])[0][0]
                if not (data := ready.recv(1 << 16)):
                    return back.close()
                (back if ready is front else front).sendall(data)

    def serve():
        with suppress(OSError):
            while True:
                threading.Thread(target=relay, args=[listener.accept()[0]], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield (
            f"{clickhouse_url.rpartition(':')[0].replace('http', 'https', 1)}:{listener.getsockname()[1]}",
            certificate,
        )


@pytest.mark.extended
def test_tls_is_verified(project, tls_front, monkeypatch):
    url, certificate = tls_front
    monkeypatch.setenv("TEST_CLICKHOUSE", url)
    events.create(project)
    project.declare(events.declaration())
    assert "is not trusted" in project.run("sql", "SELECT 1", expect=2).err
    monkeypatch.setenv("TEST_CLICKHOUSE", f"{url}?ca_cert={certificate}")
    dbt_files.scaffold(project.root / "dbt_project", {"events": "created_at"})
    project.start(events.declaration())
    project.run("verify")
    with dbt.scratch_folder(workspace := Workspace(project.root), connected=True) as folder:
        dbt.run_dbt(workspace, folder, "run")
    monkeypatch.delenv("TEST_CLICKHOUSE")
    events.assert_all(project)
    project.assert_same("SELECT count(*) FROM events", "SELECT sum(row_count) FROM mart_events_daily")
    assert project.ch("SELECT count() FROM _tu_ledger WHERE kind = 'mart'") == [(0,)], "dbt has a table of its own"
