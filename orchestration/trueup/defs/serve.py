"""What `trueup up` runs: Dagster's UI and daemon, after closing the runs that the last stop cut short."""

import os
import sys

import dagster as dg

if __name__ == "__main__":
    with dg.DagsterInstance.get() as instance:
        # Their processes are gone. Left open, they would keep their sensors and schedules waiting for good.
        cut_short = [dg.DagsterRunStatus[name] for name in ("STARTING", "STARTED", "CANCELING")]
        for run in instance.get_runs(dg.RunsFilter(statuses=cut_short)):
            instance.report_run_canceled(run, "Trueup was stopped while this ran.")
    os.execv(sys.executable, [sys.executable, "-m", "dagster", "dev", "-m", "trueup.defs.workspace", *sys.argv[1:]])
