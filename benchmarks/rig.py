"""The table that the benchmarks use, and a workspace on a private Postgres and the embedded engine."""

import os
import subprocess
import sys
import time

import psycopg

from trueup.store.client import ClickHouse
from trueup.workspace.folder import Workspace

TABLE = """
CREATE TABLE events (
    id bigint NOT NULL, team_id integer NOT NULL, user_id uuid NOT NULL, status text NOT NULL,
    attempts smallint NOT NULL, latency_ms integer, url text NOT NULL, cost numeric(12, 2) NOT NULL,
    created_at timestamptz NOT NULL, updated_at timestamptz NOT NULL
);
SELECT setseed(0.5);
INSERT INTO events
SELECT n, team, md5((team * 1000 + floor(random() * 250))::text)::uuid,
    (ARRAY['DELIVERED', 'FAILED', 'QUEUED'])[1 + floor(3 * power(random(), 8))], 1 + floor(5 * power(random(), 6)),
    CASE WHEN random() > 0.02 THEN 20 + 2000 * power(random(), 6) END, 'https://hooks.example/' || team * 10 + n % 4,
    floor(random() * 200) / 100, at, at + random() * interval '5 seconds'
FROM (
    SELECT n, 1 + floor(200 * power(random(), 4))::int AS team, now() - interval '90 days' * (1 - n / {rows}.0) AS at
    FROM generate_series(1, {rows}) AS n
) AS drawn;
ALTER TABLE events ADD PRIMARY KEY (id);
CREATE INDEX ON events (created_at);
CREATE INDEX ON events (team_id, created_at);
"""
DECLARATION = """
version: 1
sources:
  app: {type: postgres, url: "${BENCH_URL}"}
clickhouse: {database: bench}
tables:
  events:
    source: app
    from: events
    time: created_at
    tenant: team_id
    rollups:
      events_hourly: {grain: hour, by: [status], metrics: {events: count, mean_latency: avg(latency_ms)}}
"""


def note(text):
    print(text, file=sys.stderr, flush=True)


def table(header, rows):
    for line in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(line)} |")
    print(flush=True)


class Rig:
    def __init__(self, root, url, rows):
        self.root, self.url, self.rows = root, url, rows
        self.postgres = psycopg.connect(url, autocommit=True, options="-c timezone=UTC")
        note(f"Generating {rows:,} rows")
        for statement in (TABLE.format(rows=rows), "VACUUM ANALYZE events", "CHECKPOINT"):
            self.postgres.execute(statement)
        (root / "trueup.yaml").write_text(DECLARATION)
        os.environ["BENCH_URL"] = url
        self.clickhouse = ClickHouse(Workspace(root).clickhouse(), "bench")
        self.trueup("plan")

    def trueup(self, command):
        """Run the real command, and return its peak memory in MB."""
        log = self.root / "output"
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "trueup", command], cwd=self.root, stdout=output, stderr=output
            )
            _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, log.read_text()
        return usage.ru_maxrss / 1024

    def settle(self):
        """No measurement pays for the merges that the one before it left."""
        while self.clickhouse.value("SELECT count() FROM system.merges"):
            time.sleep(0.5)
