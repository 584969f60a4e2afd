# Written by `trueup plan`, which overwrites any edit.
version: 2
sources:
- name: trueup
  schema: '{{ target.schema }}'
  description: The tables and rollups that Trueup keeps in ClickHouse. A plain SELECT on any is right.
  tables:
  - name: webhook_events
    identifier: webhook_events
    description: 'Events that teams send to their customers'' endpoints.


      The current rows of public.webhook_events in app. Grain: one row for each id.'
    config:
      meta:
        dagster:
          asset_key:
          - clickhouse
          - webhook_events
      loaded_at_field: toDateTime64(`created_at`, 0, 'UTC')
      freshness:
        warn_after:
          count: 2
          period: day
    columns:
    - name: id
      description: The event.
      data_type: Int64
    - name: team_id
      description: The team that sent it.
      data_type: Int32
    - name: endpoint_id
      description: The endpoint that it goes to.
      data_type: Int32
    - name: event_type
      description: What happened, such as invoice.paid.
      data_type: String
    - name: status
      description: QUEUED, then DELIVERED, or FAILED after five attempts.
      data_type: String
    - name: attempts
      description: How many deliveries were tried.
      data_type: Int16
    - name: response_code
      description: The HTTP status of the last attempt.
      data_type: Nullable(Int16)
    - name: latency_ms
      description: How long the last attempt took, in milliseconds.
      data_type: Nullable(Int32)
    - name: created_at
      description: When it was queued.
      data_type: DateTime64(6, 'UTC')
    - name: finished_at
      description: When it was delivered or given up.
      data_type: Nullable(DateTime64(6, 'UTC'))
  - name: webhook_events_hourly
    identifier: webhook_events_hourly
    description: 'A rollup of webhook_events. Grain: one row for each hour, team_id, status.'
    config:
      meta:
        dagster:
          asset_key:
          - clickhouse
          - webhook_events_hourly
      loaded_at_field: toDateTime64(`bucket`, 0, 'UTC')
      freshness:
        warn_after:
          count: 2
          period: day
    columns:
    - name: bucket
      description: The start of the UTC hour of created_at.
    - name: team_id
      description: The team that sent it.
      data_type: Int32
    - name: status
      description: QUEUED, then DELIVERED, or FAILED after five attempts.
      data_type: String
    - name: events
      description: count, exact.
      data_type: Int64
    - name: mean_attempts
      description: 'avg(attempts), exact. Do not add it up across rows: ask trueup query for a coarser grain. attempts:
        How many deliveries were tried.'
      data_type: Nullable(Float64)
    - name: mean_latency_ms
      description: 'avg(latency_ms), exact. Do not add it up across rows: ask trueup query for a coarser grain.
        latency_ms: How long the last attempt took, in milliseconds.'
      data_type: Nullable(Float64)
models:
- name: stg_webhook_events
  description: 'Events that teams send to their customers'' endpoints.


    The current rows of public.webhook_events in app. Grain: one row for each id.'
  columns:
  - name: id
    description: The event.
    data_type: Int64
  - name: team_id
    description: The team that sent it.
    data_type: Int32
  - name: endpoint_id
    description: The endpoint that it goes to.
    data_type: Int32
  - name: event_type
    description: What happened, such as invoice.paid.
    data_type: String
  - name: status
    description: QUEUED, then DELIVERED, or FAILED after five attempts.
    data_type: String
  - name: attempts
    description: How many deliveries were tried.
    data_type: Int16
  - name: response_code
    description: The HTTP status of the last attempt.
    data_type: Nullable(Int16)
  - name: latency_ms
    description: How long the last attempt took, in milliseconds.
    data_type: Nullable(Int32)
  - name: created_at
    description: When it was queued.
    data_type: DateTime64(6, 'UTC')
  - name: finished_at
    description: When it was delivered or given up.
    data_type: Nullable(DateTime64(6, 'UTC'))
