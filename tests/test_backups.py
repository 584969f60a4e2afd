"""A backup restores into agreement, with the history that only it has."""

import sample_events as events
from harness import wait_for
from sample_events import DAILY


def test_an_old_backup_restores_notices_the_gap_and_keeps_sealed_history(project):
    events.start(project, retention_days=3, source_retention_days=6)
    project.pg("CREATE TABLE pruned AS SELECT * FROM events WHERE created_at < current_date - 6")
    project.pg("DELETE FROM events WHERE created_at < current_date - 6")
    project.sync()
    follower = project.spawn("sync", "--follow")
    project.pg("UPDATE events SET attempts = 5 WHERE id = 1")
    wait_for(lambda: project.ch("SELECT 1 FROM events WHERE attempts = 5"), "the follower")
    project.pg("UPDATE events SET attempts = 6 WHERE created_at > current_date - 1")  # in flight, perhaps
    place = project.run("backup").out.strip()
    assert "already" in project.run("backup", place, expect=2).err
    follower.terminate()
    follower.wait()
    project.pg("""
        UPDATE events SET attempts = 7 WHERE created_at > current_date - 2;
        DELETE FROM events WHERE id % 20 = 0 AND created_at > current_date - 2
    """)
    project.sync()

    assert "--replace" in project.run("restore", place, expect=2).err
    assert "no backup" in project.run("restore", f"{place}-mistyped", "--replace", expect=2).err
    project.assert_table("events", "created_at >= current_date - 3")
    assert "the slot has moved past" in project.run("restore", place, "--replace").err
    project.assert_table("events", "created_at >= current_date - 3")
    project.assert_same(DAILY.format("(TABLE events UNION ALL TABLE pruned) AS ever"), "SELECT * FROM daily")
    project.run("verify")


def test_a_restore_that_is_killed_is_finished_by_the_next_sync(project):
    events.start(project, retention_days=3, source_retention_days=6)
    project.pg("CREATE TABLE history AS TABLE events; DELETE FROM events WHERE created_at < current_date - 6")
    place = project.run("backup").out.strip()
    project.shell("restore", place, "--replace", expect=-9, TRUEUP_FAILPOINT="restored")
    project.sync()
    project.assert_same(DAILY.format("history"), "SELECT * FROM daily")
    project.run("verify")
