"""Closing a month that holds all of the rig's rows, against verifying it."""

from datetime import UTC, datetime, timedelta

from rig import DECLARATION, table

BILL = "      bill: {grain: month, closes: true, metrics: {events: count, cost: sum(cost)%s}}\n"
BILLS = {"A count and a sum": BILL % "", "And a distinct count": BILL % ", seats: count_distinct(user_id)"}
MONTH = """
CREATE TABLE metered AS
SELECT id, team_id, user_id, status, attempts, latency_ms, url, cost,
    '{first}'::timestamptz + interval '28 days' * (id - 1) / {rows} AS created_at, updated_at
FROM events ORDER BY id;
ALTER TABLE metered ADD PRIMARY KEY (id);
CREATE INDEX ON metered (created_at);
"""


def measure(rig, runs):
    rig.with_events()
    until = datetime.now(UTC).date().replace(day=1)
    last = until - timedelta(1)
    for statement in (MONTH.format(first=last.replace(day=1), rows=rig.rows), "VACUUM ANALYZE metered", "CHECKPOINT"):
        rig.postgres.execute(statement)
    for name, bill in BILLS.items():
        for _ in range(runs):  # only a month's first close stores its rows, so each run starts anew
            rig.fresh(DECLARATION.replace("from: events", "from: metered") + bill)
            rig.trueup("sync")
            rig.timed(f"{name} verify", rig.trueup, "verify", "--until", str(last))
            rig.timed(f"{name} close", rig.trueup, "close", "bill", "month", "--until", str(until))
            billed = rig.clickhouse.rows("SELECT sum(events), sum(cost) FROM bench.bill_closed")
            assert billed == rig.postgres.execute("SELECT count(*), sum(cost) FROM metered").fetchall()
    rig.fresh(DECLARATION)
    rig.postgres.execute("DROP TABLE metered")
    timings = {name: (rig.median(f"{name} verify"), rig.median(f"{name} close")) for name in BILLS}
    table(
        ["Metrics", f"Verifying a month of {rig.rows:,} rows", "Closing it", "Ratio"],
        [
            [name, f"{verify:.1f} s", f"{close:.1f} s", f"{close / verify:.2f}"]
            for name, (verify, close) in timings.items()
        ],
    )
