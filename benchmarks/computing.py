"""What three columns computed from JSON add to a load and to a backlog."""

from rig import DECLARATION, table

USAGE = """
CREATE TABLE usage AS SELECT *, jsonb_build_object(
    'model', 'model-' || id % 7, 'tokens', (id * 7919) % 4000, 'cached', id % 3 = 0, 'region', 'eu-west-' || id % 3,
    'request_id', md5(id::text)
) AS properties FROM events WHERE id <= {rows};
ALTER TABLE usage ADD PRIMARY KEY (id);
CREATE INDEX ON usage (created_at)
"""
COMPUTED = """
    computed:
      model: properties->>'model'
      tokens: (properties->>'tokens')::int
      cached: (properties->>'cached')::boolean
"""
DOCUMENTS = {"stored too": "", "excluded": "    exclude: [properties]\n"}


def measure(rig, runs):
    """Each pair of declarations differs only in `computed`."""
    rig.with_events()
    rows, updates = rig.rows // 2, rig.rows // 20
    rig.postgres.execute(USAGE.format(rows=rows))
    for _ in range(runs):
        for document, exclusion in DOCUMENTS.items():
            for side, computed in (("without", ""), ("with", COMPUTED)):
                rig.postgres.execute("VACUUM ANALYZE usage")
                rig.postgres.execute("CHECKPOINT")
                rig.fresh(DECLARATION.replace("from: events", "from: usage") + exclusion + computed)
                rig.timed(f"load {document} {side}", rig.trueup, "sync")
                rig.postgres.execute(f"UPDATE usage SET attempts = attempts + 1 WHERE id > {rows - updates}")
                rig.postgres.execute("VACUUM usage")
                rig.timed(f"backlog {document} {side}", rig.trueup, "sync")
    assert rig.clickhouse.value("SELECT sum(tokens) FROM bench.events") == rig.one(
        "SELECT sum((properties->>'tokens')::int) FROM usage"
    )
    lines = []
    for work, count in (("load", rows), ("backlog", updates)):
        for document in DOCUMENTS:
            without, with_ = (f"{work} {document} {side}" for side in ("without", "with"))
            added = rig.median(with_, "postgres_cpu") - rig.median(without, "postgres_cpu")
            lines.append([
                f"A {work} of {count:,} rows", document, f"{rig.median(without):.1f} s", f"{rig.median(with_):.1f} s",
                f"{rig.median(with_) / rig.median(without):.2f}",
                f"{added:.1f} s, or {added / count * 1e6:.1f} µs a row",
            ])  # fmt: skip
    table(["Work", "The JSON is", "Without", "With", "Ratio", "Added CPU on the source"], lines)
    rig.trueup("detach")
    rig.postgres.execute("DROP TABLE usage")
