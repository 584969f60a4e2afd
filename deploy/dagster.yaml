telemetry: {enabled: false}
nux: {enabled: false}
storage:
  postgres:
    postgres_url: {env: DAGSTER_DATABASE_URL}
run_monitoring: {enabled: true}
concurrency: {runs: {max_concurrent_runs: 8}}  # one for each source, and some for checks and dbt
retention:
  sensor: {purge_after_days: 7}
  schedule: {purge_after_days: 30}
