"""Migrations that were planned for a cluster. `make test-cluster` runs the main tests through them too."""

import re
import time

import pytest

import sample_events as events
from trueup.errors import TrueupError
from trueup.schema.migrations import read_migrations
from trueup.store.client import ClickHouse
from trueup.store.cluster import Cluster
from trueup.workspace.folder import Workspace


def test_one_folder_serves_a_cluster_and_a_server_with_no_keeper(project):
    project.cluster = "default"
    events.start(project)
    with events.live_writes(project):
        project.sync()
        project.start(events.declaration(order_by=["status"]))
    project.sync()
    events.assert_all(project)
    project.ch("ALTER TABLE events_raw UPDATE attempts = 9 WHERE id = 200")
    project.run("verify", expect=1)
    project.run("verify", "--repair")
    assert project.ch(
        "SELECT engine FROM system.tables WHERE database = currentDatabase() AND name = 'events_raw'"
    ) == [(b"Distributed",)]

    for migration in read_migrations(project.root / "ch_ddl"):
        sql = migration.statement("analytics", "main", replicated=True)
        parsed = project.client.query("SELECT formatQuerySingleLine({sql:String})", {"sql": sql}).first_row[0]
        assert "ON CLUSTER main" in parsed or parsed.startswith("INSERT INTO analytics._tu_copy"), migration.name
        assert not re.search(r"ENGINE = (?!Replicated|Distributed)", parsed), migration.name
    project.cluster = None
    project.declare(project.tables)
    assert "planned for a cluster" in project.run("plan", expect=2).err


def test_a_read_waits_for_a_lagging_replica_and_an_insert_is_never_sent_again(project):
    project.declare({})
    clickhouse = ClickHouse(Workspace(project.root).clickhouse(), project.database)
    lagging = f"SELECT throwIf(now64() < toDateTime64({time.time() + 2}, 3), 'behind (REPLICA_IS_NOT_IN_QUORUM)')"
    with pytest.raises(TrueupError, match="behind"):
        clickhouse.run(f"INSERT INTO FUNCTION null('n UInt8') {lagging}")
    assert clickhouse.rows(lagging) == [(0,)]
    replicated = Cluster("main", replicated=True)
    known = {name for (name,) in clickhouse.rows("SELECT name FROM system.settings")}
    assert replicated.settings.keys() <= known
    with pytest.raises(TrueupError, match="Did you mean 'default'"):
        Cluster.find("defualt", clickhouse.rows)
