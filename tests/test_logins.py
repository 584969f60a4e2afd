"""The logins that `connect-info` gives, as ClickHouse enforces them."""

import hmac
import json

import clickhouse_connect
import clickhouse_driver
import pytest
from clickhouse_connect.driver.exceptions import DatabaseError

import sample_events as events
from harness import comparable, rounded

MOODS = {"grain": "day", "metrics": {"best": "max(mood)"}}
BILL = {"grain": "day", "closes": True, "metrics": {"billed": "sum(cost)"}}
NOTES = {"time": "at", "tenant": "owner", "rollups": {"moods": MOODS}}
ODD_TENANT = "o'Neil & <Söhne> ]]> \\ ${x} \t\uffff"


def tables(**more):
    declared = events.declaration(history=["status"], **more)
    declared["events"]["rollups"]["bill"] = BILL
    return declared | {"notes": dict(NOTES), "teams": {}}


def start(project):
    """Two tables with tenants of different types, one with none, a close, and rows that have left tenant 1."""
    events.create(project)
    project.pg("""
        CREATE TYPE mood AS ENUM ('sad', 'fine', 'happy');
        CREATE TABLE notes (id int PRIMARY KEY, owner text NOT NULL, mood mood, at timestamptz NOT NULL);
        INSERT INTO notes SELECT n, n % 3, (enum_range(NULL::mood))[1 + n % 2], current_date - n % 5
        FROM generate_series(1, 30) n;
        CREATE TABLE teams (id int PRIMARY KEY); INSERT INTO teams VALUES (1), (2)
    """)
    project.start(tables())
    project.run("close", "bill", "first", "--until", project.pg("SELECT current_date - 3")[0][0])
    project.pg("UPDATE events SET team = 2 WHERE id = 1; DELETE FROM events WHERE id = 4")
    project.pg("UPDATE events SET cost = cost + 1, status = 'lost' WHERE id BETWEEN 5 AND 9")
    project.sync()
    return project


@pytest.fixture(scope="module")
def shop(make_shared_project):
    return start(make_shared_project(embedded=True))


def info_of(project, *arguments):
    info = json.loads(project.run("connect-info", "--json", *arguments).out)
    project.reconnect()
    return info


def login(project, *arguments):
    return clickhouse_connect.get_client(dsn=info_of(project, *arguments)["dsn"])


def in_any_order(rows):
    return sorted((comparable(list(map(rounded, row))) for row in rows), key=repr)


def assert_reads(client, in_clickhouse, expected):
    assert expected and in_any_order(client.query(in_clickhouse).result_rows) == in_any_order(expected)


def assert_refused(client, statements, reason="ACCESS_DENIED|READONLY"):
    for statement in statements:
        with pytest.raises(DatabaseError, match=reason):
            client.raw_query(statement)
            print(statement)


def names(project, condition):
    found = project.ch(f"SELECT name FROM system.tables WHERE database = currentDatabase() AND {condition}")
    return {name.decode() for (name,) in found}


def assert_reader(project, reader):
    assert_reads(reader, "SELECT * FROM events", project.pg("SELECT * FROM events"))
    assert names(project, "engine = 'View'") >= {"bill_closed", "bill_adjustments", "moods", "events_history"}
    for select in (f"SELECT * FROM {view}" for view in names(project, "engine = 'View'")):
        assert_reads(reader, select, project.ch(select))
    assert_reads(reader, "SELECT DISTINCT kind FROM _tu_ledger", [("close",), ("traits",)])
    listed = "SELECT table_name FROM information_schema.tables WHERE table_name IN ('teams', '_tu_rejected')"
    assert_reads(reader, listed, [("teams",)])
    assert_refused(reader, ["SELECT * FROM _tu_rejected", "SELECT * FROM _tu_departed"])


def assert_tenant(project, client):
    """Of tenant 1."""
    own = "(SELECT * FROM events WHERE team = 1) own"
    expected = {
        "SELECT * FROM events": f"SELECT * FROM {own}",
        "SELECT * FROM hourly": events.HOURLY.format(own),
        "SELECT * FROM daily": events.DAILY.format(own),
        "SELECT count(), min(team), max(team) FROM events_raw FINAL": f"SELECT count(*), 1, 1 FROM {own}",
        "SELECT DISTINCT team FROM merge('^(events_raw|_tu_rollup_daily)$')": "SELECT 1",
        "SELECT id, owner FROM notes": "SELECT id, owner FROM notes WHERE owner = '1'",
        "SELECT * FROM moods": "SELECT at, owner, max(mood)::text FROM notes WHERE owner = '1' GROUP BY 1, 2",
    }
    for in_clickhouse, in_postgres in expected.items():
        assert_reads(client, in_clickhouse, project.pg(in_postgres))
    history = f"{project.database}_tenant_1.events_history"
    current = project.pg(f"SELECT id, status FROM {own}")
    assert_reads(client, f"SELECT id, status FROM {history} WHERE valid_to IS NULL", current)
    assert_reads(client, f"SELECT * FROM {history}", project.ch("SELECT * FROM events_history WHERE team = 1"))
    for rows in (
        "events WHERE",
        "events_raw PREWHERE",
        "events_raw FINAL PREWHERE",
        "hourly WHERE",
        f"{history} WHERE",
    ):
        assert client.command(f"SELECT count() FROM {rows} throwIf(team != 1) = 0")
    assert_reads(client, "SELECT DISTINCT kind FROM _tu_ledger", [("traits",)])
    listed = "SELECT name FROM system.tables WHERE name IN ('teams', 'notes')"
    assert_reads(client, listed, [("notes",)])
    own_views = {"events", "hourly", "daily", "bill", "notes", "moods"}
    stored = {"events_raw", "notes_raw", "_tu_ledger", *(f"_tu_rollup_{name}" for name in own_views)}
    others = names(project, "true") - own_views - stored
    assert others >= {"teams", "bill_closed", "bill_adjustments", "_tu_closed_bill", "_tu_history_events"}
    assert_refused(client, (f"SELECT * FROM {name}" for name in others))


@pytest.mark.xdist_group("logins")
class TestOnTheEmbeddedEngine:
    def test_the_reader_is_there_from_the_start_and_reads_every_view(self, shop):
        folder = shop.root / ".trueup" / "clickhouse"
        password = hmac.new((folder / "password").read_bytes(), b"reader", "sha256").hexdigest()[:32]
        reader = clickhouse_connect.get_client(
            interface="http",
            host="127.0.0.1",
            port=int(shop.client.url.split(":")[2]),
            username="reader",
            password=password,
        )
        assert_reader(shop, reader)
        said = shop.run("connect-info")
        assert password in said.out and (folder / "password").read_text() not in said.out and not said.err

    def test_the_reader_reads_dbt_s_models_and_no_private_table(self, shop):
        database = shop.database
        private = ["_tu_move", "_tu_scratch_1_a", f"{database}_replaced_0.events_raw"]
        for name in (f"{database}_marts", f"{database}_replaced_0"):
            shop.ch(f"CREATE DATABASE {name}")
        reader = login(shop)
        for table in ("mart", f"{database}_marts.mart", *private):
            shop.ch(f"CREATE TABLE {table} ENGINE = MergeTree ORDER BY id AS SELECT id FROM teams")
            if table in private:
                assert_refused(reader, [f"SELECT * FROM {table}"])
            else:
                assert_reads(reader, f"SELECT * FROM {table}", shop.pg("SELECT id FROM teams"))
            shop.ch(f"DROP TABLE {table}")

    @pytest.mark.parametrize("arguments", [[], ["--tenant", "1"]])
    def test_a_login_changes_nothing_and_touches_no_file(self, shop, tmp_path, arguments):
        info = info_of(shop, *arguments)
        client, file, written = clickhouse_connect.get_client(dsn=info["dsn"]), tmp_path / "file", tmp_path / "written"
        file.write_text("private")
        assert shop.ch(f"SELECT * FROM file('{file}', RawBLOB)") == [(b"private",)]
        shop.ch("SYSTEM FLUSH LOGS")
        client.command("SET profile = 'default'")  # which must lift no restriction
        refused = [
            "DROP TABLE events_raw",
            "INSERT INTO events_raw (id) SELECT 1",
            "ALTER TABLE events_raw DELETE WHERE 1",
            "CREATE TEMPORARY TABLE mine (n Int8)",
            "SYSTEM STOP LISTEN HTTP",
            f"BACKUP TABLE events_raw TO File('{written}')",
            "SELECT * FROM system.query_log",
            "SELECT * FROM system.processes",
            "SELECT * FROM mergeTreeIndex(currentDatabase(), _tu_ledger)",
            f"SELECT * FROM file('{file}', RawBLOB)",
            f"SELECT * FROM url('http://127.0.0.1:{info['port']}/ping', RawBLOB)",
            f"SELECT * FROM remote('127.0.0.1:{info['native_port']}', system.one)",
            f"SELECT 1 FORMAT Template SETTINGS format_template_resultset = '{file}'",
            f"SELECT 1 AS n FORMAT Protobuf SETTINGS output_format_schema = '{written}'",
            *(f"SELECT 1 SETTINGS {setting}" for setting in ("readonly = 0", "serialize_query_plan = 1")),
        ]
        assert_refused(client, refused, "ACCESS_DENIED|READONLY|SETTING_CONSTRAINT_VIOLATION")
        assert_refused(client, [f"SELECT file('{file}')", f"SELECT arrayMap(file, ['{file}'])"], "getcwd")
        assert_refused(client, [f"SELECT * FROM default.`{file}`"], "UNKNOWN_TABLE")
        client.raw_query(f"SELECT 1 INTO OUTFILE '{written}'")  # only a client writes such a file
        assert not written.exists()

    def test_a_native_client_reads_with_what_is_printed(self, shop):
        for arguments, own in (([], "true"), (["--tenant", "1"], "team = 1")):
            info = info_of(shop, *arguments)
            given = {name: info[name] for name in ("host", "database", "user", "password")}
            with clickhouse_driver.Client(port=info["native_port"], **given) as client:
                rows = f"(SELECT * FROM events WHERE {own}) own"
                for view, expected in (("events", f"SELECT * FROM {rows}"), ("daily", events.DAILY.format(rows))):
                    assert in_any_order(client.execute(f"SELECT * FROM {view}")) == in_any_order(shop.pg(expected))

    def test_a_tenant_sees_its_own_rows_and_nothing_else(self, shop):
        assert_tenant(shop, login(shop, "--tenant", "1"))
        assert not shop.run("connect-info", "--tenant", "1").err, "the engine need not restart"
        for tenant in ("1 OR 1 = 1", "", "\udc80"):
            assert "is not a value of 'team'" in shop.run("connect-info", "--tenant", tenant, expect=2).err

    def test_a_removed_login_is_refused_and_a_new_one_has_another_password(self, shop):
        first = info_of(shop, "--tenant", "2")
        shop.run("connect-info", "--tenant", "2", "--remove")
        with pytest.raises(DatabaseError, match="AUTHENTICATION_FAILED"):
            clickhouse_connect.get_client(dsn=first["dsn"])
        assert "no login for tenant '2'" in shop.run("connect-info", "--tenant", "2", "--remove", expect=2).err
        assert "--tenant" in shop.run("connect-info", "--remove", expect=2).err
        assert info_of(shop, "--tenant", "2")["password"] != first["password"]
