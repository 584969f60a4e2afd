version: 2

models:
  - name: mart_webhook_latency_daily
    description: >
      How fast endpoints answered delivered webhooks. Grain: one row for each day and team.
    config:
      meta:
        trueup: {tenant: team_id, time: day}
    data_tests:
      - unique:
          name: mart_webhook_latency_daily_has_its_grain
          arguments: {column_name: "(day, team_id)"}
    columns:
      - name: day
        description: The UTC day on which the events were queued.
      - name: team_id
        description: The team that sent them.
      - name: deliveries
        description: How many were delivered.
      - name: min_latency_ms
        description: The quickest answer, in milliseconds.
      - name: p50_latency_ms
        description: The median time to answer, in milliseconds.
      - name: p95_latency_ms
        description: Its 95th percentile.
      - name: p99_latency_ms
        description: Its 99th percentile.
      - name: max_latency_ms
        description: Its maximum.
      - name: built_at
        description: When this day was last computed.

  - name: mart_video_startup_daily
    description: >
      Time to the first frame. Grain: one row for each day, operating system and country.
    data_tests:
      - unique:
          name: mart_video_startup_daily_has_its_grain
          arguments: {column_name: "(day, operating_system, country)"}
    columns:
      - name: day
        description: The UTC day on which the views started.
      - name: operating_system
        description: The viewers' operating system.
      - name: country
        description: The viewers' country.
      - name: views
        description: How many views reached a first frame.
      - name: p50_startup_ms
        description: The median time to the first frame, in milliseconds.
      - name: p95_startup_ms
        description: Its 95th percentile.
      - name: p99_startup_ms
        description: Its 99th percentile.
      - name: max_startup_ms
        description: Its maximum.

  - name: mart_video_rebuffer_daily
    description: >
      Time spent stalled. Grain: one row for each day, operating system and country.
    data_tests:
      - unique:
          name: mart_video_rebuffer_daily_has_its_grain
          arguments: {column_name: "(day, operating_system, country)"}
    columns:
      - name: day
        description: The UTC day on which the views started.
      - name: operating_system
        description: The viewers' operating system.
      - name: country
        description: The viewers' country.
      - name: views
        description: How many views there were.
      - name: p50_rebuffer_ms
        description: The median stalled time of a view, in milliseconds.
      - name: p95_rebuffer_ms
        description: Its 95th percentile.
      - name: p99_rebuffer_ms
        description: Its 99th percentile.
      - name: max_rebuffer_ms
        description: Its maximum.

  - name: mart_chat_delivery_daily
    description: "How soon chat messages reach a device. Grain: one row for each day."
    columns:
      - name: day
        description: The UTC day on which the messages were sent.
        data_tests: [unique, not_null]
      - name: messages
        description: How many were sent.
      - name: delivered
        description: How many of them have a receipt from within an hour.
      - name: p50_latency_ms
        description: The median time to the first receipt, in milliseconds.
      - name: p99_latency_ms
        description: Its 99th percentile.

  - name: mart_chat_billing_monthly
    description: >
      What each environment is billed for. Grain: one row for each month and environment.
    data_tests:
      - unique:
          name: mart_chat_billing_monthly_has_its_grain
          arguments: {column_name: "(month, environment_id)"}
    columns:
      - name: month
        description: The first day of the UTC month.
      - name: environment_id
        description: The environment.
      - name: billed_messages
        description: Messages created, whether or not they were deleted later.
      - name: peak_daily_users
        description: The most distinct authors on any one day.

exposures:
  - name: delivery_dashboard
    type: dashboard
    description: What a team sees of its own webhooks.
    owner: {name: Webhooks}
    depends_on:
      - ref('mart_webhook_latency_daily')
      - source('trueup', 'webhook_events_hourly')
  - name: playback_dashboard
    type: dashboard
    description: Playback quality by platform and country.
    owner: {name: Video}
    depends_on:
      - ref('mart_video_startup_daily')
      - ref('mart_video_rebuffer_daily')
  - name: invoices
    type: application
    description: The monthly invoice run.
    owner: {name: Billing}
    depends_on:
      - ref('mart_chat_billing_monthly')
