"""What a history adds to a backlog."""

from rig import DECLARATION, table

HISTORIES = {
    "No history": "",
    "A history that the updates leave alone": "    history: [status, cost]\n",
    "A history in which each update is a version": "    history: [status, attempts]\n",
}


def measure(rig, runs):
    rig.with_events()
    updates = rig.rows // 20
    for name, history in HISTORIES.items():
        rig.fresh(DECLARATION + history)
        rig.timed(f"{name} load", rig.trueup, "sync")
        for _ in range(runs):
            rig.postgres.execute("CHECKPOINT")
            rig.trueup("sync")
            rig.postgres.execute(f"UPDATE events SET attempts = attempts + 1 WHERE id > {rig.rows - updates}")
            rig.postgres.execute("VACUUM events")
            rig.timed(name, rig.trueup, "sync")
    assert rig.clickhouse.value("SELECT countIf(exact) FROM bench.events_history") == runs * updates
    table(
        ["Table", "First load", f"A backlog of {updates:,} updates", "Ratio"],
        [
            [
                name,
                f"{rig.median(f'{name} load'):.1f} s",
                f"{rig.median(name):.1f} s",
                f"{rig.median(name) / rig.median('No history'):.2f}",
            ]
            for name in HISTORIES
        ],
    )
