"""Loading, verifying and draining."""

import statistics
import time
from collections import defaultdict
from functools import partial
from urllib.parse import urlsplit

from rig import note, table

MD5 = "SELECT sum(('x' || left(md5(events::text), 16))::bit(64)::bigint) FROM events"
DECODE = """
SELECT count(*) FROM pg_replication_slots,
    pg_logical_slot_peek_binary_changes(slot_name, NULL, NULL, 'proto_version', '1', 'publication_names', slot_name)
"""


def fresh(rig):
    rig.trueup("detach")
    rig.clickhouse.run("DROP DATABASE IF EXISTS bench SYNC")
    rig.trueup("migrate")


def bare_insert(rig):
    at = urlsplit(rig.url)
    rig.clickhouse.run(
        "INSERT INTO bench.events_raw SELECT *, 1, 1 FROM "
        f"postgresql('{at.hostname}:{at.port}', 'postgres', 'events', '{at.username}', '{at.password}')"
    )


def measure(rig, runs):
    seconds, results = defaultdict(list), defaultdict(list)

    def timed(name, work):
        rig.settle()
        began = time.perf_counter()
        results[name].append(work())
        seconds[name].append(time.perf_counter() - began)
        note(f"  {name}: {seconds[name][-1]:.1f} s")

    for _ in range(runs):
        fresh(rig)
        timed("bare", partial(bare_insert, rig))
        fresh(rig)
        timed("load", partial(rig.trueup, "sync"))
        timed("md5", partial(rig.postgres.execute, MD5))
        timed("verify", partial(rig.trueup, "verify"))
    sizes = rig.clickhouse.rows(
        "SELECT table, sum(bytes_on_disk) FROM system.parts WHERE database = 'bench' AND active GROUP BY 1"
    )
    sizes += rig.postgres.execute("SELECT 'Postgres', pg_total_relation_size('events')").fetchall()
    updates = rig.rows // 20
    for _ in range(runs):
        rig.postgres.execute(f"UPDATE events SET attempts = attempts + 1 WHERE id > {rig.rows - updates}")
        timed("decode", partial(rig.postgres.execute, DECODE))
        timed("drain", partial(rig.trueup, "sync"))

    def line(title, ours, theirs, baseline):
        mine, other = statistics.median(seconds[ours]), statistics.median(seconds[theirs])
        return [
            title,
            f"{mine:.1f} s",
            f"{max(results[ours]):.0f} MB",
            baseline,
            f"{other:.1f} s",
            f"{mine / other:.2f}",
        ]

    table(
        ["Work", "Trueup", "Peak memory", "Baseline", "Its time", "Ratio of times"],
        [
            line(f"First load, {rig.rows:,} rows", "load", "bare", "`INSERT ... SELECT FROM postgresql()`"),
            line("Full verify", "verify", "md5", "Postgres summing an MD5 of each row"),
            line(f"Draining {updates:,} updates", "drain", "decode", "Postgres only decoding them"),
        ],
    )
    table(["On disk", "MB"], [[name, f"{size / 2**20:,.0f}"] for name, size in sorted(sizes)])
