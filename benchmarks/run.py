"""Times Trueup's real commands, with default settings, beside their baselines in one run.

Usage: python benchmarks/run.py [--rows 10000000] [--runs 3]
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from urllib.parse import urlsplit

import psycopg

from trueup.admin.services import down
from trueup.local.postgres import LocalPostgres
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
clickhouse: {database: "${BENCH_DATABASE}"}
tables:
  events:
    source: app
    from: events
    time: created_at
    tenant: team_id
    rollups:
      events_hourly: {grain: hour, by: [status], metrics: {events: count, mean_latency: avg(latency_ms)}}
"""
MD5 = "SELECT sum(('x' || left(md5(events::text), 16))::bit(64)::bigint) FROM events"


class Bench:
    def __init__(self, root, url):
        self.root, self.url = root, url
        self.postgres = psycopg.connect(url, autocommit=True, options="-c timezone=UTC")
        self.seconds, self.megabytes = defaultdict(list), defaultdict(list)
        (root / "trueup.yaml").write_text(DECLARATION)
        os.environ |= {"BENCH_URL": url, "BENCH_DATABASE": "bench"}
        self.clickhouse = ClickHouse(Workspace(root).clickhouse(), "bench")

    def timed(self, name, work):
        self.settle()
        began = time.perf_counter()
        work()
        self.seconds[name].append(time.perf_counter() - began)
        print(f"  {name}: {self.seconds[name][-1]:.1f} s", file=sys.stderr)

    def settle(self):
        """No measurement pays for the merges that the one before it left."""
        while self.clickhouse.value("SELECT count() FROM system.merges"):
            time.sleep(0.5)

    def trueup(self, command, measured=None):
        def run():
            errors = (self.root / "stderr").open("w")
            process = subprocess.Popen(
                [sys.executable, "-m", "trueup", command],
                cwd=self.root,
                stdout=subprocess.DEVNULL,
                stderr=errors,
            )
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0, (self.root / "stderr").read_text()
            self.megabytes[measured].append(usage.ru_maxrss / 1024)

        self.timed(measured, run) if measured else run()

    def fresh(self):
        self.trueup("detach")
        self.clickhouse.run("DROP DATABASE IF EXISTS bench SYNC")
        self.trueup("migrate")

    def bare_insert(self):
        at = urlsplit(self.url)
        self.clickhouse.run(
            "INSERT INTO bench.events_raw SELECT *, 1, 1 FROM "
            f"postgresql('{at.hostname}:{at.port}', 'postgres', 'events', '{at.username}', '{at.password}')"
        )

    def load_and_verify(self):
        self.fresh()
        self.timed("bare insert", self.bare_insert)
        self.fresh()
        for view in ("_tu_keys_events_feed", "_tu_rollup_events_hourly_feed"):
            self.clickhouse.run(f"DROP VIEW bench.{view}")
        self.timed("bare insert, no views", self.bare_insert)
        self.fresh()
        self.trueup("sync", "load")
        self.timed("md5", lambda: self.postgres.execute(MD5))
        self.trueup("verify", "verify")

    def drain(self, name, statement):
        self.postgres.execute(statement)
        slot = self.postgres.execute("SELECT slot_name FROM pg_replication_slots").fetchone()[0]
        peek = "SELECT count(*) FROM pg_logical_slot_peek_binary_changes(%s, NULL, NULL, 'proto_version', '1', 'publication_names', %s)"
        self.timed(f"{name}, decoding", lambda: self.postgres.execute(peek, [slot, slot]))
        self.trueup("sync", name)

    def sizes(self):
        self.clickhouse.run("OPTIMIZE TABLE bench.events_raw FINAL")
        parts = "SELECT table, sum(bytes_on_disk) FROM system.parts WHERE database = 'bench' AND active GROUP BY table"
        in_postgres = self.postgres.execute("SELECT pg_total_relation_size('events')").fetchone()[0]
        return {"postgres": in_postgres} | dict(self.clickhouse.rows(parts))

    def report(self, lines):
        print("| Work | Trueup | Baseline | Time ratio | Peak memory |\n|---|---|---|---|---|")
        for title, ours, theirs, baseline in lines:
            mine, other = (statistics.median(self.seconds[name]) for name in (ours, theirs))
            print(
                f"| {title} | {mine:.1f} s | {baseline}: {other:.1f} s | {mine / other:.2f} | {max(self.megabytes[ours]):.0f} MB |"
            )


def measure(bench, rows, runs):
    print(f"Generating {rows:,} rows", file=sys.stderr)
    bench.postgres.execute(TABLE.format(rows=rows))
    bench.postgres.execute("VACUUM ANALYZE events")
    bench.postgres.execute("CHECKPOINT")
    bench.trueup("plan")
    for _ in range(runs):
        bench.load_and_verify()
    sizes, updates = bench.sizes(), rows // 20
    for _ in range(runs):
        bench.drain("updates", f"UPDATE events SET attempts = attempts + 1 WHERE id > {rows - updates}")
    bench.trueup("verify")
    bench.report([
        (f"First load, {rows:,} rows", "load", "bare insert", "`INSERT ... SELECT FROM postgresql()`, same table and views"),
        ("The same", "load", "bare insert, no views", "that insert with no views attached"),
        ("Full verify", "verify", "md5", "Postgres summing an MD5 of each row, in parallel"),
        (f"Draining {updates:,} updates", "updates", "updates, decoding", "Postgres only decoding them"),
    ])  # fmt: skip
    print("\nMB on disk:", ", ".join(f"{name} {size / 2**20:,.0f}" for name, size in sizes.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="trueup-bench-") as folder:
        postgres = LocalPostgres(Path(folder) / ".trueup")
        try:
            postgres.start()
            measure(Bench(Path(folder), postgres.url()), options.rows, options.runs)
        finally:
            down(Path(folder) / ".trueup")
            shutil.rmtree(postgres.data.parent, ignore_errors=True)


if __name__ == "__main__":
    main()
