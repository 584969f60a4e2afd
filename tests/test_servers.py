"""ClickHouse as it is deployed: older releases, a server's limits, proxies, and Cloud's replicas."""

import json
import threading
import time

import clickhouse_connect
import pytest

import sample_events as events
from engines import use_engine
from fronts import front, nginx
from harness import REPOSITORY, sampled, wait_for
from trueup.postgres import binary, database
from trueup.store import uploads
from trueup.store.client import ClickHouse
from trueup.workspace.folder import Workspace

ODD = {"odd": {"time": "at", "rollups": {"odd_daily": {"grain": "day", "metrics": {"n": "count"}}}}}


@pytest.fixture
def strict(project, clickhouse_url, monkeypatch):
    """Trueup goes through it, and the test's own queries do not."""
    events.create(project, rows=3000)
    project.declare(events.declaration())
    project.run("plan")
    project.run("migrate")
    assert project.client
    monkeypatch.setattr(database, "SMALL_BYTES", 0)
    monkeypatch.setattr(binary, "_PIECE_BYTES", 40_000)
    with front(clickhouse_url) as server:
        monkeypatch.setenv("TEST_CLICKHOUSE", server.url)
        yield server


@pytest.mark.parametrize("release", sampled(["25.8", "26.3"]))
def test_an_older_release_works_and_its_workspace_opens_on_the_newest(make_project, monkeypatch, release):
    project = make_project(embedded=True)
    use_engine(monkeypatch, release)
    events.create(project)
    project.pg("""
        CREATE TABLE odd (id uuid PRIMARY KEY DEFAULT gen_random_uuid(), other uuid, day date, at timestamptz);
        INSERT INTO odd (other, day, at) VALUES
            (gen_random_uuid(), '1900-01-01', '2299-12-30 23:59:59.999999'), (NULL, NULL, '1900-01-01'),
            (NULL, '1899-12-31', now()), (NULL, NULL, 'infinity')
    """)
    tables = events.declaration(retention_days=30) | ODD
    assert "holds only the days from 1900-01-01" in project.start(tables, expect=1).err
    assert project.run("sql", "SELECT version()").out.startswith(release)
    with events.live_writes(project):
        project.pg("INSERT INTO odd (at) VALUES ('2300-01-01'), (now()); UPDATE odd SET other = id WHERE other IS NULL")
        project.start(events.declaration(retention_days=30, order_by=["status"]) | ODD, expect=1)
    project.sync(expect=1)
    events.assert_all(project)
    project.assert_table("odd", "at < '2300-01-01' AND day IS DISTINCT FROM '1899-12-31'")
    project.assert_same("SELECT min(at) FROM odd", "SELECT min(bucket) FROM odd_daily")
    project.run("verify", "events", "--strict")
    assert "cannot be compared" in project.run("rows", "odd", "--where", "day<1800-01-01", expect=2).err
    tables["events"]["rollups"]["daily"]["where"] = "created_at > now()"
    project.declare(tables)
    assert "now() can answer differently" in project.run("plan", expect=2).err

    project.declare(events.declaration(retention_days=30, order_by=["status"]) | ODD)
    project.run("down")
    use_engine(monkeypatch, "newest")
    project.reconnect()
    assert "Run `trueup verify odd --repair`" in project.sync(expect=1).err
    project.run("verify", "odd", "--repair")
    project.run("verify", "--strict")
    events.assert_all(project)
    project.assert_same("SELECT id, other, day FROM odd", "SELECT id, other, day FROM odd")


@pytest.mark.extended
def test_a_table_above_the_size_that_may_be_dropped_is_rebuilt_and_dropped(project, clickhouse_url, monkeypatch):
    events.start(project)
    with front(clickhouse_url) as server:
        server.defaults = {"max_table_size_to_drop": 1}
        monkeypatch.setenv("TEST_CLICKHOUSE", server.url)
        assert "MAX_DROP_SIZE_LIMIT" in project.run("sql", "DROP TABLE events_raw", expect=2).err
        project.start(events.declaration(order_by=["status"]))
        events.assert_all(project)
        project.declare({})
        project.run("plan", "--allow-destructive")
        project.sync()
    assert project.ch("SELECT name FROM system.tables WHERE database = currentDatabase() AND name LIKE 'events%'") == []


def test_a_load_goes_on_after_the_source_stalls(project, strict, monkeypatch):
    strict.receive_timeout, read, calls = 1, binary._read_piece, []
    monkeypatch.setattr(uploads, "STALL_SECONDS", 0.3)

    def stalling(*arguments):
        calls.append(time.sleep(1.5 if len(calls) == 2 else 0))
        return read(*arguments)

    monkeypatch.setattr(binary, "_read_piece", stalling)
    project.sync()
    assert len(calls) > 3 and not strict.timeouts
    events.assert_all(project)


def test_an_upload_that_is_cut_after_some_blocks_loses_and_doubles_nothing(project, strict):
    strict.cut_after = 60_000
    project.sync(expect=None)
    assert not strict.cut_after
    project.sync()
    events.assert_all(project)


def test_half_an_answer_and_a_late_error_are_not_taken_for_results(project, strict):
    project.sync()
    project.pg("UPDATE events SET attempts = 9 WHERE id < 50")
    strict.halves_answer_to = "_tu_batch"
    project.sync(expect=None)
    assert not strict.halves_answer_to
    project.sync()
    events.assert_all(project)
    strict.fails_late = "FROM hourly"
    failed = project.run("sql", "SELECT * FROM hourly", expect=2)
    assert not failed.out and "Memory limit" in failed.err


def test_a_refusal_gives_its_real_cause_and_is_not_retried(project, strict):
    strict.constants = ["transform_null_in"]
    assert "does not let Trueup set transform_null_in" in project.run("sync", "--follow", expect=2).err
    strict.constants = ()
    project.sync()
    strict.field_size = 200
    project.pg("UPDATE events SET attempts = 9 WHERE id < 50")
    said = project.sync(expect=2).err
    assert "Field value too long" in said and "Cannot reach" not in said


def test_on_cloud_an_interrupted_insert_is_waited_for_on_any_replica(project, clickhouse_url, monkeypatch):
    events.create(project)
    with front(clickhouse_url, replicas=2) as cloud:
        monkeypatch.setenv("TEST_CLICKHOUSE", cloud.url)
        project.start(events.declaration())
        with events.live_writes(project):
            project.sync()
        project.sync()
        clickhouse = ClickHouse(Workspace(project.root).clickhouse(), project.database)
        running = f"SELECT 1 FROM system.processes WHERE Settings['log_comment'] = '{clickhouse.log_comment('t')}'"
        monkeypatch.delenv("TEST_CLICKHOUSE")
        slow = threading.Thread(target=clickhouse.run_tagged, args=["SELECT sleep(2)", "t"])
        slow.start()
        wait_for(lambda: project.ch(running), "the statement")
        clickhouse.wait_out("t")
        assert not project.ch(running)
        slow.join()
    events.assert_all(project)


@pytest.mark.extended
def test_the_widest_demo_table_streams_through_nginx(project, clickhouse_url, tmp_path, monkeypatch):
    script = (REPOSITORY / "orchestration/trueup/demo/video.sql").read_text()
    project.pg(script.replace("generate_series(1, 40000)", "generate_series(1, 300)"))
    project.declare("video_views: {time: started_at, rollups: {daily: {grain: day, metrics: {ms: sum(watch_ms)}}}}")
    project.run("plan")
    project.run("migrate")
    assert project.client and len(project.pg("SELECT * FROM video_views")[0]) == 202
    with nginx(tmp_path, clickhouse_url) as url:
        monkeypatch.setenv("TEST_CLICKHOUSE", url)
        project.sync()
        project.pg(
            "UPDATE video_views SET watch_ms = 7 WHERE viewer_id % 2 = 0; DELETE FROM video_views WHERE viewer_id < 900"
        )
        project.sync()
        project.assert_table("video_views")
        project.run("verify", "--strict")
        assert "client_max_body_size 0" in project.run("doctor", expect=2).out
        project.pg("UPDATE video_views SET country = repeat(md5(id::text), 200)")
        assert "client_max_body_size 0" in project.sync(expect=2).err
    with nginx(tmp_path, clickhouse_url, "client_max_body_size 0;") as url:
        monkeypatch.setenv("TEST_CLICKHOUSE", url)
        project.sync()
        project.run("doctor")
    project.assert_table("video_views")
    project.assert_same("SELECT sum(watch_ms) FROM video_views", "SELECT sum(ms) FROM daily")


def test_connect_info_gives_a_login_that_can_only_read(make_project, tmp_path):
    project = make_project(embedded=True)
    events.start(project)
    said = project.run("connect-info").out
    own = project.root / ".trueup/clickhouse/password"
    assert "jdbc:clickhouse:http://127.0.0.1" in said and own.read_text() not in said
    reader = clickhouse_connect.get_client(dsn=json.loads(project.run("connect-info", "--json").out)["dsn"])
    assert reader.query("SELECT sum(events) FROM hourly").result_rows == project.pg("SELECT count(*) FROM events")
    assert "events" in reader.command("SHOW TABLES")
    for statement in (
        "DROP TABLE events_raw",
        "INSERT INTO events_raw (id) SELECT 1",
        "SELECT 1 SETTINGS readonly = 0",
        "SELECT 1; TRUNCATE events_raw",
        f"SELECT file('{own}')",
        f"SELECT * FROM file('{own}', RawBLOB)",
        f"SELECT 1 INTO OUTFILE '{tmp_path}/out'",
    ):
        with pytest.raises(clickhouse_connect.driver.exceptions.DatabaseError, match=r"READONLY|SYNTAX_ERROR"):
            reader.command(statement)
    project.run("verify", "--strict")


def test_on_a_server_connect_info_prints_the_statements_for_such_a_login(project, clickhouse_url):
    project.declare({})
    project.run("sql", f"CREATE DATABASE {project.database}")
    info = json.loads(project.run("connect-info", "--json").out)
    assert info["user"] in info["setup"][0] and clickhouse_url.split("@")[0].rpartition(":")[2] not in str(info)
    for statement in info["setup"]:
        assert project.client.query("SELECT formatQuery({sql:String})", {"sql": statement}).first_row[0]
